"""The boxes of one input, and the rules that all their formats share."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Bool, Float, Float32, Int32

from jaxsocial.data.records import Scene
from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.options import BoxOptions

PERSON_NAMES = ("person", "persons", "people", "pedestrian", "human")
LEAST_SCORE = 0.5
MOST_PIXELS = 10**6  # along a side
MOST_NUMBER = 2**31 - 1  # of a frame or a track

Key = TypeVar("Key", bound=Hashable)
Where = Callable[[int], str]  # a row's file and line


@dataclass(frozen=True)
class Boxes:
    frame: Int32[np.ndarray, " boxes"]  # in the source, from 0
    boxes: Float32[np.ndarray, "boxes 4"]  # corners in pixels
    is_person: Bool[np.ndarray, " boxes"]
    category: Int32[np.ndarray, " boxes"]  # -1: it has no number
    track: Int32[np.ndarray, " boxes"]  # -1: not tracked
    score: Float32[np.ndarray, " boxes"]
    size: tuple[int, int] | None = None
    pairs: Int32[np.ndarray, "pairs 2"] = field(default_factory=lambda: np.zeros((0, 2), np.int32))

    def take(self, rows: np.ndarray, size: tuple[int, int] | None = None) -> "Boxes":
        """These rows, frame by frame, without pairs."""
        rows = rows[np.argsort(self.frame[rows], kind="stable")]
        return Boxes(**{key: getattr(self, key)[rows] for key in _ARRAYS}, size=size or self.size)

    def scene(
        self,
        size: tuple[int, int] | None = None,
        source_frames: Sequence[int] | np.ndarray | None = None,
    ) -> Scene:
        """The boxes and pairs of these frames, or of all that have boxes. No size is (0, 0)."""
        if source_frames is None:
            source_frames = np.unique(self.frame) if len(self.frame) else [0]
        frames = np.asarray(source_frames, np.int32)
        begin, end = (np.searchsorted(self.frame, frames, side) for side in ("left", "right"))
        frame, rows = _spans(begin, end)
        shift = (end - begin).cumsum() - end  # from a frame's rows here to those of the scene
        pair_frame, pairs = _spans(
            *np.searchsorted(self.frame[self.pairs[:, 0]], [frames, frames + 1])
        )
        return Scene(
            size or self.size or (0, 0),
            frames,
            frame,
            **{key: getattr(self, key)[rows] for key in _ARRAYS[1:]},
            pairs=(self.pairs[pairs] + shift[pair_frame, None]).astype(np.int32),
        )


_ARRAYS = ("frame", "boxes", "is_person", "category", "track", "score")


def _spans(begin: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each number of all these ranges: which range it is in, and the number."""
    span = np.repeat(np.arange(len(begin), dtype=np.int32), end - begin)
    return span, np.arange(len(span)) + (end - (end - begin).cumsum())[span]


def checked_boxes(
    where: Where,
    frame: np.ndarray,
    corners: Float[np.ndarray, "rows 4"],
    is_person: np.ndarray,
    categories: Sequence[str],
    track: np.ndarray,
    score: np.ndarray,
) -> Boxes:
    """All rows of a file. A row without a box has NaN for corners."""
    for wrong, fault in (
        (frame < 0, "The frame lies before the first. Say which that is: first_frame=NUMBER."),
        (np.maximum(frame, track) >= MOST_NUMBER, f"Frames and tracks end at {MOST_NUMBER:,}."),
        ((np.abs(corners) > MOST_PIXELS).any(1), f"A box lies past {MOST_PIXELS:,} pixels."),
        (
            (corners[:, 2:] < corners[:, :2]).any(1),
            "The box ends before it starts. Are widths and heights mixed up with corners?",
        ),
    ):
        if wrong.any():
            raise UserError(f"{where(int(wrong.argmax()))}: {fault}")
    numbers = {text: int(text) if _is_id(text) else -1 for text in set(categories)}
    category = np.array([numbers[text] for text in categories], np.int32)
    frame, track = frame.astype(np.int32), np.maximum(track, -1).astype(np.int32)
    return Boxes(frame, corners.astype("f4"), is_person, category, track, score.astype("f4"))


def joined(frames: dict[int, Boxes]) -> Boxes:
    """The boxes of single images, as these frames of one clip."""
    parts = [replace(own, frame=np.full_like(own.frame, n)) for n, own in sorted(frames.items())]
    arrays: Any = {key: np.concatenate([getattr(own, key) for own in parts]) for key in _ARRAYS}
    return Boxes(**arrays, size=parts[0].size)


def corners_of(boxes: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, "boxes 4"]:
    """From left, top, width and height."""
    return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1)


def are_people(
    file: object, categories: Sequence[str], options: BoxOptions, usual: Sequence[str] = ()
) -> Bool[np.ndarray, " boxes"]:
    """A box without a category is a person. `usual`: the format's own numbers for people."""
    seen = {text.casefold() for text in set(categories)} - {"", "-1"}
    people = {name.casefold() for name in options.person or PERSON_NAMES}
    if not options.person and seen and all(map(_is_id, seen)):
        # People are 0 to some detectors, and 1 to others.
        if seen != {"0"} and ("0" in seen or not (usual or seen == {"1"})):
            raise UserError(
                f"{file} gives categories as numbers ({', '.join(sorted(seen, key=int)[:10])}). "
                "Say which are people, as in person=0 or person=1."
            )
        people = {"0", "1", *usual}
    return np.array([text.casefold() in people or text in ("", "-1") for text in categories], bool)


def confident(boxes: Boxes, options: BoxOptions) -> Bool[np.ndarray, " boxes"]:
    """Detectors list their least likely guesses too. A tracker has already made its choice."""
    if options.min_score is None:
        return (boxes.score >= LEAST_SCORE) | (boxes.track >= 0)
    return boxes.score >= options.min_score


def rows_by(keys: Iterable[Key]) -> dict[Key, np.ndarray]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return {key: np.array(own) for key, own in rows.items()}


def _is_id(text: str) -> bool:
    return text.isdecimal() and len(text) < 10
