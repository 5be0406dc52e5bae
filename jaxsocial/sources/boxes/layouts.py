"""Tells the layouts of a text file of boxes apart: a table with a header, AVA's CSV and MOT."""

from pathlib import Path

from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.columns import landmarks
from jaxsocial.sources.boxes.options import ReadContext
from jaxsocial.sources.tables.table import (
    TextTable,
    below_title,
    column_key,
    find_table,
    locate,
    no_header,
    parse_number,
    read_rows,
)

Rows = dict[int, list[str]]

_AVA = ["video_id", "timestamp", "x1", "y1", "x2", "y2", "action", "person_id"]
_MOT_SIDES = {"w", "width", "bbwidth"}


def read_layout(path: Path, context: ReadContext, labelled: bool = False) -> TextTable | Rows:
    """Returns a table, or else the rows of MOT text. A `labelled` file cannot be MOT text."""
    if path.suffix.lower() == ".xml":
        raise UserError(f"{path}: XML is not read. Export the boxes as MOT, COCO or YOLO.")
    names = landmarks(context.options.columns)
    table = find_table(path, names, columns=4)
    if table and (labelled or not _is_mot_comment(table.header)):
        context.used.add("columns")
        return table
    rows = {line: cells for line, cells in read_rows(path).items() if not cells[0].startswith("#")}
    rows = _without_pandas_labels(rows)
    data = below_title(rows)
    first = next(iter(data.values()), [])
    above = [cells for line, cells in rows.items() if line not in data]
    if rows and (not data or (above and len(above[-1]) == len(first) and not _is_box(above[-1]))):
        raise no_header(path, names[0], f"{context.section}.x1")
    is_named = bool(first) and parse_number(first[0]) is None
    if data and _fits_ava(data) and (is_named or labelled):
        return _ava_table(path, data)
    if labelled or (is_named and parse_number(list(data.values())[-1][0]) is None):
        raise no_header(path, names[0], f"{context.section}.x1")
    if len(first) == len(_AVA) and _fits_ava(data):
        raise UserError(
            f"{path} may be AVA's CSV or MOT text. Add a header row: {','.join(_AVA)} or "
            "frame,id,bb_left,bb_top,bb_width,bb_height,conf,class."
        )
    return data


def _is_mot_comment(header: list[str]) -> bool:
    """Tells whether the header is a comment on MOT's own columns, whose frames count from 1."""
    is_comment = header[0].startswith("#") and column_key(header[0]).startswith("frame")
    return is_comment and len(header) > 5 and column_key(header[4]) in _MOT_SIDES


def _without_pandas_labels(rows: Rows) -> Rows:
    """Drops the header 0,1,2,... and the index that pandas writes around unnamed columns."""
    first = next(iter(rows.values()), [])
    start = int(first[:1] == [""])
    if len(first) < 6 or first[start:] != [str(n) for n in range(len(first) - start)]:
        return rows
    return {line: cells[start:] or [""] for line, cells in list(rows.items())[1:]}


def _is_box(cells: list[str]) -> bool:
    return sum(parse_number(cell) is not None for cell in cells) >= 4


def _fits_ava(rows: Rows) -> bool:
    """Tells whether most rows have corners in fractions where AVA has them."""

    def fits(cells: list[str]) -> bool:
        numbers = [n for cell in cells[1:6] if (n := parse_number(cell)) is not None]
        if len(numbers) < 5:
            return len(cells) == 2  # a moment with nobody in view
        _, x1, y1, x2, y2 = numbers
        return x1 <= x2 < 2 and y1 <= y2 < 2

    sample = list(rows.values())[:1000]
    return 2 * sum(map(fits, sample)) > len(sample) and any(len(c) > 2 for c in sample)


def _ava_table(path: Path, rows: Rows) -> TextTable:
    for line, cells in rows.items():
        if len(cells) > len(_AVA):
            raise UserError(
                f"{locate(path, line)}: The row has more cells than AVA's {','.join(_AVA)}. Add a "
                "header row that names them."
            )
    rows = {line: cells + [""] * (len(_AVA) - len(cells)) for line, cells in rows.items()}
    # A file of detections has a score in place of the person.
    has_scores = any((parse_number(cells[-1]) or 0) % 1 for cells in rows.values())
    return TextTable(path, [*_AVA[:-1], "score"] if has_scores else _AVA, rows)
