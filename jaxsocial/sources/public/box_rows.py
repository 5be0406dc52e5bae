"""What the readers of Volleyball and Collective share: rows of boxes, tracks and images."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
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


class AnnotationRow(NamedTuple):
    """A line of an annotation file, whose errors name the file and line."""

    where: str
    cells: list[str]

    def expect(self, fits: bool, form: str) -> None:
        """Refuses the row unless it `fits`, and says which `form` it should have."""
        if not fits:
            raise UserError(f"{self.where}: Expected {form}, got {len(self.cells)} values.")

    def number(self, column: int) -> float:
        """Returns a cell as a finite number."""
        try:
            value = float(self.cells[column])
        except ValueError:
            value = np.nan
        if not abs(value) < LARGEST:
            raise UserError(
                f"{self.where}: Value {column + 1}, '{self.cells[column]}', must be a plain number."
            )
        return value

    def integer(self, column: int, what: str, low: int = 0, high: float = LARGEST) -> int:
        """Returns a cell as an integer from `low` to `high`. `what` names it in errors."""
        value = self.number(column)
        if value % 1 or not low <= value <= high:
            span = f"{low} to {high}" if high < LARGEST else f"at least {low}"
            raise UserError(
                f"{self.where}: The {what} must be a whole number of {span}, got "
                f"'{self.cells[column]}'."
            )
        return int(value)

    def choice(self, column: int, what: str, names: Sequence[str]) -> int:
        """Returns the index in `names` of a cell, whatever its letter case and punctuation."""
        keys, key = [name.replace("_", "") for name in names], column_key(self.cells[column])
        if key not in keys:
            raise unknown(what, self.cells[column], names, self.where)
        return keys.index(key)

    def box(self, column: int, *, corners: bool) -> list[float]:
        """Returns corners from four cells, which hold `corners` or else `x y w h`."""
        x, y, right, bottom = map(self.number, range(column, column + 4))
        right, bottom = (right, bottom) if corners else (x + right, y + bottom)
        if right < x or bottom < y:
            form = "x1 y1 x2 y2" if corners else "x y w h"
            raise UserError(f"{self.where}: A box ends before it starts. Give it as {form}.")
        return [x, y, right, bottom]


def read_annotation_rows(path: Path) -> Iterator[AnnotationRow]:
    """Yields the rows below any title and header."""
    if not (rows := below_title(read_rows(path))):
        raise UserError(f"{path} has no annotations: no line begins with a number.")
    return (AnnotationRow(f"{path}, line {line}", cells) for line, cells in rows.items())


def check_annotation_files(files: Iterable[Path]) -> None:
    """Refuses a folder of a video or sequence that lacks its annotation file."""
    for path in files:
        if not path.is_file():
            raise UserError(f"{path} does not exist. Add it, or move its folder away.")


def left_to_right_order(boxes: Float32[np.ndarray, "boxes 4"]) -> np.ndarray:
    """Returns the order of boxes by position, since annotators' order betrays the actions."""
    return np.lexsort((*boxes.T, boxes[:, 0] + boxes[:, 2]))


def renumbered_tracks(track: np.ndarray) -> np.ndarray:
    """Numbers tracks from 0 in order of appearance, and leaves -1 as it is."""
    numbers = {n: number for number, n in enumerate(dict.fromkeys(track[track >= 0].tolist()))}
    return np.array([numbers.get(n, -1) for n in track.tolist()], np.int32)


def match_boxes(score: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and columns of the best one-to-one matching above `threshold`."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = linear_sum_assignment(np.maximum(score - threshold, 0), maximize=True)
    good = score[rows, columns] > threshold
    return rows[good], columns[good]


def divide_frame_options(
    options: Options, values: Mapping[str, Any], defaults: Mapping[str, Any]
) -> tuple[Options, ExtractionConfig]:
    """Does as `divide_options`, but keeps frames by default: the paper's presets need them."""
    pixels = divide_options(options, values, {**defaults, "keep_frames": True})[1].pixels
    return divide_options(options, values, {**defaults, "keep_frames": pixels})


def _first_missing_image(clip: Annotated) -> str | Path | None:
    images = [clip.pixels] if isinstance(clip.pixels, Path) else clip.pixels or ()
    return next((image for image in images if not os.path.exists(image)), None)


def with_images(clips: list[Annotated], skip_missing: bool) -> list[Annotated]:
    """Returns the clips that have all their images. Others are refused unless `skip_missing`."""
    absent = list(map(_first_missing_image, clips))
    complete = [clip for clip, image in zip(clips, absent, strict=True) if image is None]
    if len(complete) < len(clips):
        fault = (
            f"{next(filter(None, absent))} does not exist: {len(clips) - len(complete):,} of "
            f"{len(clips):,} clips lack an image."
        )
        if not skip_missing or not complete:
            skip = ", or skip_missing=true to leave those clips out" if complete else ""
            raise UserError(
                f"{fault} Put the images in place, or add pixels=false to learn from boxes "
                f"alone{skip}."
            )
        log.warning(f"{fault} They are left out.")
    return complete
