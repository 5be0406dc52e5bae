"""Rows of a table, multiplied where they lie: no padded copy, and no products for empty slots."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxsocial.core.backend import PORTABLE, Backend

CPU_BLOCK = 512  # rows in one matrix product
Carry = TypeVar("Carry")


class Rows(NamedTuple):
    """A gather from a table that has not happened yet. An index of -1 is an empty slot."""

    table: Float[Array, "rows width"]
    at: Int[Array, "*slots"]

    def take(self) -> Float[Array, "*slots width"]:
        """Returns each slot's row, and zeros for an empty slot."""
        taken = jnp.asarray(self.table).at[jnp.maximum(self.at, 0)].get(mode="promise_in_bounds")
        return jnp.where(self.at[..., None] >= 0, taken, 0)


class Packed(NamedTuple):
    """A list of all slots with the filled ones first, so that a loop can stop after those."""

    slot: Int[Array, " slots"]  # rounded up to whole blocks, with slots past the end
    row: Int[Array, " slots"]  # 0 for an empty slot
    filled: Int[Array, ""]  # how many


def pack(indices: Int[Array, " slots"], block: int) -> Packed:
    """Orders the slots with those first whose row index is not -1, in whole blocks of `block`."""
    indices = jnp.pad(indices, (0, -len(indices) % block), constant_values=-1)
    slot, filled_so_far = jnp.arange(len(indices)), jnp.cumsum(indices >= 0)
    position = jnp.where(indices >= 0, filled_so_far - 1, filled_so_far[-1] + slot - filled_so_far)
    slot = jnp.zeros_like(slot).at[position].set(slot, unique_indices=True)
    return Packed(slot, jnp.maximum(indices[slot], 0), filled_so_far[-1])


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
    table, indices = lax.stop_gradient(jnp.asarray(rows.table)), jnp.ravel(rows.at)
    products = _packed_products(table, len(indices), weights, backend)
    if products is None:
        return Rows(table, rows.at).take().astype(weights.dtype) @ weights
    out = _project_packed(products, len(indices), table, pack(indices, products.block), weights)
    return out.reshape(*rows.at.shape, -1)


@runtime_checkable
class _Products(Protocol):
    """The matrix products of packed rows, which `_BlockProducts` and the kernels both implement."""

    @property
    def block(self) -> int:
        """The number of rows that are multiplied at a time."""

    def forward(self, slots: int, table: Array, packed: Packed, weights: Array) -> Array:
        """Returns each slot's row times `weights`, and zeros for an empty slot."""

    def gradient(self, table: Array, packed: Packed, d_out: Array) -> Array:
        """Returns the gradient of the weights, in float32."""


def _packed_products(
    table: Array, slots: int, weights: Array, backend: Backend
) -> _Products | None:
    """Returns the backend's products, or None where packing costs more than it saves."""
    if backend.kernels:
        from jaxsocial.core import rows_kernel

        if rows_kernel.fits(table, weights):
            return rows_kernel.KernelProducts(backend)
    is_large = slots >= 2 * CPU_BLOCK and len(weights) >= 256
    return _BlockProducts() if backend.platform == "cpu" and is_large else None


class _BlockProducts:
    """The packed products as a loop over as many blocks as are filled."""

    block = CPU_BLOCK

    def forward(self, slots: int, table: Array, packed: Packed, weights: Array) -> Array:
        def add(out: Array, slot: Array, row: Array, is_filled: Array) -> Array:
            x = Rows(table, jnp.where(is_filled, row, -1)).take()
            return out.at[slot].set(x.astype(weights.dtype) @ weights, mode="drop")

        zeros = jnp.zeros((slots, weights.shape[1]), weights.dtype)
        return fold_filled(add, zeros, packed, self.block)

    def gradient(self, table: Array, packed: Packed, d_out: Array) -> Array:
        def add(total: Array, slot: Array, row: Array, is_filled: Array) -> Array:
            x = Rows(table, jnp.where(is_filled, row, -1)).take()
            dy = d_out.at[slot].get(mode="fill", fill_value=0)
            # Summed transposed, since a CPU is slow to transpose the wide block.
            return total + jnp.dot(dy.T, x.astype(d_out.dtype), preferred_element_type="f4")

        return fold_filled(add, jnp.zeros((d_out.shape[1], table.shape[1])), packed, self.block).T


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _project_packed(
    products: _Products, slots: int, table: Array, packed: Packed, weights: Array
) -> Array:
    return products.forward(slots, table, packed, weights)


def _forward(
    products: _Products, slots: int, table: Array, packed: Packed, weights: Array
) -> tuple[Array, tuple[Array, Packed]]:
    return products.forward(slots, table, packed, weights), (table, packed)


def _backward(
    products: _Products, slots: int, residuals: tuple[Array, Packed], d_out: Array
) -> tuple[None, None, Array]:
    return None, None, products.gradient(*residuals, d_out).astype(d_out.dtype)


_project_packed.defvjp(_forward, _backward)
