"""Dense layers that equal `nn.Dense` in their results, and are faster to train."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxsocial.core.backend import PORTABLE, Backend
from jaxsocial.core.rows import Rows, project_rows


class Dense(nn.Module):
    """A dense layer, x W + b, whose backward pass suits a CPU.

    The input is an array, or a mapping of named parts that count as concatenated. Each part has a
    kernel of its own name, so a part that is data costs no backward product.

    Attributes:
        width: the number of outputs.
        backend: gives the type of the result. Without custom gradients, `backward` has no effect.
        use_bias: whether to add b.
        kernel_init: by default LeCun's normal, which is not truncated if the input has parts.
        backward: what the backward pass transposes, which can take a CPU most of a step.
            "smaller": the rows of x or the kernel, whichever are smaller. "rows": always the rows.
            "rows_once": the same, and the output's gradient is stored instead of being recomputed.
    """

    width: int
    backend: Backend = PORTABLE
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer | None = None
    backward: Literal["smaller", "rows", "rows_once"] = "smaller"

    @nn.compact
    def __call__(
        self, x: Float[Array, "*batch _"] | Mapping[str, Float[Array, "*batch _"]]
    ) -> Float[Array, "*batch width"]:
        # The order in which parameters are declared decides their random keys.
        if isinstance(x, Mapping):
            fan_in = sum(part.shape[-1] for part in x.values())
            init = self.kernel_init or nn.initializers.normal(fan_in**-0.5)
            bias = self._bias()
            products = [self._project(name, part, init) for name, part in x.items()]
            batch_shape = next(iter(x.values())).shape[:-1]
        else:
            products = [
                self._project("kernel", x, self.kernel_init or nn.linear.default_kernel_init)
            ]
            bias = self._bias()
            batch_shape = x.shape[:-1]

        y = products[0] if bias is None else products[0] + bias[None]
        for product in products[1:]:
            y += product
        if self.backward == "rows_once" and self.backend.custom_gradients:
            y = _store_gradient(y)
        return y.reshape(*batch_shape, self.width)

    @nn.nowrap
    def _bias(self) -> Float[Array, " width"] | None:
        if not self.use_bias:
            return None
        return self.param("bias", nn.initializers.zeros, (self.width,)).astype(self.backend.dtype)

    @nn.nowrap
    def _project(
        self, name: str, x: Float[Array, "... features"], init: nn.initializers.Initializer
    ) -> Float[Array, "rows width"]:
        features, dtype = x.shape[-1], self.backend.dtype
        kernel = self.param(name, init, (features, self.width)).astype(dtype)
        x = x.reshape(-1, features).astype(dtype)
        if self.backend.custom_gradients and (self.backward != "smaller" or len(x) < features):
            return _matmul(x, kernel)
        return x @ kernel


@jax.custom_vjp
def _matmul(
    x: Float[Array, "rows features"], kernel: Float[Array, "features width"]
) -> Float[Array, "rows width"]:
    return x @ kernel


def _matmul_backward(residuals: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """Transposes the rows, where autodiff would transpose the kernel and its gradient."""
    x, kernel = residuals
    return jnp.dot(kernel, dy.T).T, jnp.dot(x.T, dy)


_matmul.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _matmul_backward)


@jax.custom_vjp
def _store_gradient(x: Array) -> Array:
    """Returns `x`, and keeps XLA from recomputing its gradient in each sum that reads it."""
    return x


_store_gradient.defvjp(lambda x: (x, None), lambda _, dx: (lax.optimization_barrier(dx),))


class FeatureStats(NamedTuple):
    """The mean and the standard deviation of each feature, over training data."""

    mean: Float[Array, " features"]
    std: Float[Array, " features"]

    def standardize(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:
        """Returns (x - mean) / std."""
        shape = (*[1] * (x.ndim - 1), -1)
        return (x - self.mean.reshape(shape)) / self.std.reshape(shape)


class StandardizedDense(nn.Module):
    """A dense layer on standardised features: ((x - mean) / std) W + b.

    The statistics are folded into W and b, which saves a pass over x.
    """

    width: int
    backend: Backend = PORTABLE

    @nn.compact
    def __call__(
        self, x: Float[Array, "... features"] | Rows, stats: FeatureStats | None = None
    ) -> Float[Array, "... width"]:
        features = (x.table if isinstance(x, Rows) else x).shape[-1]
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (features, self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        if stats is not None:
            kernel = kernel / stats.std[:, None]
        kernel = kernel.astype(self.backend.dtype)
        if stats is not None:
            # From the rounded kernel, so that the mean cancels what the product really adds.
            bias = bias - (stats.mean[:, None] * kernel).sum(0)
        if isinstance(x, Rows):
            product = project_rows(x, kernel, self.backend)
        elif self.backend.platform == "cpu" and self.backend.custom_gradients:
            # Autodiff's gradient comes transposed, and the optimiser's loops then crawl over it.
            rows = x.reshape(-1, features).astype(kernel.dtype)
            product = _matmul(rows, kernel).reshape(*x.shape[:-1], self.width)
        else:
            product = x.astype(kernel.dtype) @ kernel
        return (product + bias).astype(kernel.dtype)
