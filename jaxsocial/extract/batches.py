"""Packs the frames of many clips into batches of one size, and runs each without waiting."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

Row = tuple[np.ndarray, ...]  # one frame's share of each of a program's arguments
Program = Callable[..., Any]


class Batch:
    """Frames of one shape. It is padded and run when full, or when its result is needed."""

    def __init__(self, program: Program, size: int, like: Row) -> None:
        self._program, self._size = program, size
        self._arguments = [np.zeros((size, *x.shape), x.dtype) for x in like]
        self._rows = 0
        self._result: Any = None

    @property
    def is_open(self) -> bool:
        return bool(self._arguments)

    def add(self, frames: Sequence[Row]) -> slice:
        """Takes as many of `frames` as fit, and gives their rows."""
        rows = slice(self._rows, min(self._rows + len(frames), self._size))
        for place, argument in enumerate(self._arguments):
            np.stack([row[place] for row in frames[: rows.stop - rows.start]], out=argument[rows])
        self._rows = rows.stop
        if self._rows == self._size:
            self.run()
        return rows

    def run(self) -> None:
        if self.is_open:
            self._result = jax.copy_to_host_async(self._program(*self._arguments))
            self._arguments = []

    def result(self, rows: slice) -> Any:
        self.run()
        return jax.tree.map(lambda x: np.asarray(x)[rows], self._result)


Ticket = list[tuple[Batch, slice]]


class Batcher:
    """Keeps one open batch for each shape of frame."""

    def __init__(self, program: Program, size: int) -> None:
        self._program, self._size = program, size
        self._latest: dict[object, Batch] = {}

    def submit(self, frames: Sequence[Row]) -> Ticket:
        shape, ticket = tuple(x.shape for x in frames[0]), []
        while frames:
            batch = self._latest.get(shape)
            if batch is None or not batch.is_open:
                batch = self._latest[shape] = Batch(self._program, self._size, frames[0])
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
