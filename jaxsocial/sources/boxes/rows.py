"""Gathers the rows of a table into each input's boxes and pairs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.columns import read_geometry
from jaxsocial.sources.boxes.found import (
    MOST_PIXELS,
    Boxes,
    are_people,
    checked_boxes,
    confident,
    rows_by,
)
from jaxsocial.sources.boxes.options import BoxOptions
from jaxsocial.sources.listing import folded
from jaxsocial.sources.table import Table, column_key


class Gathered(NamedTuple):
    boxes: Boxes
    frames: np.ndarray  # all that a row names, also those without boxes
    rows: np.ndarray  # of the table
    box_of: dict[int, int]  # by row: the box that it speaks of, if any
    pair_of: dict[int, int]


def texts(table: Table, place: int | None) -> list[str]:
    return [""] * len(table.rows) if place is None else table.texts(place)


def paths(table: Table, places: dict[str, int]) -> list[str]:
    """Of each row's input. They are empty in a table without that column."""
    names = [name.replace("\\", "/") for name in texts(table, places.get("path"))]
    if "path" in places and "" in names:
        raise UserError(f"{table.where(names.index(''))}: The path is empty. Fill it in.")
    return names


def gather(
    table: Table, places: dict[str, int], names: Sequence[str], options: BoxOptions
) -> dict[str, Gathered]:
    """`names` gives each row's input. A person may have several rows: one for each partner."""

    def numbers(field: str, empty: float, whole: bool = False) -> np.ndarray:
        if field not in places:
            return np.full(len(names), empty)
        return table.numbers(places[field], empty, whole)

    corners, sizes = read_geometry(table, places)
    has_box = ~np.isnan(corners[:, 0])
    track, other = _tracks(table, places)
    frame = np.zeros(len(names))
    if "frame" in places:
        is_mot = column_key(table.header[places.get("x1", 0)]) == "bbleft"
        frame = numbers("frame", np.nan, whole=True)
        frame -= is_mot if options.first_frame is None else options.first_frame
    timed = ~np.isnan(frame)
    for row in np.flatnonzero(~timed & (has_box | (other >= 0))):
        raise UserError(f"{table.where(row)}: The frame is empty. Fill it in.")
    categories = texts(table, places.get("category"))
    is_person = are_people(table.path, categories, options)
    score = numbers("score", 1.0)
    every = checked_boxes(
        table.where, np.nan_to_num(frame), corners, is_person, categories, track, score
    )
    kept = has_box & confident(every, options)
    gathered = {}
    for name, rows in rows_by(names).items():
        frames = np.unique(every.frame[rows[timed[rows]]])
        rows = rows[np.argsort(every.frame[rows], kind="stable")]
        boxes, box_of, pair_of = _input(table, every, kept, other, rows)
        boxes = replace(boxes, size=_size(table, sizes, rows))
        gathered[name] = Gathered(boxes, frames, rows, box_of, pair_of)
    return gathered


def _input(
    table: Table, every: Boxes, kept: np.ndarray, other: np.ndarray, rows: np.ndarray
) -> tuple[Boxes, dict[int, int], dict[int, int]]:
    frames, tracks = every.frame[rows].tolist(), every.track[rows].tolist()
    listed = list(zip(rows.tolist(), frames, tracks, strict=True))
    first_rows: list[int] = []
    box_of, tracked = {}, {}
    for row, frame, track in listed:
        if kept[row] and (frame, track) not in tracked:
            box_of[row] = len(first_rows)
            first_rows.append(row)
            if track >= 0:
                tracked[frame, track] = box_of[row]
    pairs: dict[tuple[int, int], int] = {}
    pair_of = {}
    for row, frame, track in listed:
        if row not in box_of and (frame, track) in tracked:
            box_of[row] = tracked[frame, track]
            first = first_rows[box_of[row]]
            if kept[row] and (every.boxes[row] != every.boxes[first]).any():
                raise UserError(
                    f"{table.where(row)}: This track has another box in the same frame, at "
                    f"{table.where(first)}. Check the columns for the path, frame and track."
                )
        if other[row] >= 0:
            both = {tracked.get((frame, own), -1) for own in (track, other[row])}
            if len(both) < 2 or -1 in both or not all(every.is_person[first_rows[n]] for n in both):
                raise UserError(
                    f"{table.where(row)}: A pair must name the tracks of two people who both "
                    "have a box in that frame."
                )
            pair_of[row] = pairs.setdefault((min(both), max(both)), len(pairs))
    boxes = every.take(np.array(first_rows, int))
    return replace(boxes, pairs=np.array(list(pairs), np.int32).reshape(-1, 2)), box_of, pair_of


def _tracks(table: Table, places: dict[str, int]) -> np.ndarray:
    """The two columns of tracks. Where they hold names, such as `Anna`, those get numbers."""
    cells = [[folded(cell) for cell in texts(table, places.get(k))] for k in ("track", "other")]
    seen = sorted({*cells[0], *cells[1]} - {"", "-1"})
    # Spreadsheets write 7.0 in a column that has empty cells.
    plain = {text: text.removesuffix(".0").removesuffix(",0") for text in seen}
    if all(text.removeprefix("-").isdecimal() and len(text) < 10 for text in plain.values()):
        numbers = {text: int(plain[text]) for text in seen}
    else:
        numbers = {text: number for number, text in enumerate(seen)}
    return np.array([[numbers.get(cell, -1) for cell in column] for column in cells])


def _size(table: Table, sizes: np.ndarray, rows: np.ndarray) -> tuple[int, int] | None:
    rows = rows[~np.isnan(sizes[rows]).any(1)]
    if not len(rows):
        return None
    own = sizes[rows]
    for row in rows[((own != own[0]) | (own < 1) | (own > MOST_PIXELS)).any(1)]:
        raise UserError(
            f"{table.where(row)}: The image's width and height must be in pixels, and the same "
            "in all its rows. If these are not the image's, add columns.width=none."
        )
    return round(own[0, 0]), round(own[0, 1])
