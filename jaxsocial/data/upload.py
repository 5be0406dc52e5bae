"""Fills a table on devices piece by piece."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

PIECE_BYTES = 128 << 20  # of features on the host at a time


class SmallUpload:
    """Gathered on the host and sent once, which compiles nothing."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, sharding: jax.sharding.Sharding) -> None:
        self._table, self._filled, self._sharding = np.zeros(shape, dtype), 0, sharding

    def append(self, rows: np.ndarray) -> None:
        self._table[self._filled : self._filled + len(rows)] = rows
        self._filled += len(rows)

    def finish(self) -> Array:
        return jax.device_put(self._table, self._sharding)


class LargeUpload:
    """The host never holds all of it."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, sharding: jax.sharding.Sharding) -> None:
        rows, width = shape
        self._table = jax.jit(partial(jnp.zeros, shape, dtype), out_shardings=sharding)()
        length = min(max(PIECE_BYTES // (width * self._table.dtype.itemsize), 1), rows)
        self._piece = np.zeros((length, width), dtype)
        self._sent = self._waiting = 0

    def append(self, rows: np.ndarray) -> None:
        while len(rows):
            count = min(len(rows), len(self._piece) - self._waiting)
            self._piece[self._waiting : self._waiting + count] = rows[:count]
            self._waiting, rows = self._waiting + count, rows[count:]
            if self._waiting == len(self._piece):
                self._send()

    def finish(self) -> Array:
        if self._waiting:
            self._send()
        return self._table

    def _send(self) -> None:
        # The piece is filled again at once, so the copy must be over.
        piece, start = self._piece[: self._waiting], np.int32(self._sent)
        self._table = _write(self._table, piece, start).block_until_ready()
        self._sent, self._waiting = self._sent + self._waiting, 0


@partial(jax.jit, donate_argnums=0)
def _write(table: Array, piece: Array, start: Array) -> Array:
    # Moved as integers: the CPU would widen a whole bfloat16 table to update a slice of it.
    bits = f"uint{8 * table.dtype.itemsize}"
    return lax.dynamic_update_slice(table.view(bits), piece.view(bits), (start, 0)).view(
        table.dtype
    )
