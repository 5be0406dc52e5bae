"""Reads users' tables and JSON. Every row keeps its line number, for messages."""

import csv
import io
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from jaxsocial.errors import UserError, unknown

MAX_BYTES = 256 * 2**20
_DELIMITERS = ",;\t|"
HEADER_WITHIN = 30  # rows
_EXCEL_HINT = re.compile(r'^"?sep=.*', re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: dict[int, list[str]]  # by line; as long as the header

    def where(self, row: int | np.integer) -> str:
        """The file and line of a row, which is counted from 0."""
        return f"{self.path}, line {next(islice(self.rows, int(row), None))}"

    def place(self, name: str) -> int:
        places = [i for i, cell in enumerate(self.header) if column_key(cell) == column_key(name)]
        if not places:
            raise unknown("column", name, filter(None, self.header), str(self.path))
        if len(places) > 1:
            raise UserError(f"{self.path} has {len(places)} columns '{name}'. Rename all but one.")
        return places[0]

    def find(
        self, field: str, given: str | None, usual: Sequence[str], required: bool = False
    ) -> int | None:
        """The column that the user has `given`, or else the one with a `usual` name.

        A column named as the `field` wins over the others. `given` is None for no column.
        """
        if given:
            return self.place(given)
        wanted = set() if given is None else {column_key(name) for name in (field, *usual)}
        keys = [key for key in map(column_key, self.header) if key in wanted]
        if column_key(field) in keys or len(set(keys)) == 1:
            return self.place(field if column_key(field) in keys else keys[0])
        if keys or required:
            raise UserError(f"{self.path}: Say which column is the {field}: columns.{field}=NAME.")
        return None

    def texts(self, place: int) -> list[str]:
        return [cells[place] for cells in self.rows.values()]

    def numbers(self, place: int, empty: float | None = None, whole: bool = False) -> np.ndarray:
        """A column's finite numbers, with a decimal point or comma. Empty cells read as `empty`."""
        cells = self.texts(place)
        try:
            values = np.array(cells, np.float64)
        except ValueError:
            values = np.array([_number(cell, empty) for cell in cells], np.float64)
            commas = [row for row, cell in enumerate(cells) if "," in cell]
            # One cell such as 0,5 shows that the comma is no thousands mark.
            if commas and all(_THOUSANDS.fullmatch(cells[row]) for row in commas):
                cell = cells[commas[0]]
                raise UserError(
                    f"{self.where(commas[0])}: '{cell}' is ambiguous. Write "
                    f"{cell.replace(',', '.')} or {cell.replace(',', '')}."
                ) from None
            self.refuse_thousands_points([place])
        for row in np.flatnonzero(~np.isfinite(values) | (whole & (values != values.round()))):
            if cells[row] or empty is None:
                raise UserError(
                    f"{self.where(row)}: '{self.header[place]}' must be a {'whole ' * whole}"
                    f"number, got '{cells[row][:40]}'."
                )
        return values

    def refuse_thousands_points(self, places: Collection[int]) -> None:
        """Beside a decimal comma, 1.200 may well be 1200."""
        cells = [(line, row[place]) for line, row in self.rows.items() for place in places]
        if any("," in cell for _, cell in cells):
            for line, cell in cells:
                if "." in cell and _THOUSANDS.fullmatch(comma := cell.replace(".", ",")):
                    raise UserError(
                        f"{self.path}, line {line}: '{cell}' is ambiguous beside decimal commas. "
                        f"Write {comma}0 or {cell.replace('.', '')}."
                    )


def column_key(name: str) -> str:
    """A column's name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def read_text(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than the {MAX_BYTES >> 20} MiB that such a file may be.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8')."
        ) from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: Not valid JSON. {error.msg}.") from None
    except RecursionError:
        raise UserError(f"{path}: The JSON is nested too deeply to be annotations.") from None


def read_rows(path: Path) -> dict[int, list[str]]:
    """By line, the cells of a file of numbers or single words, which has no header."""
    lines = read_text(path).split("\n")
    lines[0] = _EXCEL_HINT.sub("", lines[0])
    delimiter = _delimiter(lines)
    rows = {}
    for line, content in enumerate(lines, 1):
        cells = content.split(delimiter)
        if delimiter and '"' in content:
            cells = _cells(content, delimiter)
        cells = [cell.strip().strip('"').strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows[line] = cells
    return rows


def below_title(rows: dict[int, list[str]]) -> dict[int, list[str]]:
    """From the first row that begins with a number, or has a box's four and so is a faulty row."""
    for first, cells in rows.items():
        if cells[0][:1].isdecimal() or sum(_number(cell, None) is not None for cell in cells) >= 4:
            return {line: own for line, own in rows.items() if line >= first}
    return {}


def read_table(
    path: Path, landmarks: Collection[str], key: str = "columns.path", *, columns: int = 2
) -> Table:
    """The header is the first row of at least so many `columns` that has one of the `landmarks`.

    `key` is the setting by which users name their own landmark, if there is one.
    """
    text = read_text(path)
    found = _find_header(text, {column_key(name) for name in landmarks}, columns)
    if found is None:
        others = " beside the others" * (columns > 1)
        raise UserError(
            f"{path} has no header row with a column '{next(iter(landmarks))}'{others}. Add one"
            + (f", or name yours with {key}=NAME." if key else ".")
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


def _delimiter(lines: Sequence[str]) -> str | None:
    """The mark that half of the first rows have. None: spaces."""
    rows = list(islice(filter(None, map(str.strip, lines)), 1000))
    rows = [row for row in rows if row[0].isdecimal()] or rows  # a title has marks of its own
    # Commas come last: beside another delimiter they are decimal marks.
    for mark in ";\t|,":
        if 2 * sum(mark in row for row in rows) >= max(len(rows), 1):
            return mark
    return None


def _find_header(text: str, landmarks: set[str], columns: int) -> tuple[int, str, list[str]] | None:
    """A title may hold a landmark too, but it is narrower than the header below it."""
    found = []
    for line, content in enumerate(islice(io.StringIO(text), HEADER_WITHIN), 1):
        for delimiter in _DELIMITERS:
            cells = _cells(content, delimiter)
            named = sum(map(bool, cells))
            if named >= columns and landmarks & set(map(column_key, cells)):
                while not cells[-1]:
                    cells.pop()
                found.append((line, delimiter, cells))
    return max(found, key=lambda header: len(header[2]), default=None)


def _cells(line: str, delimiter: str) -> list[str]:
    start = line[: csv.field_size_limit()]
    raw = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in raw]


def _number(cell: str, empty: float | None) -> float | None:
    try:
        return float(cell.replace(",", ".")) if cell else empty
    except ValueError:
        return None
