"""MOT text: `frame, id, left, top, width, height, confidence[, class, visibility | x, y, z]`."""

import configparser
import statistics
from pathlib import Path

import numpy as np

from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.found import Boxes, are_people, checked_boxes, confident, corners_of
from jaxsocial.sources.boxes.options import BoxOptions
from jaxsocial.sources.table import Table, below_title, read_rows, read_text

COLUMNS = ["frame", "id", "left", "top", "width", "height", "confidence", "class", "x", "y"]
_LEAST_COLUMNS = 6
_PEOPLE = ("1", "2", "7")  # pedestrian, person on a vehicle, static person


def read_mot(path: Path, options: BoxOptions) -> Boxes:
    rows = {line: cells for line, cells in read_rows(path).items() if not cells[0].startswith("#")}
    rows = below_title(rows) or rows
    width = statistics.mode(map(len, rows.values())) if rows else 0
    for line, cells in rows.items():
        if len(cells) != max(width, _LEAST_COLUMNS):
            raise UserError(
                f"{path}, line {line}: The row has {len(cells)} cells, and needs "
                f"{max(width, _LEAST_COLUMNS)}. MOT text begins with {', '.join(COLUMNS[:6])}."
            )
    table = Table(path, COLUMNS, rows)
    frame, track = (table.numbers(place, whole=True) for place in (0, 1))
    frame -= 1 if options.first_frame is None else options.first_frame
    corners = corners_of(np.stack([table.numbers(place) for place in range(2, 6)], axis=1))

    # With ten columns, the eighth is a place in the world and not a class.
    has_classes = width in (8, 9)
    classes = (
        [f"{n:.0f}" for n in table.numbers(7, whole=True)] if has_classes else [""] * len(rows)
    )
    is_person = are_people(path, _named(classes, path), options, _PEOPLE)

    # Ground truth has a flag in place of the confidence, where 0 says to ignore the box.
    score = table.numbers(6) if width > _LEAST_COLUMNS else np.ones(len(rows))
    is_flag = np.isin(score, (0, 1)).all() and (has_classes or score.any())
    ignored = is_flag & (score == 0)
    score = np.ones_like(score) if np.isin(score, (-1, 0, 1)).all() else score
    boxes = checked_boxes(table.where, frame, corners, is_person, classes, track, score)
    return boxes.take(np.flatnonzero(~ignored & confident(boxes, options)), _size(path))


def _named(classes: list[str], path: Path) -> list[str]:
    """Annotation tools list the classes beside `gt.txt`, the first being 1."""
    listed = path.with_name("labels.txt")
    if path.stem != "gt" or not listed.is_file():
        return classes
    names = {str(n): name.strip() for n, name in enumerate(read_text(listed).splitlines(), 1)}
    return [names.get(number, number) for number in classes]


def _size(path: Path) -> tuple[int, int] | None:
    info = path.parent.parent / "seqinfo.ini"
    if path.parent.name not in ("gt", "det") or not info.is_file():
        return None
    parser = configparser.ConfigParser()
    try:
        parser.read_string(read_text(info))
        return parser.getint("Sequence", "imWidth"), parser.getint("Sequence", "imHeight")
    except (configparser.Error, ValueError):
        raise UserError(f"{info} must give imWidth and imHeight under [Sequence].") from None
