"""The boxes of one input, as every format of boxes gives them."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from jaxtyping import Bool, Float, Float32, Int32

from jaxsocial.data.records import Scene
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip, frame_times, read_frames
from jaxsocial.extract.media.images import image_size
from jaxsocial.sources.common.media_paths import is_image

MAX_PIXELS = 10**6  # along a side
MAX_NUMBER = 2**31 - 1  # of a frame or a track

Key = TypeVar("Key", bound=Hashable)
Where = Callable[[int], str]  # a row's file and line

Frames = Int32[np.ndarray, " frames"]


@dataclass(frozen=True)
class BoxSet:
    """A set of boxes with a row for each, as a file gives them."""

    frame: Int32[np.ndarray, " boxes"]  # in the source, from 0
    boxes: Float32[np.ndarray, "boxes 4"]  # corners in pixels
    is_person: Bool[np.ndarray, " boxes"]
    category: Int32[np.ndarray, " boxes"]  # -1: it has no number
    track: Int32[np.ndarray, " boxes"]  # -1: not tracked
    score: Float32[np.ndarray, " boxes"]
    size: tuple[int, int] | None = None
    pairs: Int32[np.ndarray, "pairs 2"] = field(default_factory=lambda: np.zeros((0, 2), np.int32))
    # The file may leave these two open, until `in_pixels` and `frames_at` see the input.
    in_fractions: bool = False  # of the picture's width and height
    in_milliseconds: bool = False  # `frame` holds times

    def take(self, rows: np.ndarray, size: tuple[int, int] | None = None) -> "BoxSet":
        """Returns these rows, frame by frame, without pairs."""
        rows = rows[np.argsort(self.frame[rows], kind="stable")]
        arrays = {key: getattr(self, key)[rows] for key in _ARRAYS}
        return replace(self, **arrays, size=size or self.size, pairs=self.pairs[:0])

    def scene(
        self,
        size: tuple[int, int] | None = None,
        source_frames: Sequence[int] | np.ndarray | None = None,
    ) -> Scene:
        """Returns the scene of these frames, or of all that have boxes.

        Its size is (0, 0) if neither `size` nor the file gives one.
        """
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
    """Returns, for each number of all these ranges, which range it is in and the number."""
    span = np.repeat(np.arange(len(begin), dtype=np.int32), end - begin)
    return span, np.arange(len(span)) + (end - (end - begin).cumsum())[span]


def make_box_set(
    where: Where,
    frame: np.ndarray,
    corners: Float[np.ndarray, "rows 4"],
    is_person: np.ndarray,
    categories: Sequence[str],
    track: np.ndarray,
    score: np.ndarray,
) -> BoxSet:
    """Checks all rows of a file and returns them as a `BoxSet`.

    Each array has an element for each row. A row without a box has NaN for its corners.
    """
    for invalid, fault in (
        (np.abs(score) > np.finfo(np.float32).max, "The score is too large."),
        (frame < 0, "The frame lies before the first. Say which that is: first_frame=NUMBER."),
        (np.maximum(frame, track) >= MAX_NUMBER, f"Frames and tracks end at {MAX_NUMBER:,}."),
        ((np.abs(corners) > MAX_PIXELS).any(1), f"A box lies past {MAX_PIXELS:,} pixels."),
        (
            (corners[:, 2:] < corners[:, :2]).any(1),
            "The box ends before it starts. Are widths and heights mixed up with corners?",
        ),
    ):
        if invalid.any():
            raise UserError(f"{where(int(invalid.argmax()))}: {fault}")
    numbers = {text: int(text) if is_id(text) else -1 for text in set(categories)}
    category = np.array([numbers[text] for text in categories], np.int32)
    frame, track = frame.astype(np.int32), np.maximum(track, -1).astype(np.int32)
    boxes = BoxSet(frame, corners.astype("f4"), is_person, category, track, score.astype("f4"))
    return replace(boxes, in_fractions=are_fractions(corners))


def are_fractions(corners: Float[np.ndarray, "rows 4"]) -> bool:
    """Tells fractions of the picture, which may leave it a little, from pixels."""
    return bool(0 < corners.max(initial=0, where=~np.isnan(corners)) < 2)


def join_frames(frames: dict[int, BoxSet]) -> BoxSet:
    """Joins the boxes of single images as these frames of one clip."""
    parts = [replace(b, frame=np.full_like(b.frame, n)) for n, b in sorted(frames.items())]
    first = next((part for part in parts if len(part.frame)), parts[0])
    arrays = (np.concatenate([getattr(part, key) for part in parts]) for key in _ARRAYS)
    frame, boxes, is_person, category, track, score = arrays
    return BoxSet(
        frame, boxes, is_person, category, track, score, first.size, in_fractions=first.in_fractions
    )


def xywh_to_corners(boxes: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, "boxes 4"]:
    """Converts left, top, width and height to corners."""
    return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1)


def group_rows(keys: Iterable[Key]) -> dict[Key, np.ndarray]:
    """Returns the indices at which each key occurs."""
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return {key: np.array(indices) for key, indices in rows.items()}


def is_id(text: str) -> bool:
    """Tells whether a text is a whole number that fits an int32."""
    return text.isdecimal() and len(text) < 10


def in_pixels(boxes: BoxSet, picture: Path, file: Path) -> BoxSet:
    """Scales fractions by the size that `file` gives, or else by that of the video or image."""
    if not boxes.in_fractions:
        return boxes
    size = boxes.size
    if size is None:
        if not os.path.exists(picture):
            raise UserError(
                f"The boxes of {file} are fractions of the image, and {picture} does not exist to "
                "give its size. Put it in place, or give a table with the columns image_width and "
                "image_height."
            )
        size = _picture_size(picture)
    # Rounding removes the error of fractions in float32.
    corners = (boxes.boxes * np.tile(size, 2)).round(3).astype(np.float32)
    return replace(boxes, boxes=corners, size=size, in_fractions=False)


def frames_at(
    milliseconds: Frames, video: Path, file: Path, fps: float | None, section: str
) -> Frames:
    """Returns the frame that is nearest to each of these different, ascending times."""
    seconds = milliseconds / 1000
    ignore = f"If the column is not the time in the video, add {section}.time=none."
    if is_image(video):
        raise UserError(f"{file} gives times for {video}, which is a photo. {ignore}")
    if os.path.isfile(video):
        times = frame_times(Clip(video))[1]
        step = np.diff(times).max(initial=0)
        if len(seconds) and seconds[-1] > times[-1] + step + 1e-3:
            raise UserError(
                f"{file} has boxes at {seconds[-1]:g} s, but {video} ends at "
                f"{times[-1] + step:g} s. Count times from its start. {ignore}"
            )
        frames = np.searchsorted((times[1:] + times[:-1]) / 2, seconds)
    elif fps:
        frames = np.round(seconds * fps)
    else:
        raise UserError(
            f"{file} gives times, and {video} is no video that could say which frames they are. "
            f"Give the video, a column of frames, or the rate as fps=NUMBER. {ignore}"
        )
    if (same := np.diff(frames) == 0).any():
        first, second = seconds[same.argmax() :][:2]
        raise UserError(
            f"{file}: The times {first:g} s and {second:g} s fall on one frame of {video}. Check "
            "their unit, which a name such as time_ms gives, and the video's rate."
        )
    return frames.astype(np.int32)


def _picture_size(path: Path) -> tuple[int, int]:
    if is_image(path):
        return image_size(path)
    return read_frames(Clip(path), 1, lambda _: (32, 32)).size
