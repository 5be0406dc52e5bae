"""The dense layer of MSIR's people."""

from typing import Any

import flax.linen as nn
import jax
from jax import lax
from jaxtyping import Array, Float

from jaxsocial.layers.wide_dense import product


class Dense(nn.Module):
    """`nn.Dense`, with the same weights and results, and a gradient that suits a CPU."""

    width: int
    dtype: Any
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "... features"]) -> Float[Array, "... width"]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.width))
        rows = product(x.reshape(-1, len(kernel)).astype(self.dtype), kernel.astype(self.dtype))
        if self.use_bias:
            rows += self.param("bias", nn.initializers.zeros, (self.width,)).astype(self.dtype)
        return _gradient_once(rows).reshape(*x.shape[:-1], self.width)


@jax.custom_vjp
def _gradient_once(x: Array) -> Array:
    """Otherwise XLA computes the gradient anew inside each sum and transpose that reads it."""
    return x


_gradient_once.defvjp(lambda x: (x, None), lambda _, dx: (lax.optimization_barrier(dx),))
