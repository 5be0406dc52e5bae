"""A clip's three views. None depends on the clips that are read along with it."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsocial.backbones.pretrained import Pretrained, load_backbone
from jaxsocial.core.backend import CPU_OPTIONS, default_dtype
from jaxsocial.data.records import View
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip, each_frame, frame_times
from jaxsocial.extract.sampling import end_of, frames_within, nearest, spread
from jaxsocial.runtime.resources import available_cores
from jaxsocial.sources.video_views import audio, motion
from jaxsocial.sources.video_views.options import ViewConfig

STOPS = 3  # frames of a stretch whose feature maps its trajectories read


class Decoded(NamedTuple):
    """All that needs no network."""

    pixels: dict[int, np.ndarray]  # by frame number
    key_frames: list[int]
    stops: list[tuple[int, np.ndarray]]  # a frame, and where the trajectories are in it
    sound: np.ndarray | None


class ViewExtractor:
    def __init__(self, config: ViewConfig) -> None:
        on_cpu = jax.default_backend() == "cpu"
        self.config, self._batch = config, 4 if on_cpu else 24
        self._backbone = load_backbone(config.backbone, default_dtype(jax.local_devices()[0]))
        self._look = jax.jit(Pretrained.__call__, compiler_options=CPU_OPTIONS if on_cpu else None)
        module = self._backbone.module
        widths = {"visual": module.width, "audio": audio.WIDTH, "motion": module.map_width}
        self.views = {name: View(width) for name, width in widths.items()}

    def each(self, clips: Iterable[Clip]) -> Iterator[dict[str, np.ndarray]]:
        """Threads decode a few clips ahead of the network."""
        ahead = min(available_cores(), 16)
        pending: deque[Future[Decoded]] = deque()
        with ThreadPoolExecutor(ahead) as threads:
            for clip in clips:
                pending.append(threads.submit(decode, clip, self.config))
                if len(pending) > ahead:
                    yield self._vectors(pending.popleft().result())
            yield from (self._vectors(future.result()) for future in pending)

    def _vectors(self, clip: Decoded) -> dict[str, np.ndarray]:
        frames, size = list(clip.pixels.values()), self._batch
        frames += frames[-1:] * (-len(frames) % size)
        batches = (np.stack(frames[i : i + size]) for i in range(0, len(frames), size))
        seen = [self._look(self._backbone, batch) for batch in batches]
        maps, features = (np.concatenate(own).astype(np.float32) for own in zip(*seen, strict=True))
        place = {number: place for place, number in enumerate(clip.pixels)}
        views = {
            "visual": features[[place[number] for number in clip.key_frames]].mean(0),
            "audio": clip.sound,
            "motion": motion.pool_along(
                maps[[place[number] for number, _ in clip.stops]], [at for _, at in clip.stops]
            ),
        }
        # Rounded as a dataset stores them, so that `predict` sees what training saw.
        return {name: x[None].astype(jnp.bfloat16) for name, x in views.items() if x is not None}


@lru_cache(maxsize=1)
def extractor(config: ViewConfig) -> ViewExtractor:
    """`predict` reads its inputs one by one, and loads the network once."""
    return ViewExtractor(config)


def decode(clip: Clip, config: ViewConfig) -> Decoded:
    """Reads a clip's frames and sound, and follows the points that move."""
    first, seconds = frame_times(replace(clip, fps=config.fps))
    # The frame for each tick of a clock at the sample rate. A slower video repeats some.
    ticks, rate = first + np.arange(len(seconds)), config.sample_rate
    if rate:
        instants = seconds[0] + np.arange(frames_within(end_of(seconds) - seconds[0], rate)) / rate
        ticks = first + nearest(seconds, instants)
    length = min(config.trajectory_frames, len(ticks))
    key_frames = ticks[spread(len(ticks), config.frames)].tolist()
    starts = spread(len(ticks) - length + 1, min(config.stretches, len(ticks) // length))
    stretches = [ticks[start : start + length].tolist() for start in starts]
    numbers = np.array(sorted(set(key_frames).union(*stretches)), np.int32)
    square = config.size, config.size
    pixels = {n: frame for n, _, frame in each_frame(clip.path, numbers, lambda _: square)}

    # A file may hold fewer frames than its packets promise.
    key_frames = [number for number in key_frames if number in pixels] or list(pixels)[:1]
    if not key_frames:
        raise UserError(f"{clip.path}: No frame of this video can be decoded. Replace it.")
    stops = []
    for planned in stretches:
        stretch = [number for number in planned if number in pixels]
        distinct = sorted(set(stretch))
        if len(distinct) < 2:
            continue
        steps = rate * np.ptp(seconds[np.array(distinct) - first]) if rate else None
        paths = motion.trajectories([pixels[number] for number in distinct], steps)
        if paths.size:
            chosen = [stretch[at] for at in spread(len(stretch), STOPS)]
            stops += [(number, paths[distinct.index(number)]) for number in chosen]
    kept = {number: pixels[number] for number in [*key_frames, *(n for n, _ in stops)]}
    return Decoded(kept, key_frames, stops, audio.audio_view(clip))
