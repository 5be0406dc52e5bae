"""Gathers the rows of a table into each input's boxes and pairs."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.box_set import (
    MAX_NUMBER,
    MAX_PIXELS,
    BoxSet,
    are_fractions,
    group_rows,
    make_box_set,
)
from jaxsocial.sources.boxes.columns import read_geometry
from jaxsocial.sources.boxes.options import ReadContext
from jaxsocial.sources.common.listing import folded
from jaxsocial.sources.tables.cells import is_missing, is_unknown, plain_name
from jaxsocial.sources.tables.columns import ColumnFinder
from jaxsocial.sources.tables.table import TextTable, column_key
from jaxsocial.sources.tables.time_columns import read_seconds


class InputRows(NamedTuple):
    """The boxes and pairs of one input, and the rows of the table that they come from."""

    boxes: BoxSet
    frames: np.ndarray  # all that a row names, also those without boxes
    rows: np.ndarray  # of the table
    box_of: dict[int, int]  # by row: the box that it describes, if any
    pair_of: dict[int, int]
    dropped: set[int]  # the rows whose box has too low a score


def gather(
    finder: ColumnFinder, names: Sequence[str], context: ReadContext, has_actions: bool
) -> dict[str, InputRows]:
    """Returns what the rows say of each input. `names` gives each row's input.

    A person may have several rows: one for each partner and, if it `has_actions`, each action.
    """
    table, assigned = finder.table, finder.assigned
    corners, sizes = read_geometry(finder)
    has_box = ~np.isnan(corners[:, 0])
    if are_fractions(corners) and not np.isnan(sizes[has_box]).any():
        corners = corners * np.tile(sizes, 2)
    track, other = _tracks(finder)
    frame = _frames(finder, context)
    timed = ~np.isnan(frame)
    if (untimed := ~timed & (has_box | (other >= 0))).any():
        field = "time" if "time" in assigned else "frame"
        raise UserError(f"{table.where(untimed.argmax())}: The {field} is empty. Fill it in.")
    categories, ids = (_categories(table, assigned.get(key)) for key in ("category", "category_id"))
    ids = ids if "category_id" in assigned else categories
    is_person = context.are_people(table.path, categories, ids=ids)
    score = table.numbers(assigned["score"], 1.0) if "score" in assigned else np.ones(len(names))
    all_boxes = make_box_set(
        table.where, np.nan_to_num(frame), corners, is_person, ids, track, score
    )
    all_boxes = replace(all_boxes, in_milliseconds="time" in assigned)
    kept = context.confident(all_boxes, "score" in assigned)
    gathered = {}
    for name, rows in group_rows(names).items():
        frames = np.unique(all_boxes.frame[rows[timed[rows]]])
        rows = rows[np.argsort(all_boxes.frame[rows], kind="stable")]
        first_rows, box_of = _distinct_boxes(table, all_boxes, kept, rows, has_actions)
        pairs, pair_of = _pairs(table, all_boxes, other, rows, first_rows)
        boxes = replace(all_boxes.take(first_rows, _size(finder, sizes, rows)), pairs=pairs)
        dropped = set(rows[has_box[rows] & ~kept[rows]].tolist())
        gathered[name] = InputRows(boxes, frames, rows, box_of, pair_of, dropped)
    return gathered


def _frames(finder: ColumnFinder, context: ReadContext) -> np.ndarray:
    """Returns each row's frame from 0, or its time in milliseconds. An empty one is NaN."""
    table, assigned = finder.table, finder.assigned
    if "time" in assigned:
        table.check_decimal_marks([assigned["time"]])
        milliseconds = (1000 * read_seconds(finder, "time", assigned["time"])).round()
        if (late := milliseconds >= MAX_NUMBER).any():
            raise UserError(
                f"{table.where(late.argmax())}: The time must count from the video's start. To "
                f"ignore the column, add {finder.key('time', 'none')}."
            )
        return milliseconds
    if "frame" not in assigned:
        return np.zeros(len(table.rows))
    is_mot = column_key(table.header[assigned.get("x1", 0)]) == "bbleft"
    return table.numbers(assigned["frame"], np.nan, whole=True) - context.first_frame(int(is_mot))


def _categories(table: TextTable, column: int | None) -> list[str]:
    cells = table.texts(column)
    names = {cell: "" if is_unknown(cell) else plain_name(cell) for cell in set(cells)}
    return [names[cell] for cell in cells]


def _distinct_boxes(
    table: TextTable, all_boxes: BoxSet, kept: np.ndarray, rows: np.ndarray, has_actions: bool
) -> tuple[np.ndarray, dict[int, int]]:
    """Returns the first row of each box, and the box of each row that describes one."""
    first_rows: list[int] = []
    boxes: dict[Hashable, int] = {}
    box_of, without_box = {}, []
    columns = (rows, all_boxes.frame[rows], all_boxes.track[rows], kept[rows])
    for row, frame, track, is_kept in zip(*(column.tolist() for column in columns), strict=True):
        identity: Hashable = frame, track
        if track < 0:  # without a track, the rows of one person's actions repeat the box
            identity = (frame, all_boxes.boxes[row].tobytes()) if has_actions else row
        if not is_kept:
            without_box.append((row, identity))
            continue
        box = box_of[row] = boxes.setdefault(identity, len(first_rows))
        if box == len(first_rows):
            first_rows.append(row)
        elif (all_boxes.boxes[row] != all_boxes.boxes[first_rows[box]]).any():
            raise UserError(
                f"{table.where(row)}: This track has another box in the same frame, at "
                f"{table.where(first_rows[box])}. Check the columns for the path, frame and track."
            )
    box_of |= {row: boxes[identity] for row, identity in without_box if identity in boxes}
    return np.array(first_rows, int), box_of


def _pairs(
    table: TextTable, all_boxes: BoxSet, other: np.ndarray, rows: np.ndarray, first_rows: np.ndarray
) -> tuple[np.ndarray, dict[int, int]]:
    """Returns the pairs of boxes, and the pair of each row that describes one."""
    pairs: dict[tuple[int, int], int] = {}
    pair_of = {}
    if pair_rows := rows[other[rows] >= 0].tolist():
        people = {
            (all_boxes.frame[row], all_boxes.track[row]): box
            for box, row in enumerate(first_rows)
            if all_boxes.is_person[row] and all_boxes.track[row] >= 0
        }
        for row in pair_rows:
            both = {
                people.get((all_boxes.frame[row], n), -1)
                for n in (all_boxes.track[row], other[row])
            }
            if len(both) < 2 or -1 in both:
                raise UserError(
                    f"{table.where(row)}: A pair must name the tracks of two people who both "
                    "have a box in that frame."
                )
            pair_of[row] = pairs.setdefault((min(both), max(both)), len(pairs))
    return np.array(list(pairs), np.int32).reshape(-1, 2), pair_of


def _tracks(finder: ColumnFinder) -> np.ndarray:
    """Reads the two columns of tracks. Where they hold names, such as `Anna`, those get numbers."""
    columns = [finder.table.texts(finder.assigned.get(key)) for key in ("track", "other")]
    cells = {cell for cell in {*columns[0], *columns[1]} if not is_missing(cell)}
    plain = {cell: folded(plain_name(cell)).removesuffix(",0") for cell in cells}
    distinct = sorted(set(plain.values()) - {"-1"})
    if all(text.removeprefix("-").isdecimal() and len(text) < 10 for text in distinct):
        numbers = {text: int(text) for text in distinct}
    else:
        numbers = {text: number for number, text in enumerate(distinct)}
    tracks = {cell: numbers.get(text, -1) for cell, text in plain.items()}
    return np.array([[tracks.get(cell, -1) for cell in column] for column in columns])


def _size(finder: ColumnFinder, sizes: np.ndarray, rows: np.ndarray) -> tuple[int, int] | None:
    rows = rows[~np.isnan(sizes[rows]).any(1)]
    if not len(rows):
        return None
    stated = sizes[rows]
    if (invalid := ((stated != stated[0]) | (stated < 1) | (stated > MAX_PIXELS)).any(1)).any():
        field = "image_width" if "image_width" in finder.assigned else "width"
        raise UserError(
            f"{finder.table.where(rows[invalid.argmax()])}: The image's width and height must be "
            "in pixels, and the same in all its rows. If these are not the image's, add "
            f"{finder.key(field, 'none')}."
        )
    return round(stated[0, 0]), round(stated[0, 1])
