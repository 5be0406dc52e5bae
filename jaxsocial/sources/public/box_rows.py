"""What the readers of Volleyball and Collective share: rows of boxes, tracks and images."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32

from jaxsocial.errors import UserError, unknown
from jaxsocial.extract.config import ExtractionConfig
from jaxsocial.runtime.progress import log
from jaxsocial.sources.common.annotated import Annotated, divide_options
from jaxsocial.sources.common.footage import Options
from jaxsocial.sources.tables.table import below_title, column_key, read_rows

LARGEST = 1e9


class Row(NamedTuple):
    where: str
    cells: list[str]

    def expect(self, fits: bool, form: str) -> None:
        if not fits:
            raise UserError(f"{self.where}: Expected {form}, got {len(self.cells)} values.")

    def number(self, place: int) -> float:
        try:
            value = float(self.cells[place])
        except ValueError:
            value = np.nan
        if not abs(value) < LARGEST:
            raise UserError(
                f"{self.where}: Value {place + 1}, '{self.cells[place]}', must be a plain number."
            )
        return value

    def whole(self, place: int, what: str, low: int = 0, high: float = LARGEST) -> int:
        value = self.number(place)
        if value % 1 or not low <= value <= high:
            span = f"{low} to {high}" if high < LARGEST else f"at least {low}"
            raise UserError(
                f"{self.where}: The {what} must be a whole number of {span}, got "
                f"'{self.cells[place]}'."
            )
        return int(value)

    def choice(self, place: int, what: str, names: Sequence[str]) -> int:
        """Which of the `names` a cell holds, whatever its letter case and punctuation."""
        keys, key = [name.replace("_", "") for name in names], column_key(self.cells[place])
        if key not in keys:
            raise unknown(what, self.cells[place], names, self.where)
        return keys.index(key)

    def box(self, place: int, *, corners: bool) -> list[float]:
        """Corners, from four cells that hold those or else `x y w h`."""
        x, y, right, bottom = map(self.number, range(place, place + 4))
        right, bottom = (right, bottom) if corners else (x + right, y + bottom)
        if right < x or bottom < y:
            form = "x1 y1 x2 y2" if corners else "x y w h"
            raise UserError(f"{self.where}: A box ends before it starts. Give it as {form}.")
        return [x, y, right, bottom]


def rows_of(path: Path) -> Iterator[Row]:
    """Those below any title and header."""
    if not (rows := below_title(read_rows(path))):
        raise UserError(f"{path} has no annotations: no line begins with a number.")
    return (Row(f"{path}, line {line}", cells) for line, cells in rows.items())


def left_to_right(boxes: Float32[np.ndarray, "boxes 4"]) -> np.ndarray:
    """An order that tells no more than the boxes do. Annotators list people by what they do."""
    return np.lexsort((*boxes.T, boxes[:, 0] + boxes[:, 2]))


def renumbered_tracks(track: np.ndarray) -> np.ndarray:
    """From 0, in order of appearance. -1 stays."""
    numbers = {n: place for place, n in enumerate(dict.fromkeys(track[track >= 0].tolist()))}
    return np.array([numbers.get(n, -1) for n in track.tolist()], np.int32)


def matches(score: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns, one to one, with the greatest sum of scores above `least`."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = linear_sum_assignment(np.maximum(score - least, 0), maximize=True)
    good = score[rows, columns] > least
    return rows[good], columns[good]


def keeping_frames(
    options: Options, values: Mapping[str, Any], defaults: Mapping[str, Any]
) -> tuple[Options, ExtractionConfig]:
    """With pixels, frames are kept by default: the paper's presets train on them."""
    pixels = divide_options(options, values, {**defaults, "keep_frames": True})[1].pixels
    return divide_options(options, values, {**defaults, "keep_frames": pixels})


def _first_missing_image(clip: Annotated) -> str | Path | None:
    images = [clip.pixels] if isinstance(clip.pixels, Path) else clip.pixels or ()
    return next((image for image in images if not os.path.exists(image)), None)


def with_images(clips: list[Annotated], skip_missing: bool) -> list[Annotated]:
    """The clips whose images are all there. The others are left out only on request."""
    absent = list(map(_first_missing_image, clips))
    whole = [clip for clip, image in zip(clips, absent, strict=True) if image is None]
    if len(whole) < len(clips):
        fault = (
            f"{next(filter(None, absent))} does not exist: {len(clips) - len(whole):,} of "
            f"{len(clips):,} clips lack an image."
        )
        if not skip_missing or not whole:
            skip = ", or skip_missing=true to leave those clips out" * bool(whole)
            raise UserError(
                f"{fault} Put the images in place, or add pixels=false to learn from boxes "
                f"alone{skip}."
            )
        log.warning(f"{fault} They are left out.")
    return whole
