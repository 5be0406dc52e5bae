"""Reads a delimited table as text, below any title rows, with each row's line number."""

import csv
import io
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from jaxsocial.errors import UserError

MAX_BYTES = 256 * 2**20
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # rows


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: dict[int, list[str]]  # by line; as long as the header


def column_key(name: str) -> str:
    """A column's name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def read_table(path: Path, landmarks: Collection[str]) -> Table:
    """The header is the first row of several cells that has one of the `landmarks` columns."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than the {MAX_BYTES >> 20} MiB that a table may be.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save the table as 'CSV UTF-8'.") from None
    found = _find_header(text, {column_key(name) for name in landmarks})
    if found is None:
        raise UserError(
            f"{path} has no header row with a column '{next(iter(landmarks))}' beside a label "
            "column. Add one, or name yours with columns.path=NAME."
        )
    header_line, delimiter, header = found
    # Without `strict`, a quote left open would swallow the rows after it.
    below = islice(io.StringIO(text), header_line, None)
    reader = csv.reader(below, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = {}, header_line + 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if any(cells[len(header) :]):
                raise UserError(
                    f"{path}, line {line}: The row has more cells than the header's {len(header)}. "
                    f"Put a cell that holds {delimiter!r} in double quotes."
                )
            cells = (cells + [""] * len(header))[: len(header)]
            if any(cells) and cells != header:
                rows[line] = cells
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Check its quotes.") from None
    if not rows:
        raise UserError(f"{path} has no rows below its header.")
    return Table(path, header, rows)


def _find_header(text: str, landmarks: set[str]) -> tuple[int, str, list[str]] | None:
    for line, content in enumerate(islice(io.StringIO(text), _HEADER_WITHIN), 1):
        for delimiter in _DELIMITERS:
            start = content[: csv.field_size_limit()]
            raw = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])
            cells = [cell.strip() for cell in raw]
            if sum(map(bool, cells)) > 1 and landmarks & set(map(column_key, cells)):
                while not cells[-1]:
                    cells.pop()
                return line, delimiter, cells
    return None
