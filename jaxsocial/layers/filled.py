"""A costly function over the filled slots alone, forwards and backwards."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxsocial.core.rows import pack

# From weights, other arrays, and the numbers of some slots.
Embed = Callable[[Any, Any, Int[Array, " chunk"]], Float[Array, "chunk width"]]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def map_filled(
    embed: Embed, chunk: int, params: Any, inputs: Any, filled: Bool[Array, " slots"]
) -> Float[Array, "slots width"]:
    """`embed` of the filled slots, `chunk` at a time, and zeros elsewhere.

    Only `params` get a gradient. The backward pass computes each chunk again, so time follows the
    number of filled slots, and memory the size of a chunk.
    """
    one = jax.eval_shape(embed, params, inputs, jnp.zeros(chunk, jnp.int32))

    def add(slots: Array, used: Array, rows: Array) -> Array:
        return rows.at[slots].add(jnp.where(used, embed(params, inputs, slots), 0))

    return _over_chunks(add, jnp.zeros((len(filled), one.shape[1]), one.dtype), filled, chunk)


def _forward(embed: Embed, chunk: int, *arrays: Any) -> tuple[Array, Any]:
    return map_filled(embed, chunk, *arrays), arrays


def _backward(embed: Embed, chunk: int, arrays: Any, of_rows: Array) -> tuple[Any, None, None]:
    params, inputs, filled = arrays

    def add(slots: Array, used: Array, total: Any) -> Any:
        _, pull = jax.vjp(lambda params: embed(params, inputs, slots), params)
        return jax.tree.map(jnp.add, total, *pull(jnp.where(used, of_rows[slots], 0)))

    return _over_chunks(add, jax.tree.map(jnp.zeros_like, params), filled, chunk), None, None


map_filled.defvjp(_forward, _backward)


def _over_chunks(add: Callable[..., Any], total: Any, filled: Array, chunk: int) -> Any:
    _, slots, count = pack(jnp.where(filled, jnp.arange(len(filled)), -1), chunk)
    slots, used = slots.reshape(-1, chunk), (jnp.arange(len(slots)) < count).reshape(-1, chunk, 1)
    chunks = (count + chunk - 1) // chunk
    return lax.fori_loop(0, chunks, lambda i, total: add(slots[i], used[i], total), total)
