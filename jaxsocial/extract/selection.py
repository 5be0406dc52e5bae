"""Selects the frames to decode for a stretch of video, and the instants that they stand for."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float64, Int32

from jaxsocial.data.records import Scene
from jaxsocial.extract.config import ExtractionConfig
from jaxsocial.extract.resample import resample
from jaxsocial.extract.sampling import (
    TIME_TOLERANCE,
    end_of,
    frames_within,
    nearest,
    sample,
    snapped,
    usual_gap,
)


class Selection(NamedTuple):
    """The frames to decode for one clip or segment, and the instants that they stand for."""

    frames: Int32[np.ndarray, " decoded"]  # ascending
    times: Float64[np.ndarray, " decoded"]  # of those frames, in seconds
    instants: Float64[np.ndarray, " sampled"]  # at which the model is to see the scene
    seconds: float  # the length of the clip or segment

    def apply(self, scene: Scene) -> Scene:
        """Turns the scene of the decoded frames into that of the instants."""
        return replace(resample(scene, self.times, self.instants), seconds=self.seconds)


class Selector:
    """A sampler that treats a video as if it had been filmed at `config.sample_rate`.

    Without that rate, as in runs that recorded none, it counts the video's own frames.

    Args:
        seconds: when each frame of the whole video is shown.
        listed: the frames that have given boxes, which may be every few only. In a gap longer
            than the usual one, nobody is in view.
    """

    def __init__(
        self,
        seconds: Float64[np.ndarray, " frames"],
        listed: Int32[np.ndarray, " listed"],
        config: ExtractionConfig,
    ) -> None:
        self._seconds, self._listed, self._config = seconds, listed, config
        self._gap = usual_gap(listed)

    def select(
        self, span: range, start: float | None = None, end: float | None = None
    ) -> Selection:
        """Selects from the frames `span`. `start` and `end` are the times of the cuts, if any.

        If given boxes are so brief that no sampled frame has one, it selects from their stretch.
        """
        selection = self._select(span, start, end)
        listed = self._listed[(self._listed >= span.start) & (self._listed < span.stop)]
        is_missed = len(listed) and not np.isin(selection.frames, self._listed).any()
        if is_missed and self._config.sample_rate:
            stretch = range(listed[0], listed[-1] + 1)
            return self._select(stretch, None, None)._replace(seconds=selection.seconds)
        return selection

    def _select(self, span: range, start: float | None, end: float | None) -> Selection:
        start = float(self._seconds[span.start]) if start is None else start
        is_last = span.stop == len(self._seconds)
        last = end_of(self._seconds) if is_last else float(self._seconds[span.stop])
        end = last if end is None else min(end, last)
        low, high = np.searchsorted(self._listed, np.array([span.start, span.stop], np.int32))
        rate = self._config.sample_rate
        if rate is None or end <= start or (self._gap <= 1 and self._is_filmed_at(rate, span)):
            frames = self._count_frames(span, self._listed[low:high])
            return Selection(frames, self._seconds[frames], self._seconds[frames], end - start)
        if self._gap > 1 and high - low < 2:  # motion shows only between two listed frames
            low, high = max(low - 1, 0), high + 1
        listed = self._listed[low:high]
        instants = self._instants(span, listed, start, end, rate)
        frames = span.start + nearest(self._seconds[span.start : span.stop], instants)
        frames = np.unique(snapped(frames, listed, self._gap or len(span) / len(frames)))
        if len(frames) == 1 < len(instants) and len(listed) > 1 and frames[0] in listed:
            closest = np.argsort(np.abs(self._seconds[listed] - instants.mean()))
            frames = np.sort(listed[closest[:2]])
        return Selection(frames, self._seconds[frames], instants, end - start)

    def _is_filmed_at(self, rate: float, span: range) -> bool:
        """Returns whether the frames come at `rate`, so that counting them is exact."""
        drift = self._seconds[span.start : span.stop] * rate - np.arange(len(span))
        # Xvid shows a file's first frame for as long as its decoder lags.
        return len(span) > 2 and np.ptp(drift[1:]) < 0.1 and -0.1 < drift[1] - drift[0] < 2.1

    def _count_frames(
        self, span: range, listed: Int32[np.ndarray, " listed"]
    ) -> Int32[np.ndarray, " decoded"]:
        config = self._config
        frames = span.start + sample(len(span), config.frames, config.offsets)
        if config.offsets:
            return snapped(frames, listed, self._gap or len(span))
        return np.unique(snapped(frames, listed, self._gap or len(span) / len(frames)))

    def _instants(
        self,
        span: range,
        listed: Int32[np.ndarray, " listed"],
        start: float,
        end: float,
        rate: float,
    ) -> Float64[np.ndarray, " sampled"]:
        # The grid goes through a real frame, so a video at `rate` needs no interpolation.
        anchors = self._seconds[listed if len(listed) else [span.start]]
        start = anchors[0] - np.floor((anchors[0] - start + TIME_TOLERANCE) * rate) / rate
        config = self._config
        instants = (
            start + sample(frames_within(end - start, rate), config.frames, config.offsets) / rate
        )
        if not config.offsets or self._gap <= 1:
            return instants
        # A pattern starts on a listed frame if it fits there, as the annotated clips did.
        starts = anchors[anchors + np.ptp(instants) < anchors[-1] + TIME_TOLERANCE]
        if len(starts):
            instants += starts[nearest(starts, instants[:1])] - instants[0]
        return instants
