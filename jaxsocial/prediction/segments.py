"""Whether a video is scored whole or in segments, and how the segments' answers join."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from jaxsocial.errors import UserError
from jaxsocial.prediction.answers import mean_scores

if TYPE_CHECKING:
    from jaxsocial.extract.decode import Clip

LONG = 2  # times a long training clip
RATE_TOLERANCE = 1.01  # 120 frames at 29.97 a second are no longer than 4 seconds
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

    def of(
        self,
        clip: "Clip",
        clip_seconds: Sequence[float] | None = None,
        clip_frames: Sequence[int] | None = None,
    ) -> tuple[float, float] | None:
        """Returns the length and stride for a video, or None to take it whole.

        A run gives the lengths of a usual and of a long training clip in seconds or, if it
        recorded none, in frames.
        """
        from jaxsocial.extract.decode import frame_times

        is_known = self.length or clip_seconds or clip_frames
        if self.stride and not is_known:
            raise UserError("This run does not record how long its clips were. Add --segment.")
        if self.length == 0 or not is_known:
            return None
        _, seconds = frame_times(clip)
        if len(seconds) < 2 or not (frame := float(seconds[-1]) / (len(seconds) - 1)):
            return None
        if clip_seconds:
            usual, long = clip_seconds
            is_long = len(seconds) * frame > LONG * long * RATE_TOLERANCE
        else:
            usual, long = clip_frames or (0, 0)
            usual, is_long = (
                PHOTO_SECONDS if long == 1 else usual * frame,
                len(seconds) > LONG * long,
            )
        if not (self.is_asked or is_long):
            return None
        length = self.length or usual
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
