"""Keeps the cores and the device busy with later clips, while earlier ones are being finished."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsocial.data.records import Scene
from jaxsocial.errors import UserError
from jaxsocial.extract.clips import ClipSource, DecodedClip, decode_clip
from jaxsocial.extract.config import ExtractionConfig
from jaxsocial.runtime.caches import cache_compilations
from jaxsocial.runtime.resources import available_cores, prefetch_map

_BATCHES_IN_FLIGHT = 6
_DECODED_BYTES = 2**30  # decoded frames that may wait for the device

ClipOrError = DecodedClip | UserError
FrameArguments = tuple[np.ndarray, ...]  # a program's arguments for one frame
Program = Callable[..., Any]


class FrameBatch:
    """A batch of frames of one shape. It runs when it is full, or padded when it is needed."""

    def __init__(self, program: Program, size: int, example: FrameArguments) -> None:
        self._program, self._size = program, size
        self._arguments = [np.zeros((size, *x.shape), x.dtype) for x in example]
        self._rows = 0
        self._result: Any = None

    @property
    def is_open(self) -> bool:
        """Whether the batch has not run yet, and so takes more frames."""
        return bool(self._arguments)

    def add(self, frames: Sequence[FrameArguments]) -> slice:
        """Adds as many of `frames` as fit, and returns their rows in the batch."""
        rows = slice(self._rows, min(self._rows + len(frames), self._size))
        for index, argument in enumerate(self._arguments):
            np.stack([row[index] for row in frames[: rows.stop - rows.start]], out=argument[rows])
        self._rows = rows.stop
        if self._rows == self._size:
            self.run()
        return rows

    def run(self) -> None:
        """Starts the program, unless it has been started, and does not wait for it."""
        if self.is_open:
            self._result = jax.copy_to_host_async(self._program(*self._arguments))
            self._arguments = []

    def result(self, rows: slice) -> Any:
        """Waits for the program, and returns these rows of its results as NumPy arrays."""
        self.run()
        return jax.tree.map(lambda x: np.asarray(x)[rows], self._result)


Ticket = list[tuple[FrameBatch, slice]]  # where the results of one clip's frames will be


class FrameBatcher:
    """A collector of frames from many clips, with one open batch for each shape of frame."""

    def __init__(self, program: Program, size: int) -> None:
        self._program, self._size = program, size
        self._latest: dict[object, FrameBatch] = {}

    def submit(self, frames: Sequence[FrameArguments]) -> Ticket:
        """Adds one clip's frames to batches, and returns the ticket for `collect`."""
        shape, ticket = tuple(x.shape for x in frames[0]), []
        while frames:
            batch = self._latest.get(shape)
            if batch is None or not batch.is_open:
                batch = self._latest[shape] = FrameBatch(self._program, self._size, frames[0])
            rows = batch.add(frames)
            ticket.append((batch, rows))
            frames = frames[rows.stop - rows.start :]
        return ticket

    def flush(self) -> None:
        """Starts the batches that are not full."""
        for batch in self._latest.values():
            batch.run()


def collect(ticket: Ticket) -> Any:
    """Waits for the results of the submitted frames, and returns them as NumPy arrays."""
    parts = [batch.result(rows) for batch, rows in ticket]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


class NetworkPass(NamedTuple):
    """One program, to be run over the frames of each clip for which it is `needed`."""

    needed: Callable[[DecodedClip], bool]
    arguments: Callable[[DecodedClip], Sequence[FrameArguments]]
    program: Program
    finish: Callable[[DecodedClip, Any], Scene]  # makes the new scene of the program's results
    is_last: bool = False  # whether the pixels of those clips can be freed afterwards


def prefetch_clips(
    sources: Iterable[ClipSource], config: ExtractionConfig
) -> Iterator[ClipOrError]:
    """Yields each clip decoded, or its error, in order. Each core has a decoding thread."""

    def attempt(source: ClipSource) -> ClipOrError:
        try:
            return decode_clip(source, config)
        except UserError as error:
            return error

    cores = available_cores()
    width, height = config.kept_size or (0, 0)
    clip_bytes = 3 * config.frames * max(config.frame_size**2, width * height)
    buffer_size = max(min(3 * cores, _DECODED_BYTES // clip_bytes), 1)
    return prefetch_map(attempt, sources, threads=cores, buffer_size=buffer_size)


def run_pass(
    decoded_clips: Iterable[ClipOrError], network_pass: NetworkPass, batch_size: int
) -> Iterator[ClipOrError]:
    """Yields each clip in order, after `network_pass`. Several clips' frames share batches."""
    batcher = FrameBatcher(cache_compilations()(network_pass.program), batch_size)
    waiting: deque[tuple[ClipOrError, Ticket]] = deque()

    def finish_oldest() -> ClipOrError:
        decoded, ticket = waiting.popleft()
        if isinstance(decoded, UserError) or not ticket:
            return decoded
        try:
            return replace(decoded, scene=network_pass.finish(decoded, collect(ticket)))
        except UserError as error:
            return error

    def frames_behind() -> int:
        counts = [
            decoded.scene.num_frames if isinstance(decoded, DecodedClip) else 1
            for decoded, _ in waiting
        ]
        return sum(counts[1:])

    for decoded in decoded_clips:
        ticket: Ticket = []
        if isinstance(decoded, DecodedClip) and network_pass.needed(decoded):
            ticket = batcher.submit(network_pass.arguments(decoded))
            decoded = replace(decoded, pixels=[]) if network_pass.is_last else decoded
        waiting.append((decoded, ticket))
        # Wait for a clip only when enough work lies behind it to keep the device busy.
        while waiting and (not waiting[0][1] or frames_behind() >= _BATCHES_IN_FLIGHT * batch_size):
            yield finish_oldest()
    batcher.flush()
    while waiting:
        yield finish_oldest()
