"""Lengths of vectors, along the last axis."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def squared_norm(*parts: Float[Array, "*batch _"]) -> Float[Array, "*batch"]:
    """Returns the squared length of the `parts`, taken side by side as one vector."""
    return jnp.stack([jnp.square(part).sum(-1) for part in parts]).sum(0)


def l2_normalize(x: Float[Array, "... width"], eps: float = 1e-12) -> Float[Array, "... width"]:
    """Returns x / sqrt(|x|^2 + eps).

    >>> l2_normalize(jnp.array([[0.0, -2], [0, 0]])).round().tolist()
    [[0.0, -1.0], [0.0, 0.0]]
    """
    return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + eps)


def rms_normalize(x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    """Scales x to a mean square of 1, computed in float32. Cosines stay as they are."""
    exact = x.astype(jnp.float32)
    return (exact * lax.rsqrt(jnp.square(exact).mean(-1, keepdims=True) + 1e-8)).astype(x.dtype)
