"""Computes a clip's visual, audio and motion views. None depends on the other clips."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsocial.backbones.pretrained import Pretrained, load_backbone
from jaxsocial.data.records import View
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip, each_frame, frame_times
from jaxsocial.extract.device import jit_network, network_dtype, on_cpu
from jaxsocial.extract.sampling import end_of, frames_within, nearest, spread
from jaxsocial.runtime.resources import available_cores, prefetch_map
from jaxsocial.sources.video_views import audio, motion
from jaxsocial.sources.video_views.options import ViewConfig

STOPS = 3  # frames of a stretch whose feature maps its trajectories read


class Decoded(NamedTuple):
    """The parts of a clip that need no network: frames, trajectories and sound."""

    pixels: dict[int, np.ndarray]  # by frame number
    key_frames: list[int]
    stops: list[tuple[int, np.ndarray]]  # a frame, and where the trajectories are in it
    sound: np.ndarray | None


class ViewExtractor:
    """A pipeline from clips to their views, which loads its backbone only once."""

    def __init__(self, config: ViewConfig) -> None:
        self.config, self._batch_size = config, 4 if on_cpu() else 24
        self._backbone = load_backbone(config.backbone, network_dtype())
        self._embed = jit_network(Pretrained.__call__)
        module = self._backbone.module
        widths = {"visual": module.width, "audio": audio.WIDTH, "motion": module.map_width}
        self.views = {name: View(width) for name, width in widths.items()}

    def each(self, clips: Iterable[Clip]) -> Iterator[dict[str, np.ndarray]]:
        """Yields each clip's `[1, width]` vector of each view. Threads decode a few clips ahead."""
        threads = min(available_cores(), 16)
        decode_clip = partial(decode, config=self.config)
        for decoded in prefetch_map(decode_clip, clips, threads=threads, buffer_size=threads):
            yield self._vectors(decoded)

    def _vectors(self, clip: Decoded) -> dict[str, np.ndarray]:
        frames, size = list(clip.pixels.values()), self._batch_size
        frames += frames[-1:] * (-len(frames) % size)
        batches = (np.stack(frames[i : i + size]) for i in range(0, len(frames), size))
        outputs = [self._embed(self._backbone, batch) for batch in batches]
        maps, features = (
            np.concatenate(arrays).astype(np.float32) for arrays in zip(*outputs, strict=True)
        )
        row_of = {number: row for row, number in enumerate(clip.pixels)}
        views = {
            "visual": features[[row_of[number] for number in clip.key_frames]].mean(0),
            "audio": clip.sound,
            "motion": motion.pool_along(
                maps[[row_of[number] for number, _ in clip.stops]],
                [points for _, points in clip.stops],
            ),
        }
        # Rounded as a dataset stores them, so that `predict` sees what training saw.
        return {name: x[None].astype(jnp.bfloat16) for name, x in views.items() if x is not None}


@lru_cache(maxsize=1)
def extractor(config: ViewConfig) -> ViewExtractor:
    """Returns a cached extractor, so that `predict` loads the network once for all inputs."""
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
            chosen = [stretch[index] for index in spread(len(stretch), STOPS)]
            stops += [(number, paths[distinct.index(number)]) for number in chosen]
    kept = {number: pixels[number] for number in [*key_frames, *(n for n, _ in stops)]}
    return Decoded(kept, key_frames, stops, audio.audio_view(clip))
