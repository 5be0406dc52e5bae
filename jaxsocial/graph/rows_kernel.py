"""Pallas kernels for the packed products: they gather rows from the table as they multiply."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array

from jaxsocial.graph.target import Target

TUNE = dict(
    m=128, n=256, k=64, warps=8, stages=3, gm=128, gn=256, gk=64, gwarps=8, gstages=4, splits=2
)


def fits(table: Array, weights: Array) -> bool:
    return table.dtype == weights.dtype and all(size % 128 == 0 for size in weights.shape)


def _product(
    table: Any, slot: Any, row: Any, filled: Any, weights: Any, out: Any, *, n: int
) -> None:
    m, k = TUNE["m"], TUNE["k"]
    first, columns = pl.program_id(1) * m, pl.program_id(0) * n + jnp.arange(n)[None]
    rows = row[pl.ds(first, m)][:, None]

    def add(step: Array, total: Array) -> Array:
        inner = step * k + jnp.arange(k)
        return total + jnp.dot(
            table[rows, inner[None]],
            weights[inner[:, None], columns],
            preferred_element_type=jnp.float32,
        )

    slots = slot[pl.ds(first, m)][:, None]
    real = (first + jnp.arange(m) < filled[0])[:, None]
    zeros = jnp.zeros((m, n), out.dtype)

    @pl.when(first < filled[0])
    def _() -> None:
        total = lax.fori_loop(0, weights.shape[0] // k, add, zeros.astype(jnp.float32))
        plt.store(out.at[slots, columns], total.astype(out.dtype), mask=real)

    @pl.when(first + m > filled[0])
    def _() -> None:
        plt.store(out.at[slots, columns], zeros, mask=~real & (slots < out.shape[0]))


def _gradient(
    table: Any, slot: Any, row: Any, filled: Any, d_out: Any, partial_sums: Any, *, m: int, n: int
) -> None:
    k, part, count = TUNE["gk"], pl.program_id(2), filled[0]
    inputs, outputs = pl.program_id(1) * m + jnp.arange(m), pl.program_id(0) * n + jnp.arange(n)
    blocks = lax.div(count + k - 1, k)

    def add(block: Array, total: Array) -> Array:
        places = pl.ds(block * k, k)
        real = (block * k + jnp.arange(k) < count)[:, None]
        x = plt.load(table.at[row[places][:, None], inputs[None]], mask=real, other=0)
        incoming = plt.load(d_out.at[slot[places][:, None], outputs[None]], mask=real, other=0)
        return total + jnp.dot(x.T, incoming, preferred_element_type=jnp.float32)

    start, stop = (lax.div(blocks * p, partial_sums.shape[0]) for p in (part, part + 1))
    partial_sums[part, inputs[:, None], outputs[None]] = lax.fori_loop(
        start, stop, add, jnp.zeros((m, n), jnp.float32)
    )


@dataclass(frozen=True)
class Steps:
    target: Target
    block: int = 256

    def product(self, slots: int, table: Array, packed: Any, weights: Array) -> Array:
        width = weights.shape[1]
        n = min(TUNE["n"], width & -width)
        return self.target.launch(
            partial(_product, n=n),
            name="rows_product",
            grid=(width // n, len(packed.slot) // TUNE["m"]),
            out_shape=jax.ShapeDtypeStruct((slots, width), weights.dtype),
            warps=TUNE["warps"],
            stages=TUNE["stages"],
        )(table, packed.slot, packed.row, packed.filled[None], weights)

    def gradient(self, table: Array, packed: Any, d_out: Array) -> Array:
        inputs, width = table.shape[1], d_out.shape[1]
        m, n = min(TUNE["gm"], inputs & -inputs), min(TUNE["gn"], width & -width)
        parts = TUNE["splits"]
        return self.target.launch(
            partial(_gradient, m=m, n=n),
            name="rows_gradient",
            grid=(width // n, inputs // m, parts),
            out_shape=jax.ShapeDtypeStruct((parts, inputs, width), jnp.float32),
            warps=TUNE["gwarps"],
            stages=TUNE["gstages"],
        )(table, packed.slot, packed.row, packed.filled[None], d_out).sum(0)
