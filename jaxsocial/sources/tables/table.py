"""Reads users' tables, as text or workbooks, and JSON. Every row keeps its line number."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float64

from jaxsocial.errors import UserError, unknown
from jaxsocial.sources.tables.cells import is_missing
from jaxsocial.sources.tables.workbook import WORKBOOK_SUFFIXES, read_sheets

MAX_BYTES = 256 * 2**20
HEADER_WITHIN = 30  # rows
_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'^"?sep=.*', re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


@dataclass(frozen=True)
class TextTable:
    """A user's table as text cells, each row under its line number."""

    path: Path
    header: list[str]
    rows: dict[int, list[str]]  # by line; as long as the header

    def where(self, row: int | np.integer) -> str:
        """Names the file and line of a row, which is counted from 0."""
        return locate(self.path, next(islice(self.rows, int(row), None)))

    def index(self, name: str) -> int:
        """Finds the one column of this name, whatever its letter case and punctuation."""
        matches = [i for i, cell in enumerate(self.header) if column_key(cell) == column_key(name)]
        if not matches:
            raise unknown("column", name, filter(None, self.header), str(self.path))
        if len(matches) > 1:
            raise UserError(f"{self.path} has {len(matches)} columns '{name}'. Rename all but one.")
        return matches[0]

    def texts(self, column: int | None) -> list[str]:
        """Returns a column's cells. Those of a column that the table lacks are empty."""
        if column is None:
            return [""] * len(self.rows)
        return [cells[column] for cells in self.rows.values()]

    def numbers(
        self, column: int, empty: float | None = None, whole: bool = False
    ) -> Float64[np.ndarray, " rows"]:
        """Reads finite numbers with a decimal point or comma. Missing ones become `empty`."""
        cells = self.texts(column)
        try:
            values = np.array(cells, np.float64)
        except ValueError:
            values = np.array([parse_number(cell) for cell in cells], np.float64)
            self.check_decimal_marks([column])
        for row in np.flatnonzero(~np.isfinite(values) | (whole & (values != values.round()))):
            if empty is None or not is_missing(cells[row]):
                kind = "a whole number" if whole else "a number"
                raise UserError(
                    f"{self.where(row)}: '{self.header[column]}' must be {kind}, got "
                    f"'{cells[row][:40]}'."
                )
            values[row] = empty
        return values

    def check_decimal_marks(self, columns: Collection[int]) -> None:
        """Refuses a number such as 1,200 or 1.200 where its mark may be that of thousands."""
        cells = [(line, row[column]) for line, row in self.rows.items() for column in columns]
        commas = [(line, cell) for line, cell in cells if "," in cell]
        if not commas:
            return
        # One cell such as 0,5 shows that the comma is no thousands mark.
        if all(_THOUSANDS.fullmatch(cell) for _, cell in commas):
            line, cell = commas[0]
            raise UserError(
                f"{locate(self.path, line)}: '{cell}' is ambiguous. Write "
                f"{cell.replace(',', '.')} or {cell.replace(',', '')}."
            )
        for line, cell in cells:
            if "." in cell and _THOUSANDS.fullmatch(comma := cell.replace(".", ",")):
                raise UserError(
                    f"{locate(self.path, line)}: '{cell}' is ambiguous beside decimal commas. "
                    f"Write {comma}0 or {cell.replace('.', '')}."
                )


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def locate(path: Path, number: int) -> str:
    """Names a line of a file, or an entry of a JSON list, for a message."""
    return f"{path}, {'entry' if path.suffix.lower() == '.json' else 'line'} {number}"


def column_key(name: str) -> str:
    """Strips a column's name of letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def parse_number(cell: str) -> float | None:
    """Returns a number with a decimal point or comma, or None if the cell is no number."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def read_text(path: Path) -> str:
    """Returns the text of a UTF-8 file of at most `MAX_BYTES`."""
    _check_file(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8')."
        ) from None


def read_json(path: Path) -> Any:
    """Returns the content of a JSON file."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: Not valid JSON. {error.msg}.") from None
    except RecursionError:
        raise UserError(f"{path}: The JSON is nested too deeply to be annotations.") from None


def read_lines(path: Path) -> list[str]:
    """Returns the lines of a text file, or the rows of a workbook with tabs between cells."""
    sheets = _sheets(path)
    _check_one_sheet(path, sheets)
    lines = "".join(sheets.values()).split("\n")
    lines[0] = _EXCEL_HINT.sub("", lines[0])
    return lines


def read_rows(path: Path) -> dict[int, list[str]]:
    """Returns the cells, by line, of a file of numbers or single words that has no header."""
    lines = read_lines(path)
    delimiter = "\t" if path.suffix.lower() in WORKBOOK_SUFFIXES else _delimiter(lines)
    rows = {}
    for line, content in enumerate(lines, 1):
        cells = content.split(delimiter)
        if delimiter and '"' in content:
            cells = split_cells(content, delimiter)
        cells = [cell.strip().strip('"').strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows[line] = cells
    return rows


def below_title(rows: dict[int, list[str]]) -> dict[int, list[str]]:
    """Drops the rows above the first that begins with a number, or has a box's four numbers."""
    for first, cells in rows.items():
        if cells[0][:1].isdecimal() or sum(parse_number(cell) is not None for cell in cells) >= 4:
            return {line: row for line, row in rows.items() if line >= first}
    return {}


def read_table(
    path: Path, landmarks: Collection[str], key: str = "columns.path", *, columns: int = 2
) -> TextTable:
    """Reads a table that must have a header. `key` lets users name their own landmark."""
    table = find_table(path, landmarks, columns=columns)
    if table is None:
        raise no_header(path, next(iter(landmarks)), key)
    return table


def no_header(path: Path, landmark: str, key: str) -> UserError:
    """Returns the error for a file without a header. `key` names the `landmark`, if any can."""
    hint = f"Add one, or name yours with {key}=NAME." if key else "Add one."
    return UserError(f"{path} has no header row with a column '{landmark}'. {hint}")


def find_table(
    path: Path,
    landmarks: Collection[str],
    *,
    columns: int = 2,
    is_data: Callable[[str], bool] | None = None,
) -> TextTable | None:
    """Reads the table below a header of at least so many `columns`, one of them a landmark.

    `is_data` tells by its first cell that a row is no header, though it has a landmark.
    """
    sheets, keys = _sheets(path), {column_key(name) for name in landmarks}
    headers = {
        name: header
        for name, text in sheets.items()
        if (header := _find_header(text, keys, columns))
        and not (is_data and is_data(header.names[0]))
    }
    if not headers:
        return None
    _check_one_sheet(path, headers)
    [(name, header)] = headers.items()
    return TextTable(path, header.names, _rows_below(path, sheets[name], header))


def split_cells(line: str, delimiter: str) -> list[str]:
    """Returns the stripped cells of one line, which may be quoted."""
    start = line[: csv.field_size_limit()]
    raw = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in raw]


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than the {MAX_BYTES >> 20} MiB that such a file may be.")


def _sheets(path: Path) -> dict[str, str]:
    if path.suffix.lower() not in WORKBOOK_SUFFIXES:
        return {"": read_text(path)}
    _check_file(path)
    return read_sheets(path, MAX_BYTES)


def _check_one_sheet(path: Path, names: Collection[str]) -> None:
    if len(names) > 1:
        raise UserError(
            f"{path} has several sheets that may hold the table: {', '.join(names)}. Join them, "
            "or hide all but one."
        )


def _rows_below(path: Path, text: str, header: _Header) -> dict[int, list[str]]:
    width = len(header.names)
    below = islice(io.StringIO(text), header.line, None)
    # Without `strict`, a quote left open would swallow the rows after it.
    reader = csv.reader(below, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    rows, line = {}, header.line + 1
    try:
        for raw in reader:
            cells = list(map(str.strip, raw))
            if len(cells) > width and any(cells[width:]):
                raise UserError(
                    f"{path}, line {line}: The row has more cells than the header's {width}. "
                    f"Name every column, and put a cell that holds {header.delimiter!r} in double "
                    "quotes."
                )
            if len(cells) != width:
                cells = (cells + [""] * width)[:width]
            if any(cells) and cells != header.names:
                rows[line] = cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Check its quotes.") from None
    if not rows:
        raise UserError(f"{path} has no rows below its header.")
    return rows


def _delimiter(lines: Sequence[str]) -> str | None:
    """Returns the mark that half of the first rows have, or None for spaces."""
    rows = list(islice(filter(None, map(str.strip, lines)), 1000))
    rows = [row for row in rows if row[0].isdecimal()] or rows  # a title has marks of its own
    # Commas come last: beside another delimiter they are decimal marks.
    for mark in ";\t|,":
        if 2 * sum(mark in row for row in rows) >= max(len(rows), 1):
            return mark
    return None


def _find_header(text: str, landmarks: set[str], columns: int) -> _Header | None:
    """Returns the widest row with a landmark, because a title may hold one too."""
    lines = list(islice(io.StringIO(text), HEADER_WITHIN + 1))
    candidates = []
    for line, content in enumerate(lines[:HEADER_WITHIN], 1):
        for delimiter in _DELIMITERS + " ":
            names = split_cells(content.replace("# ", "#", 1), delimiter)
            if sum(map(bool, names)) < columns or landmarks.isdisjoint(map(column_key, names)):
                continue
            if sum(bool(name) and parse_number(name) is None for name in names) < columns - 1:
                continue  # a row of numbers, one of whose cells reads `x` or `left`
            while not names[-1]:
                names.pop()
            # Titles have spaces too, so the next row must have as many cells.
            following = next((row for row in lines[line:] if row.strip()), "")
            if delimiter != " " or len(split_cells(following.strip(), " ")) == len(names):
                candidates.append(_Header(line, delimiter, names))
    return max(candidates, key=lambda row: (row.delimiter != " ", len(row.names)), default=None)
