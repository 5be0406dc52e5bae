"""Pooling and dropout that ignore padding."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

Pooling = Literal["mean", "max"]
Seeds = UInt32[Array, " batch"]


def masked_pool(
    x: Float[Array, "... width"],
    mask: Bool[Array, "..."],
    axis: tuple[int, ...],
    how: Pooling = "mean",
) -> Float[Array, "... width"]:
    """Returns the float32 mean or maximum of the masked entries over `axis`, or 0 if none are."""
    mask, x = mask[..., None], x.astype(jnp.float32)
    if how == "max":
        return jnp.where(mask.any(axis), x.max(axis, where=mask, initial=-jnp.inf), 0)
    return x.sum(axis, where=mask) / jnp.maximum(mask.sum(axis), 1)


def threefry_uniform(seed: Seeds, stream: int, shape: tuple[int, ...]) -> Float[Array, "batch ..."]:
    """Returns `[batch, *shape]` numbers from `jax.random.uniform`, keyed by each example's seed."""

    def draw(seed: Array) -> Array:
        return jax.random.uniform(jax.random.fold_in(jax.random.key(seed), stream), shape)

    return jax.vmap(draw)(seed)


def dropout(
    x: Float[Array, "batch ..."],
    rate: float | Array,
    seed: Seeds,
    stream: int,
    uniform: Callable[[Seeds, int, tuple[int, ...]], Array] = threefry_uniform,
) -> Float[Array, "batch ..."]:
    """Applies dropout with a mask that follows from each example's seed.

    Args:
        x: has a row for each example.
        rate: the probability of dropping an entry. It may be traced.
        seed: `batch.seed`. An example with seed 0 keeps all its entries.
        stream: a number that differs between the dropout layers of a model.
        uniform: the generator. `core.rng.uniform` is faster on large arrays.
    """
    rate = jnp.where(seed == 0, 0, rate).reshape(-1, *[1] * (x.ndim - 1))
    kept = uniform(seed, stream, x.shape[1:]) >= rate
    return jnp.where(kept, x / (1 - rate), 0).astype(x.dtype)
