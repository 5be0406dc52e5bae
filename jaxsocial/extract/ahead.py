"""Keeps the cores and the device busy with later clips, a bounded way ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from jaxsocial.caches import cache_compilations
from jaxsocial.data.records import Scene
from jaxsocial.errors import UserError
from jaxsocial.extract.batches import Batcher, Program, Row, Ticket, collect
from jaxsocial.extract.config import ExtractionConfig
from jaxsocial.extract.shots import Shot, Source, read_shot
from jaxsocial.resources import available_cores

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
