"""Decides whether a video is scored whole or in segments, and joins the segments' answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

from jaxsocial.errors import UserError
from jaxsocial.prediction.answers import Json, mean_scores

if TYPE_CHECKING:
    from jaxsocial.extract.decode import Clip

LONG = 2  # times a long training clip
RATE_TOLERANCE = 1.01  # 120 frames at 29.97 a second are no longer than 4 seconds
PHOTO_SECONDS = 1.0  # between the frames of a video that a run for photos looks at
Detail = TypeVar("Detail")


@dataclass(frozen=True)
class Segmenting:
    """The `--segment` and `--stride` options, in seconds.

    Without a `length`, long videos are cut to the length of the training clips.
    """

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
    def is_requested(self) -> bool:
        """Whether the user has asked for segments."""
        return bool(self.length or self.stride)

    def for_clip(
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
            usual = PHOTO_SECONDS if long == 1 else usual * frame
            is_long = len(seconds) > LONG * long
        if not (self.is_requested or is_long):
            return None
        length = self.length or usual
        return length, self.stride or length


@dataclass
class SegmentAnswers(Generic[Detail]):
    """The answers of a video's segments. It keeps a `Detail` only where a label peaks."""

    entries: list[Json] = field(default_factory=list)
    _peaks: dict[str, tuple[tuple[bool, float], int, Detail]] = field(default_factory=dict)

    def add(self, start: float, end: float, answer: Json, detail: Detail) -> None:
        """Appends the answer of the segment from `start` to `end` seconds."""
        for label, score in {"": 0.0, **answer["scores"]}.items():  # "": for lack of any score
            rank = "nobody" not in answer, score
            if label not in self._peaks or rank > self._peaks[label][0]:
                self._peaks[label] = rank, len(self.entries), detail
        self.entries.append({"start": round(start, 3), "end": round(end, 3), **answer})

    def joined(self) -> tuple[Json, Detail]:
        """Returns the mean scores, and the people and detail where the best label peaks.

        Segments with nobody in view count only if there are no others.
        """
        with_people = [entry for entry in self.entries if "nobody" not in entry]
        scores = mean_scores(with_people or self.entries)
        _, index, detail = self._peaks[max(scores, key=scores.__getitem__, default="")]
        answer = {k: v for k, v in self.entries[index].items() if k not in ("start", "end")}
        return answer | {"scores": scores, "key_segment": index, "timeline": self.entries}, detail
