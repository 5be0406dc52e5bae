"""Applies a costly function to the filled slots alone, in the forward and the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxsocial.core.backend import PORTABLE, Backend
from jaxsocial.core.rows import Packed, fold_filled, pack

# Takes parameters, other inputs, and the indices of some slots.
Embed = Callable[[Any, Any, Int[Array, " chunk"]], Float[Array, "chunk width"]]


def map_filled(
    embed: Embed,
    chunk: int,
    params: PyTree,
    inputs: PyTree,
    filled: Bool[Array, " slots"],
    backend: Backend = PORTABLE,
) -> Float[Array, "slots width"]:
    """Returns `embed` of the filled slots, computed `chunk` at a time, and zeros elsewhere.

    The backward pass computes each chunk again, so time follows the number of filled slots, and
    memory the size of a chunk. With custom gradients, only `params` get a gradient.
    """
    if backend.custom_gradients:
        return _map_by_loop(embed, chunk, params, inputs, filled)

    # A loop of unknown length has no transpose, so this scans all chunks and skips the empty ones.
    zeros = _zeros(embed, chunk, params, inputs, chunk)

    @jax.checkpoint
    def embed_chunk(chunk_slots: tuple[Array, Array]) -> Array:
        slots, is_filled = chunk_slots
        rows = lax.cond(is_filled[0], lambda: embed(params, inputs, slots), lambda: zeros)
        return jnp.where(is_filled[:, None], rows, 0)

    packed = _pack(filled, chunk)
    is_filled = jnp.arange(len(packed.slot)) < packed.filled
    # An empty slot may hold anything, so a filled one stands in for it.
    slots = jnp.where(is_filled, packed.slot, packed.slot[0])
    rows = lax.map(embed_chunk, (slots.reshape(-1, chunk), is_filled.reshape(-1, chunk)))
    out = _zeros(embed, chunk, params, inputs, len(filled))
    return out.at[packed.slot].set(rows.reshape(len(slots), -1), mode="drop")


def _pack(filled: Array, chunk: int) -> Packed:
    return pack(jnp.where(filled, jnp.arange(len(filled)), -1), chunk)


def _zeros(embed: Embed, chunk: int, params: PyTree, inputs: PyTree, rows: int) -> Array:
    result = jax.eval_shape(embed, params, inputs, jnp.zeros(chunk, jnp.int32))
    return jnp.zeros((rows, result.shape[1]), result.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _map_by_loop(embed: Embed, chunk: int, params: PyTree, inputs: PyTree, filled: Array) -> Array:
    def add(out: Array, slots: Array, _: Array, is_filled: Array) -> Array:
        return out.at[slots].add(jnp.where(is_filled[:, None], embed(params, inputs, slots), 0))

    zeros = _zeros(embed, chunk, params, inputs, len(filled))
    return fold_filled(add, zeros, _pack(filled, chunk), chunk)


def _forward(embed: Embed, chunk: int, *arguments: PyTree) -> tuple[Array, PyTree]:
    return _map_by_loop(embed, chunk, *arguments), arguments


def _backward(
    embed: Embed, chunk: int, arguments: PyTree, d_out: Array
) -> tuple[PyTree, None, None]:
    params, inputs, filled = arguments

    def add(total: PyTree, slots: Array, _: Array, is_filled: Array) -> PyTree:
        _, vjp_fn = jax.vjp(lambda params: embed(params, inputs, slots), params)
        (gradient,) = vjp_fn(jnp.where(is_filled[:, None], d_out[slots], 0))
        return jax.tree.map(jnp.add, total, gradient)

    zeros = jax.tree.map(jnp.zeros_like, params)
    return fold_filled(add, zeros, _pack(filled, chunk), chunk), None, None


_map_by_loop.defvjp(_forward, _backward)
