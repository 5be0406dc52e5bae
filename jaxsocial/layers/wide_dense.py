"""A dense layer with many weights, whose gradients never turn the weights around."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class WideDense(nn.Module):
    """One layer over named parts side by side. A part that is data costs no backward product."""

    width: int
    dtype: Any

    @nn.compact
    def __call__(self, parts: dict[str, Float[Array, "... features"]]) -> Float[Array, "... width"]:
        initial = nn.initializers.normal(sum(x.shape[-1] for x in parts.values()) ** -0.5)
        total = self.param("bias", nn.initializers.zeros, (self.width,)).astype(self.dtype)
        for name, x in parts.items():
            kernel = self.param(name, initial, (x.shape[-1], self.width)).astype(self.dtype)
            rows = product(x.reshape(-1, x.shape[-1]).astype(self.dtype), kernel)
            total += rows.reshape(*x.shape[:-1], self.width)
        return total


@jax.custom_vjp
def product(x: Float[Array, "rows features"], kernel: Float[Array, "features width"]) -> Array:
    return x @ kernel


def _backward(saved: Sequence[Array], of_rows: Array) -> tuple[Array, Array]:
    """Autodiff would transpose the kernel and its gradient, which takes a CPU most of a step."""
    x, kernel = saved
    return jnp.dot(kernel, of_rows.T).T, jnp.dot(x.T, of_rows)


product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _backward)
