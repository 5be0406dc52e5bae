"""Rows of a table, multiplied where they lie: no padded copy, and no products for empty slots."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsocial.core.backend import PORTABLE, Backend

CPU_BLOCK = 512  # rows a product
Carry = TypeVar("Carry")


class Rows(NamedTuple):
    """`table[index]`, not yet gathered. An index of -1 is an empty slot, and reads as zeros."""

    table: Float[Array, "rows width"]
    at: Int[Array, "*slots"]

    def take(self) -> Float[Array, "*slots width"]:
        taken = jnp.asarray(self.table).at[jnp.maximum(self.at, 0)].get(mode="promise_in_bounds")
        return jnp.where(self.at[..., None] >= 0, taken, 0)


class Packed(NamedTuple):
    """All slots, the filled ones first. However many are filled, none is dropped."""

    slot: Int[Array, " slots"]  # rounded up to whole blocks, with slots past the end
    row: Int[Array, " slots"]  # 0 for an empty slot
    filled: Int[Array, ""]


def pack(at: Int[Array, " slots"], block: int) -> Packed:
    at = jnp.pad(at, (0, -len(at) % block), constant_values=-1)
    slot, filled_so_far = jnp.arange(len(at)), jnp.cumsum(at >= 0)
    place = jnp.where(at >= 0, filled_so_far - 1, filled_so_far[-1] + slot - filled_so_far)
    slot = jnp.zeros_like(slot).at[place].set(slot, unique_indices=True)
    return Packed(slot, jnp.maximum(at[slot], 0), filled_so_far[-1])


def fold_filled(
    add: Callable[[Carry, Array, Array, Array], Carry], start: Carry, packed: Packed, block: int
) -> Carry:
    """Folds `add(carry, slots, rows, is_filled)` over the blocks that have a filled slot."""
    slots, rows = packed.slot.reshape(-1, block), packed.row.reshape(-1, block)
    is_filled = (jnp.arange(len(packed.slot)) < packed.filled).reshape(-1, block)
    blocks = (packed.filled + block - 1) // block
    return lax.fori_loop(
        0, blocks, lambda i, carry: add(carry, slots[i], rows[i], is_filled[i]), start
    )


def project_rows(
    rows: Rows, weights: Float[Array, "width out"], backend: Backend = PORTABLE
) -> Float[Array, "*slots out"]:
    """Returns `rows.take() @ weights`, in the type of `weights`.

    With custom gradients the table counts as data, and gets no gradient.
    """
    if not backend.custom_gradients:
        return rows.take().astype(weights.dtype) @ weights
    table, at = lax.stop_gradient(rows.table), rows.at.reshape(-1)
    products = _products(table, len(at), weights, backend)
    if products is None:
        return Rows(table, rows.at).take().astype(weights.dtype) @ weights
    out = _packed_product(products, len(at), table, pack(at, products.block), weights)
    return out.reshape(*rows.at.shape, -1)


def _products(table: Array, slots: int, weights: Array, backend: Backend) -> Any:
    """What multiplies packed rows here, or None where packing costs more than it saves."""
    if backend.kernels:
        from jaxsocial.core import rows_kernel

        if rows_kernel.fits(table, weights):
            return rows_kernel.Products(backend)
    is_large = slots >= 2 * CPU_BLOCK and len(weights) >= 256
    return _Blocks() if backend.platform == "cpu" and is_large else None


class _Blocks:
    """The packed products as a loop over as many blocks as are filled."""

    block = CPU_BLOCK

    def _fold(self, add: Any, start: Array, table: Array, packed: Packed) -> Array:
        def body(total: Array, slots: Array, rows: Array, is_filled: Array) -> Array:
            return add(total, Rows(table, jnp.where(is_filled, rows, -1)).take(), slots)

        return fold_filled(body, start, packed, CPU_BLOCK)

    def forward(self, slots: int, table: Array, packed: Packed, weights: Array) -> Array:
        def add(out: Array, x: Array, slot: Array) -> Array:
            return out.at[slot].set(x.astype(weights.dtype) @ weights, mode="drop")

        return self._fold(add, jnp.zeros((slots, weights.shape[1]), weights.dtype), table, packed)

    def gradient(self, table: Array, packed: Packed, d_out: Array) -> Array:
        def add(total: Array, x: Array, slot: Array) -> Array:
            incoming = d_out.at[slot].get(mode="fill", fill_value=0)
            # Summed transposed, since a CPU is slow to turn the wide block around.
            return total + jnp.dot(incoming.T, x.astype(d_out.dtype), preferred_element_type="f4")

        return self._fold(add, jnp.zeros((d_out.shape[1], table.shape[1])), table, packed).T


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _packed_product(
    products: Any, slots: int, table: Array, packed: Packed, weights: Array
) -> Array:
    return products.forward(slots, table, packed, weights)


def _forward(products: Any, slots: int, table: Array, packed: Packed, weights: Array) -> Any:
    return products.forward(slots, table, packed, weights), (table, packed)


def _backward(products: Any, slots: int, saved: Any, d_out: Array) -> Any:
    return None, None, products.gradient(*saved, d_out).astype(d_out.dtype)


_packed_product.defvjp(_forward, _backward)
