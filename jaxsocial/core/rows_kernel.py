"""Pallas kernels for the packed products: they gather rows from the table as they multiply."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from jaxsocial.core.backend import Backend, Ref, has_triton
from jaxsocial.core.rows import Packed

if has_triton():
    import jax.experimental.pallas.triton as plt

# A program makes a tile of ROWS by up to COLUMNS, and adds DEPTH terms to it at a time.
ROWS, COLUMNS, DEPTH = 128, 256, 64
PROGRAMS = 128  # that fill an H100


def fits(table: Array, weights: Array) -> bool:
    """Returns whether the kernels take this table and these weights."""
    return table.dtype == weights.dtype and all(size % ROWS == 0 for size in weights.shape)


def _product(
    table: Ref, slot: Ref, row: Ref, filled: Ref, weights: Ref, out: Ref, *, columns: int
) -> None:
    first, column = pl.program_id(1) * ROWS, pl.program_id(0) * columns + jnp.arange(columns)[None]
    rows, slots = (ref[pl.ds(first, ROWS)][:, None] for ref in (row, slot))
    is_filled = (first + jnp.arange(ROWS) < filled[0])[:, None]
    zeros = jnp.zeros((ROWS, columns), out.dtype)

    def add(step: Array, total: Array) -> Array:
        inner = step * DEPTH + jnp.arange(DEPTH)
        x, w = table[rows, inner[None]], weights[inner[:, None], column]
        return total + jnp.dot(x, w, preferred_element_type=jnp.float32)

    @pl.when(first < filled[0])
    def _() -> None:
        total = lax.fori_loop(0, weights.shape[0] // DEPTH, add, zeros.astype(jnp.float32))
        plt.store(out.at[slots, column], total.astype(out.dtype), mask=is_filled)

    @pl.when(first + ROWS > filled[0])
    def _() -> None:
        plt.store(out.at[slots, column], zeros, mask=~is_filled & (slots < out.shape[0]))


def _gradient(
    table: Ref, slot: Ref, row: Ref, filled: Ref, d_out: Ref, parts: Ref, *, columns: int
) -> None:
    inputs = pl.program_id(1) * ROWS + jnp.arange(ROWS)
    outputs = pl.program_id(0) * columns + jnp.arange(columns)
    part, count = pl.program_id(2), filled[0]

    def add(block: Array, total: Array) -> Array:
        positions = pl.ds(block * DEPTH, DEPTH)
        is_filled = (block * DEPTH + jnp.arange(DEPTH) < count)[:, None]
        x = plt.load(table.at[row[positions][:, None], inputs[None]], mask=is_filled, other=0)
        dy = plt.load(d_out.at[slot[positions][:, None], outputs[None]], mask=is_filled, other=0)
        return total + jnp.dot(x.T, dy, preferred_element_type=jnp.float32)

    blocks = lax.div(count + DEPTH - 1, DEPTH)
    start, stop = (lax.div(blocks * p, parts.shape[0]) for p in (part, part + 1))
    total = lax.fori_loop(start, stop, add, jnp.zeros((ROWS, columns), jnp.float32))
    parts[part, inputs[:, None], outputs[None]] = total


def _columns(width: int) -> int:
    return COLUMNS if width % COLUMNS == 0 else ROWS


@dataclass(frozen=True)
class KernelProducts:
    """The two products of `rows.project_rows`, each as one kernel."""

    backend: Backend
    block: int = ROWS

    def forward(self, slots: int, table: Array, packed: Packed, weights: Array) -> Array:
        """Returns each slot's row times `weights`, and zeros for an empty slot."""
        width = weights.shape[1]
        return self.backend.launch(
            partial(_product, columns=_columns(width)),
            name="rows_product",
            grid=(width // _columns(width), len(packed.slot) // ROWS),
            out_shape=jax.ShapeDtypeStruct((slots, width), weights.dtype),
            warps=8,
            stages=4,
        )(table, packed.slot, packed.row, packed.filled[None], weights)

    def gradient(self, table: Array, packed: Packed, d_out: Array) -> Array:
        """Returns the gradient of the weights, in float32."""
        inputs, width = table.shape[1], d_out.shape[1]
        tiles = (width // _columns(width), inputs // ROWS)
        # Too few tiles to fill the GPU: each is summed in parts, of 2,048 rows or more.
        parts = max(min(PROGRAMS // (tiles[0] * tiles[1]), len(d_out) // 2048), 1)
        return self.backend.launch(
            partial(_gradient, columns=_columns(width)),
            name="rows_gradient",
            grid=(*tiles, parts),
            out_shape=jax.ShapeDtypeStruct((parts, inputs, width), jnp.float32),
            warps=8,
            stages=5,
        )(table, packed.slot, packed.row, packed.filled[None], d_out).sum(0)
