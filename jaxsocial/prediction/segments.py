"""Whether a video is scored whole or in segments, and how the segments' answers join."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from jaxsocial.errors import UserError
from jaxsocial.training.answers import mean_scores

LONG = 2  # times the longest training clip
PHOTO_SECONDS = 1.0  # between the frames of a video that a run for photos looks at
Detail = TypeVar("Detail")


@dataclass(frozen=True)
class Cutting:
    """In seconds. Without a `length`, long videos are cut as the training clips were."""

    length: float | None = None  # 0: never cut
    stride: float | None = None  # None: the length

    def __post_init__(self) -> None:
        if not 0 <= (self.length or 0) < math.inf:
            raise UserError(f"--segment must be 0 or more seconds, and not {self.length}.")
        if self.stride is not None and not 0 < self.stride < math.inf:
            raise UserError(f"--stride must be more than 0 seconds, and not {self.stride}.")
        if self.stride and self.length == 0:
            raise UserError("--segment 0 scores a video whole. Leave out --stride.")

    @property
    def is_asked(self) -> bool:
        return bool(self.length or self.stride)

    def of(self, path: Path, clip_frames: Sequence[int] | None) -> tuple[float, float] | None:
        """The length and stride for a video, or None to take it whole."""
        from jaxsocial.extract.decode import Clip, frame_times

        if self.stride and not (self.length or clip_frames):
            raise UserError("This run does not record how long its clips were. Add --segment.")
        if self.length == 0 or not (self.length or clip_frames):
            return None
        _, seconds = frame_times(Clip(path))
        if len(seconds) < 2 or not (frame := float(seconds[-1]) / (len(seconds) - 1)):
            return None
        usual, longest = clip_frames or (0, 0)
        if not self.is_asked and len(seconds) <= LONG * longest:
            return None
        length = self.length or (PHOTO_SECONDS if longest == 1 else usual * frame)
        return length, self.stride or length


@dataclass
class Timeline(Generic[Detail]):
    """A video's segments. It keeps a `Detail` only of those in which a label scores highest."""

    entries: list[dict[str, Any]] = field(default_factory=list)
    _peaks: dict[str, tuple[tuple[bool, float], int, Detail]] = field(default_factory=dict)

    def add(self, start: float, end: float, answer: dict[str, Any], detail: Detail) -> None:
        for label, score in {"": 0.0, **answer["scores"]}.items():  # "": for lack of any score
            merit = "nobody" not in answer, score
            if label not in self._peaks or merit > self._peaks[label][0]:
                self._peaks[label] = merit, len(self.entries), detail
        self.entries.append({"start": round(start, 3), "end": round(end, 3), **answer})

    def joined(self) -> tuple[dict[str, Any], Detail]:
        """The mean scores, with the people and detail of the segment where the best label peaks.

        Segments with nobody in view count only if there are no others.
        """
        scores = mean_scores([own for own in self.entries if "nobody" not in own] or self.entries)
        _, place, detail = self._peaks[max(scores, key=scores.__getitem__, default="")]
        own = {k: v for k, v in self.entries[place].items() if k not in ("start", "end")}
        return own | {"scores": scores, "key_segment": place, "timeline": self.entries}, detail
