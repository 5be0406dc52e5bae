"""Clips in, scenes out: threads decode while the device detects and embeds."""

import dataclasses
import functools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from jaxsocial.data.records import Scene
from jaxsocial.extract.batches import Batcher, Ticket, collect
from jaxsocial.extract.config import ExtractionConfig
from jaxsocial.extract.decode import Clip, Frames, read_frames
from jaxsocial.extract.networks import Seen, load_networks, look
from jaxsocial.extract.sampling import canvas
from jaxsocial.extract.tracks import link_tracks
from jaxsocial.graph.target import CPU_OPTIONS

_BATCH_PIXELS = 64 * 480**2  # on an accelerator
_BATCHES_IN_FLIGHT = 6
_DECODED_BYTES = 2**30  # decoded frames that may wait for the device


class Extractor:
    """Loads the networks of `config` once, for any number of clips."""

    def __init__(self, config: ExtractionConfig) -> None:
        self.config = config
        on_cpu = jax.default_backend() == "cpu"
        self.networks = load_networks(config, jnp.float32 if on_cpu else jnp.bfloat16)
        # The batch follows from the config alone, so a frame meets the same program in any company.
        self.batch_size = 1 if on_cpu else min(_BATCH_PIXELS // config.frame_size**2, 128)
        options = CPU_OPTIONS if on_cpu else None
        program = jax.jit(look, static_argnames="config", compiler_options=options)
        self.look = functools.partial(program, self.networks, config=config)
        _, backbone, box_backbone = self.networks
        self.frame_width = backbone.module.width if backbone else 0
        self.box_width = backbone.module.map_width * config.bands if backbone else 0
        if box_backbone:
            self.box_width = box_backbone.module.width

    def scenes(self, clips: Iterable[Clip]) -> Iterator[Scene]:
        """A scene for each clip, in order and without labels. Reads a bounded way ahead."""
        batcher = Batcher(self.look, self.batch_size)
        waiting: deque[tuple[Frames, Ticket]] = deque()

        def oldest() -> Scene:
            frames, ticket = waiting.popleft()
            return build_scene(frames, collect(ticket))

        for frames in decode_ahead(clips, self.config):
            waiting.append((dataclasses.replace(frames, pixels=[]), batcher.submit(frames.pixels)))
            # Wait for a clip only when enough work lies behind it to keep the device busy.
            while _frames_behind(waiting) >= _BATCHES_IN_FLIGHT * self.batch_size:
                yield oldest()
        batcher.flush()
        while waiting:
            yield oldest()


def decode_ahead(clips: Iterable[Clip], config: ExtractionConfig) -> Iterator[Frames]:
    """Each clip's frames in order, decoded by a thread a core."""
    cores = os.cpu_count() or 1
    clip_bytes = 3 * config.frames * config.frame_size**2
    ahead = max(min(3 * cores, _DECODED_BYTES // clip_bytes), 1)
    scaled = functools.partial(canvas, side=config.frame_size)
    pool, pending = ThreadPoolExecutor(cores), deque[Future[Frames]]()
    try:
        for clip in clips:
            pending.append(pool.submit(read_frames, clip, config.frames, scaled))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _frames_behind(waiting: deque[tuple[Frames, Ticket]]) -> int:
    return sum([len(frames.source_frames) for frames, _ in waiting][1:])


def build_scene(frames: Frames, seen: Seen) -> Scene:
    """Links tracks and drops empty slots."""
    on_host = jax.device_get(seen)
    (boxes, category, score, filled), colours, box_features, frame_features = on_host
    people = colours.shape[1]
    track = np.full(filled.shape, -1, np.int32)
    track[:, :people] = link_tracks(boxes[:, :people], colours, filled[:, :people])
    frame, slot = np.nonzero(filled)
    return Scene(
        size=frames.size,
        source_frames=frames.source_frames,
        frame=frame.astype(np.int32),
        boxes=boxes[filled] * np.array(frames.size * 2, np.float32),
        is_person=slot < people,
        category=category[filled].astype(np.int32),
        track=track[filled],
        score=score[filled],
        box_features=None if box_features is None else box_features[filled],
        frame_features=frame_features,
    )
