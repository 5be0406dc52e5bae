"""Packs the frames of many clips into batches of one size, and runs each without waiting."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import UInt8

Pixels = UInt8[np.ndarray, "height width 3"]
Program = Callable[[UInt8[np.ndarray, "batch height width 3"]], Any]


class Batch:
    """Frames of one shape. It is padded and run when full, or when its result is needed."""

    def __init__(self, program: Program, size: int, shape: tuple[int, ...]) -> None:
        self._program = program
        self._pixels: np.ndarray | None = np.zeros((size, *shape), np.uint8)
        self._rows = 0
        self._result: Any = None

    @property
    def is_open(self) -> bool:
        return self._pixels is not None

    def add(self, frames: list[Pixels]) -> slice:
        """Takes as many of `frames` as fit, and gives their rows."""
        assert self._pixels is not None
        rows = slice(self._rows, min(self._rows + len(frames), len(self._pixels)))
        np.stack(frames[: rows.stop - rows.start], out=self._pixels[rows])
        self._rows = rows.stop
        if self._rows == len(self._pixels):
            self.run()
        return rows

    def run(self) -> None:
        if self._pixels is not None:
            self._result = jax.copy_to_host_async(self._program(self._pixels))
            self._pixels = None

    def result(self, rows: slice) -> Any:
        self.run()
        return jax.tree.map(lambda x: np.asarray(x)[rows], self._result)


Ticket = list[tuple[Batch, slice]]


class Batcher:
    """Keeps one open batch for each shape of frame."""

    def __init__(self, program: Program, size: int) -> None:
        self._program, self._size = program, size
        self._latest: dict[tuple[int, ...], Batch] = {}

    def submit(self, frames: list[Pixels]) -> Ticket:
        shape, ticket = frames[0].shape, []
        while frames:
            batch = self._latest.get(shape)
            if batch is None or not batch.is_open:
                batch = self._latest[shape] = Batch(self._program, self._size, shape)
            rows = batch.add(frames)
            ticket.append((batch, rows))
            frames = frames[rows.stop - rows.start :]
        return ticket

    def flush(self) -> None:
        for batch in self._latest.values():
            batch.run()


def collect(ticket: Ticket) -> Any:
    """Waits for the results of the submitted frames, and gives them as NumPy arrays."""
    parts = [batch.result(rows) for batch, rows in ticket]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
