"""MOT text: `frame, id, left, top, width, height, confidence[, class, visibility | x, y, z]`."""

import configparser
import statistics
from pathlib import Path

import numpy as np

from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.box_set import BoxSet, make_box_set, xywh_to_corners
from jaxsocial.sources.boxes.options import ReadContext
from jaxsocial.sources.tables.table import TextTable, read_text

COLUMNS = ["frame", "id", "left", "top", "width", "height", "confidence", "class"]
_MIN_COLUMNS = 6
_PEOPLE = ("1", "2", "7")  # pedestrian, person on a vehicle, static person


def read_mot(path: Path, rows: dict[int, list[str]], context: ReadContext) -> BoxSet:
    """Returns the boxes of a MOT file, whose cells by line are `rows`."""
    width = max(statistics.mode(map(len, rows.values())) if rows else 0, _MIN_COLUMNS)
    for line, cells in rows.items():
        if len(cells) != width:
            raise UserError(
                f"{path}, line {line}: The row has {len(cells)} cells, and needs {width}. MOT "
                f"text begins with {', '.join(COLUMNS[:_MIN_COLUMNS])}."
            )
    table = TextTable(path, COLUMNS, rows)
    frame, track = (table.numbers(column, whole=True) for column in (0, 1))
    frame -= context.first_frame(1)
    corners = xywh_to_corners(np.stack([table.numbers(column) for column in range(2, 6)], axis=1))
    classes = _classes(table, width)
    # Longer rows come from other tools, each with its own numbers for people.
    usual = _PEOPLE if width < 10 else ()
    is_person = context.are_people(path, _named(classes, path), usual, classes)

    # Ground truth has a flag in place of the confidence, where 0 says to ignore the box. Trackers
    # without a confidence write one of -1, 0 and 1 in every row.
    score = table.numbers(6) if width > _MIN_COLUMNS else np.ones(len(rows))
    has_scores = not np.isin(score, (-1, 0, 1)).all()
    ignored = (score == 0) & np.isin(score, (0, 1)).all() & score.any()
    score = score if has_scores else np.ones_like(score)
    boxes = make_box_set(table.where, frame, corners, is_person, classes, track, score)
    return boxes.take(np.flatnonzero(context.confident(boxes, has_scores) & ~ignored), _size(path))


def _classes(table: TextTable, width: int) -> list[str]:
    if width < len(COLUMNS):
        return table.texts(None)
    numbers = table.numbers(7, whole=width < 10)
    # In MOT15's ten columns, the eighth is a position in the world.
    if (numbers % 1).any() or (numbers < -1).any():
        return table.texts(None)
    return list(map(str, numbers.astype(int).tolist()))


def _named(classes: list[str], path: Path) -> list[str]:
    """Replaces class numbers by the names in a `labels.txt` beside `gt.txt`, counted from 1."""
    listed = path.with_name("labels.txt")
    if path.stem != "gt" or not listed.is_file():
        return classes
    names = {str(n): name.strip() for n, name in enumerate(read_text(listed).splitlines(), 1)}
    return [names.get(number, number) for number in classes]


def _size(path: Path) -> tuple[int, int] | None:
    """Returns the size of the pictures, if the sequence's `seqinfo.ini` gives it."""
    info = path.parent.parent / "seqinfo.ini"
    if path.parent.name not in ("gt", "det") or not info.is_file():
        return None
    parser = configparser.ConfigParser(strict=False, interpolation=None)
    try:
        parser.read_string(read_text(info))
        values = {key: text for name in parser.sections() for key, text in parser[name].items()}
        width, height = (int(values.get(key) or 0) for key in ("imwidth", "imheight"))
    except (configparser.Error, ValueError):
        raise UserError(
            f"{info}: Give imWidth and imHeight as whole numbers under [Sequence], or leave them "
            "out."
        ) from None
    return (width, height) if min(width, height) > 0 else None
