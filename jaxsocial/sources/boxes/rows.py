"""Gathers the rows of a table into each input's boxes and pairs."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.box_set import (
    MAX_NUMBER,
    MAX_PIXELS,
    Boxes,
    are_fractions,
    checked_boxes,
    rows_by,
)
from jaxsocial.sources.boxes.columns import read_geometry
from jaxsocial.sources.boxes.options import Reading
from jaxsocial.sources.common.listing import folded
from jaxsocial.sources.tables.cells import is_missing, is_unknown, plain_name
from jaxsocial.sources.tables.columns import ColumnFinder
from jaxsocial.sources.tables.table import Table, column_key
from jaxsocial.sources.tables.time_columns import read_seconds


class Gathered(NamedTuple):
    boxes: Boxes
    frames: np.ndarray  # all that a row names, also those without boxes
    rows: np.ndarray  # of the table
    box_of: dict[int, int]  # by row: the box that it speaks of, if any
    pair_of: dict[int, int]
    dropped: set[int]  # the rows whose box has too low a score


def gather(
    finder: ColumnFinder, names: Sequence[str], reading: Reading, has_actions: bool
) -> dict[str, Gathered]:
    """Returns what the rows say of each input. `names` gives each row's input.

    A person may have several rows: one for each partner and, if it `has_actions`, each action.
    """
    table, found = finder.table, finder.found
    corners, sizes = read_geometry(finder)
    has_box = ~np.isnan(corners[:, 0])
    if are_fractions(corners) and not np.isnan(sizes[has_box]).any():
        corners = corners * np.tile(sizes, 2)
    track, other = _tracks(finder)
    frame = _frames(finder, reading)
    timed = ~np.isnan(frame)
    if (untimed := ~timed & (has_box | (other >= 0))).any():
        field = "time" if "time" in found else "frame"
        raise UserError(f"{table.where(untimed.argmax())}: The {field} is empty. Fill it in.")
    categories, ids = (_categories(table, found.get(key)) for key in ("category", "category_id"))
    ids = ids if "category_id" in found else categories
    is_person = reading.are_people(table.path, categories, ids=ids)
    score = table.numbers(found["score"], 1.0) if "score" in found else np.ones(len(names))
    every = checked_boxes(table.where, np.nan_to_num(frame), corners, is_person, ids, track, score)
    every = replace(every, in_milliseconds="time" in found)
    kept = reading.confident(every, "score" in found)
    gathered = {}
    for name, rows in rows_by(names).items():
        frames = np.unique(every.frame[rows[timed[rows]]])
        rows = rows[np.argsort(every.frame[rows], kind="stable")]
        first_rows, box_of = _distinct_boxes(table, every, kept, rows, has_actions)
        pairs, pair_of = _pairs(table, every, other, rows, first_rows)
        boxes = replace(every.take(first_rows, _size(finder, sizes, rows)), pairs=pairs)
        dropped = set(rows[has_box[rows] & ~kept[rows]].tolist())
        gathered[name] = Gathered(boxes, frames, rows, box_of, pair_of, dropped)
    return gathered


def _frames(finder: ColumnFinder, reading: Reading) -> np.ndarray:
    """Returns each row's frame from 0, or its time in milliseconds. An empty one is NaN."""
    table, found = finder.table, finder.found
    if "time" in found:
        table.check_decimal_marks([found["time"]])
        milliseconds = (1000 * read_seconds(finder, "time", found["time"])).round()
        if (late := milliseconds >= MAX_NUMBER).any():
            raise UserError(
                f"{table.where(late.argmax())}: The time must count from the video's start. To "
                f"ignore the column, add {finder.key('time', 'none')}."
            )
        return milliseconds
    if "frame" not in found:
        return np.zeros(len(table.rows))
    is_mot = column_key(table.header[found.get("x1", 0)]) == "bbleft"
    return table.numbers(found["frame"], np.nan, whole=True) - reading.first_frame(int(is_mot))


def _categories(table: Table, column: int | None) -> list[str]:
    cells = table.texts(column)
    names = {cell: "" if is_unknown(cell) else plain_name(cell) for cell in set(cells)}
    return [names[cell] for cell in cells]


def _distinct_boxes(
    table: Table, every: Boxes, kept: np.ndarray, rows: np.ndarray, has_actions: bool
) -> tuple[np.ndarray, dict[int, int]]:
    """Returns the first row of each box, and the box of each row that speaks of one."""
    first_rows: list[int] = []
    boxes: dict[Hashable, int] = {}
    box_of, without_box = {}, []
    columns = (rows, every.frame[rows], every.track[rows], kept[rows])
    for row, frame, track, is_kept in zip(*(column.tolist() for column in columns), strict=True):
        identity: Hashable = frame, track
        if track < 0:  # without a track, the rows of one person's actions repeat the box
            identity = (frame, every.boxes[row].tobytes()) if has_actions else row
        if not is_kept:
            without_box.append((row, identity))
            continue
        box = box_of[row] = boxes.setdefault(identity, len(first_rows))
        if box == len(first_rows):
            first_rows.append(row)
        elif (every.boxes[row] != every.boxes[first_rows[box]]).any():
            raise UserError(
                f"{table.where(row)}: This track has another box in the same frame, at "
                f"{table.where(first_rows[box])}. Check the columns for the path, frame and track."
            )
    box_of |= {row: boxes[identity] for row, identity in without_box if identity in boxes}
    return np.array(first_rows, int), box_of


def _pairs(
    table: Table, every: Boxes, other: np.ndarray, rows: np.ndarray, first_rows: np.ndarray
) -> tuple[np.ndarray, dict[int, int]]:
    """Returns the pairs of boxes, and the pair of each row that speaks of one."""
    pairs: dict[tuple[int, int], int] = {}
    pair_of = {}
    if pair_rows := rows[other[rows] >= 0].tolist():
        people = {
            (every.frame[row], every.track[row]): box
            for box, row in enumerate(first_rows)
            if every.is_person[row] and every.track[row] >= 0
        }
        for row in pair_rows:
            both = {people.get((every.frame[row], n), -1) for n in (every.track[row], other[row])}
            if len(both) < 2 or -1 in both:
                raise UserError(
                    f"{table.where(row)}: A pair must name the tracks of two people who both "
                    "have a box in that frame."
                )
            pair_of[row] = pairs.setdefault((min(both), max(both)), len(pairs))
    return np.array(list(pairs), np.int32).reshape(-1, 2), pair_of


def _tracks(finder: ColumnFinder) -> np.ndarray:
    """Reads the two columns of tracks. Where they hold names, such as `Anna`, those get numbers."""
    columns = [finder.table.texts(finder.found.get(key)) for key in ("track", "other")]
    cells = {cell for cell in {*columns[0], *columns[1]} if not is_missing(cell)}
    plain = {cell: folded(plain_name(cell)).removesuffix(",0") for cell in cells}
    seen = sorted(set(plain.values()) - {"-1"})
    if all(text.removeprefix("-").isdecimal() and len(text) < 10 for text in seen):
        numbers = {text: int(text) for text in seen}
    else:
        numbers = {text: number for number, text in enumerate(seen)}
    tracks = {cell: numbers.get(text, -1) for cell, text in plain.items()}
    return np.array([[tracks.get(cell, -1) for cell in column] for column in columns])


def _size(finder: ColumnFinder, sizes: np.ndarray, rows: np.ndarray) -> tuple[int, int] | None:
    rows = rows[~np.isnan(sizes[rows]).any(1)]
    if not len(rows):
        return None
    given = sizes[rows]
    if (wrong := ((given != given[0]) | (given < 1) | (given > MAX_PIXELS)).any(1)).any():
        field = "image_width" if "image_width" in finder.found else "width"
        raise UserError(
            f"{finder.table.where(rows[wrong.argmax()])}: The image's width and height must be in "
            "pixels, and the same in all its rows. If these are not the image's, add "
            f"{finder.key(field, 'none')}."
        )
    return round(given[0, 0]), round(given[0, 1])
