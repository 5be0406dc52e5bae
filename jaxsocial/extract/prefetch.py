"""Keeps the cores and the device busy with later clips, a bounded way ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsocial.data.records import Scene
from jaxsocial.errors import UserError
from jaxsocial.extract.clips import Shot, Source, read_shot
from jaxsocial.extract.config import ExtractionConfig
from jaxsocial.runtime.caches import cache_compilations
from jaxsocial.runtime.resources import available_cores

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


_BATCHES_IN_FLIGHT = 6
_DECODED_BYTES = 2**30  # decoded frames that may wait for the device

Attempt = Shot | UserError


class Pass(NamedTuple):
    """One program over the frames of the shots that need it."""

    needed: Callable[[Shot], bool]
    rows: Callable[[Shot], Sequence[Row]]  # the program's arguments for each frame
    program: Program
    finish: Callable[[Shot, Any], Scene]  # from its results
    is_last: bool = False  # for those shots, whose pixels can then go


def decode_ahead(sources: Iterable[Source], config: ExtractionConfig) -> Iterator[Attempt]:
    """Each clip's shot in order, decoded by a thread a core."""

    def attempt(source: Source) -> Attempt:
        try:
            return read_shot(source, config)
        except UserError as error:
            return error

    cores = available_cores()
    width, height = config.kept_size or (0, 0)
    clip_bytes = 3 * config.frames * max(config.frame_size**2, width * height)
    ahead = max(min(3 * cores, _DECODED_BYTES // clip_bytes), 1)
    pool, pending = ThreadPoolExecutor(cores), deque[Future[Attempt]]()
    try:
        for source in sources:
            pending.append(pool.submit(attempt, source))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def run_ahead(shots: Iterable[Attempt], step: Pass, batch_size: int) -> Iterator[Attempt]:
    """Each shot in order, after `step`. The frames of several shots share batches."""
    batcher = Batcher(cache_compilations()(step.program), batch_size)
    waiting: deque[tuple[Attempt, Ticket]] = deque()

    def oldest() -> Attempt:
        shot, ticket = waiting.popleft()
        if isinstance(shot, UserError) or not ticket:
            return shot
        try:
            return replace(shot, scene=step.finish(shot, collect(ticket)))
        except UserError as error:
            return error

    def frames_behind() -> int:
        counts = [shot.scene.num_frames if isinstance(shot, Shot) else 1 for shot, _ in waiting]
        return sum(counts[1:])

    for shot in shots:
        ticket: Ticket = []
        if isinstance(shot, Shot) and step.needed(shot):
            ticket = batcher.submit(step.rows(shot))
            shot = replace(shot, pixels=[]) if step.is_last else shot
        waiting.append((shot, ticket))
        # Wait for a shot only when enough work lies behind it to keep the device busy.
        while waiting and (not waiting[0][1] or frames_behind() >= _BATCHES_IN_FLIGHT * batch_size):
            yield oldest()
    batcher.flush()
    while waiting:
        yield oldest()
