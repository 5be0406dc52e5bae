"""When the frames of annotated clips were filmed, and how to sample new video like them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Float64

from jaxsocial.data.records import LabelGroup, Scene
from jaxsocial.extract.config import MAX_FRAMES, ExtractionConfig
from jaxsocial.extract.rates import fallback_rate, stated_rate, usual_rate
from jaxsocial.extract.resample import resample
from jaxsocial.extract.sampling import is_same_rate, usual_gap

EVEN_FRACTION = 0.75  # of the steps between frames that must be alike for a listing to be even


class Timing:
    """A record of the clips' frame rates, in which the usual rate sets the pace for the others.

    A clip has the rate of its video where that can be read, and otherwise `fps`.
    """

    def __init__(
        self,
        names: Sequence[str],
        scenes: Sequence[Scene],
        videos: Sequence[object],
        fps: float | None,
    ) -> None:
        moving = [index for index, scene in enumerate(scenes) if scene.num_frames > 1]
        files = {index: video for index in moving if isinstance(video := videos[index], Path)}
        of_file = {file: stated_rate(file) for file in set(files.values())}
        stated = {index: rate for index, file in files.items() if (rate := of_file[file])}
        unstated = [names[index] for index in moving if index not in stated]
        fallback = fallback_rate(fps, stated.values(), unstated)
        self.rates = [stated.get(index, fallback) for index in range(len(scenes))]
        self._rate = usual_rate(self.rates[index] for index in moving) or fallback
        usual = [
            scene
            for scene, rate in zip(scenes, self.rates, strict=True)
            if scene.num_frames == 1 or is_same_rate(rate, self._rate)
        ]
        self._offsets = _common_offsets(usual)
        gap = usual_gap(np.unique(self._offsets)) if self._offsets else _even_gap(usual)
        # Annotated frames a second. None: they follow no pace, as key frames do not.
        self._pace = self._rate / gap if gap else None
        self._longest = max(
            len(self._instants(index, scene))
            if self._is_off_pace(index, scene)
            else scene.num_frames
            for index, scene in enumerate(scenes)
        )

    def sampling(self, config: ExtractionConfig) -> ExtractionConfig:
        """Returns `config` with the keys that make a new video give a scene like these."""
        if offsets := self._offsets:
            return replace(config, frames=len(offsets), offsets=offsets, sample_rate=self._rate)
        frames = min(self._longest, MAX_FRAMES)
        return replace(config, frames=frames, offsets=None, sample_rate=self._pace)

    def apply(self, index: int, scene: Scene, groups: dict[str, LabelGroup]) -> Scene:
        """Returns the scene of clip `index` with its length, resampled if its rate is unusual."""
        if scene.num_frames == 1:
            return scene
        times = scene.source_frames / self.rates[index]
        if self._is_off_pace(index, scene):
            instants = self._instants(index, scene)
            scene, times = resample(scene, times, instants, groups), instants
        # Each frame stands for an equal part of the clip.
        return replace(scene, seconds=float(np.ptp(times)) * len(times) / max(len(times) - 1, 1))

    def _is_off_pace(self, index: int, scene: Scene) -> bool:
        is_usual = scene.num_frames == 1 or is_same_rate(self.rates[index], self._rate)
        return self._pace is not None and not is_usual

    def _instants(self, index: int, scene: Scene) -> Float64[np.ndarray, " frames"]:
        """Returns the times at which a clip of another rate would be annotated at the usual one."""
        assert self._pace
        rate, frames = self.rates[index], scene.source_frames
        steps = np.ptp(frames) / rate * self._pace
        # The last frame lasts until the next would have come, which may be several steps.
        count = max(int(steps + 1e-6) + 1, round(steps + usual_gap(frames) / rate * self._pace))
        return frames[0] / rate + np.arange(count) / self._pace


def _common_offsets(scenes: Sequence[Scene]) -> tuple[int, ...] | None:
    """Returns the frames, counted from the first, that more than half of the clips have."""
    patterns = Counter(tuple((s.source_frames - s.source_frames[:1]).tolist()) for s in scenes)
    offsets, count = patterns.most_common(1)[0]
    return offsets if 2 * count > len(scenes) and 1 < len(offsets) <= MAX_FRAMES else None


def _even_gap(scenes: Sequence[Scene]) -> float | None:
    """Returns the step between annotated frames, if most are that far apart."""
    gaps = np.concatenate([np.diff(scene.source_frames) for scene in scenes])
    if not len(gaps):
        return None
    # A listing at fixed times alternates between two steps, such as 2 and 3.
    for tolerance in (0, 1):
        alike = gaps[np.abs(gaps - np.median(gaps)) <= tolerance]
        if len(alike) >= EVEN_FRACTION * len(gaps):
            return float(alike.mean())
    return None
