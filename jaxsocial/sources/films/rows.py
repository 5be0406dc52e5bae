"""Reads CSV, workbooks, JSON and JSON Lines as one kind of table, and the names in its cells."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jaxsocial.errors import UserError
from jaxsocial.sources.tables.cells import split_names
from jaxsocial.sources.tables.columns import ColumnFinder
from jaxsocial.sources.tables.table import (
    TextTable,
    column_key,
    locate,
    read_json,
    read_table,
    read_text,
)
from jaxsocial.sources.tables.workbook import WORKBOOK_SUFFIXES

JSON_LINES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".json", *JSON_LINES, *WORKBOOK_SUFFIXES)
LONGEST_NAME = 200  # characters; in a table of names, every one takes the room of the longest
_LETTER = re.compile(r"\w")


def read_records(path: Path, landmarks: Sequence[str], key: str, columns: int) -> TextTable:
    """Reads a table with the arguments of `read_table`, or JSON, whose lists stay one cell."""
    if path.suffix.lower() not in (".json", *JSON_LINES):
        return read_table(path, landmarks, key, columns=columns)
    objects = _lines(path) if path.suffix.lower() in JSON_LINES else _entries(path)
    records, header = {}, dict[str, None]()
    for number, record in objects:
        if not isinstance(record, dict):
            raise UserError(f'{locate(path, number)}: Expected an object, as in {{"title": "Up"}}.')
        if record:
            records[number] = {column_key(name): _cell(value) for name, value in record.items()}
            header |= dict.fromkeys(record)
    names = {column_key(name): name for name in header}
    if not names.keys() & set(map(column_key, landmarks)):
        raise UserError(
            f"{path} holds no list of objects with a key '{landmarks[0]}'. Add one"
            + (f", or name yours with {key}=NAME." if key else ".")
        )
    rows = {number: [row.get(name, "") for name in names] for number, row in records.items()}
    return TextTable(path, list(names.values()), rows)


def row_fields(finder: ColumnFinder, fields: Iterable[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields where each row is in its file, and its cell for each of `fields`."""
    empty = dict.fromkeys(fields, "")
    for number, cells in finder.table.rows.items():
        row = empty | {field: cells[column] for field, column in finder.assigned.items()}
        yield locate(finder.table.path, number), row


def name_key(name: str) -> str:
    """Returns a key that compares names regardless of letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def unique_names(cell: str, separators: str, where: str) -> list[str]:
    """Returns the different names in a cell."""
    names: dict[str, str] = {}
    for name in split_names(cell, separators, where) or ():
        if len(name) > LONGEST_NAME:
            raise UserError(
                f"{where}: The name '{name[:40]}...' has over {LONGEST_NAME} characters. If it is "
                "several, give what parts them with separators=."
            )
        if _LETTER.search(name):
            names.setdefault(name_key(name), name)
    return list(names.values())


def _entries(path: Path) -> Iterable[tuple[int, object]]:
    """Numbers the entries of a list, of an object's one list of objects, or the lone object."""
    top = read_json(path)
    if isinstance(top, dict):
        lists = [value for value in top.values() if isinstance(value, list)]
        wraps = len(lists) == 1 and any(isinstance(x, dict) and len(x) > 1 for x in lists[0])
        top = lists[0] if wraps else top
    return enumerate(top if isinstance(top, list) else [top], 1)


def _lines(path: Path) -> Iterator[tuple[int, object]]:
    for line, text in enumerate(read_text(path).split("\n"), 1):
        try:
            yield line, json.loads(text) if text.strip() else {}
        except (ValueError, RecursionError):
            raise UserError(
                f"{locate(path, line)}: Not valid JSON. Write an object a line."
            ) from None


def _cell(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False) if value else ""
    return "" if value is None or value != value else str(value).strip()  # NaN: as pandas writes
