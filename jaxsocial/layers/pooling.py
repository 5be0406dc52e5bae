"""Pooling and dropout that ignore padding."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

Pooling = Literal["mean", "max"]


def masked_pool(
    x: Float[Array, "... width"],
    mask: Bool[Array, "..."],
    axis: tuple[int, ...],
    how: Pooling = "mean",
) -> Float[Array, "... width"]:
    """The mean or maximum of the masked entries over `axis`, in float32. Zero where none are."""
    mask, x = mask[..., None], x.astype(jnp.float32)
    if how == "max":
        return jnp.where(mask.any(axis), x.max(axis, where=mask, initial=-jnp.inf), 0)
    return x.sum(axis, where=mask) / jnp.maximum(mask.sum(axis), 1)


def dropout(
    x: Float[Array, "batch ..."], rate: float | Array, seed: UInt32[Array, " batch"], stream: int
) -> Float[Array, "batch ..."]:
    """Dropout at a rate that may be traced. An example's own seed decides, and 0 keeps all."""

    def drop(example: Array, seed: Array) -> Array:
        own_rate = jnp.where(seed == 0, 0, rate)
        key = jax.random.fold_in(jax.random.key(seed), stream)
        kept = jax.random.uniform(key, example.shape) >= own_rate
        return jnp.where(kept, example / (1 - own_rate), 0).astype(x.dtype)

    return jax.vmap(drop)(x, seed)
