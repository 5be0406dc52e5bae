"""CSV, JSON and JSON Lines as one kind of table, and the lists of names in its cells."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxsocial.errors import UserError
from jaxsocial.sources.table import Table, column_key, read_json, read_table, read_text

JSON_LINES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".json", *JSON_LINES)
LONGEST_NAME = 200  # characters; in a table of names, every one takes the room of the longest
_NOTHING = {"", "?", "n/a", "nan", "null", "\\n"}
_LETTER = re.compile(r"\w")


def read_records(path: Path, landmarks: Sequence[str], key: str, columns: int) -> Table:
    """A list in JSON stays one cell, written as JSON. The arguments are those of `read_table`."""
    if path.suffix.lower() not in (".json", *JSON_LINES):
        return read_table(path, landmarks, key, columns=columns)
    objects = _lines(path) if path.suffix.lower() in JSON_LINES else _entries(path)
    records, header = {}, dict[str, None]()
    for number, record in objects:
        if not isinstance(record, dict):
            raise UserError(f'{where(path, number)}: Expected an object, as in {{"title": "Up"}}.')
        if record:
            records[number] = {column_key(name): _cell(value) for name, value in record.items()}
            header |= dict.fromkeys(record)
    names = {column_key(name): name for name in header}
    if not names.keys() & set(map(column_key, landmarks)):
        raise UserError(
            f"{path} holds no list of objects with a key '{landmarks[0]}'. Add one"
            + (f", or name yours with {key}=NAME." if key else ".")
        )
    rows = {number: [own.get(name, "") for name in names] for number, own in records.items()}
    return Table(path, list(names.values()), rows)


def where(path: Path, number: int) -> str:
    return f"{path}, {'entry' if path.suffix.lower() == '.json' else 'line'} {number}"


def find_columns(
    table: Table, given: Mapping[str, str | None], usual: Mapping[str, Sequence[str]]
) -> dict[str, int]:
    """For each field, the column that is `given` or else the first free one of a `usual` name."""
    places = {field: table.place(name) for field in usual if (name := given[field])}
    keys = list(map(column_key, table.header))
    for field in (field for field in usual if given[field] == ""):
        free = {key for place, key in enumerate(keys) if place not in places.values()}
        if name := next((name for name in usual[field] if column_key(name) in free), None):
            places[field] = table.place(name)
    return places


def fields_of(table: Table, places: dict[str, int], fields: Iterable[str]) -> Iterator[Any]:
    """Each row's place in its file, and its cell for each of `fields`."""
    empty = dict.fromkeys(fields, "")
    for number, cells in table.rows.items():
        yield where(table.path, number), empty | {f: cells[place] for f, place in places.items()}


def name_key(name: str) -> str:
    """What two spellings of one name share: letter case, spacing and Unicode form aside."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def listed(cell: str, separators: str, where: str) -> list[str]:
    """The different names in a cell. Those in a list, as JSON or pandas writes one, stay whole."""
    if cell.casefold() in _NOTHING:
        return []
    parts = _as_list(cell)
    if parts is None:
        parts = re.split(f"[{re.escape(separators)}\n]", cell.removeprefix("[").removesuffix("]"))
    names: dict[str, str] = {}
    for part in parts:
        if isinstance(part, dict) and "name" not in part:
            raise UserError(f"{where}: A list must hold names, or objects with a 'name'.")
        part = part["name"] if isinstance(part, dict) else part
        name = "" if part is None else " ".join(str(part).split())
        if len(name) > LONGEST_NAME:
            raise UserError(
                f"{where}: The name '{name[:40]}...' has over {LONGEST_NAME} characters. If it is "
                "several, give what parts them with separators=."
            )
        if _LETTER.search(name):
            names.setdefault(name_key(name), name)
    return list(names.values())


def _as_list(cell: str) -> list[Any] | None:
    for parse in (json.loads, ast.literal_eval) if cell.startswith("[") else ():
        try:
            return list(parse(cell))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _entries(path: Path) -> Iterable[tuple[int, Any]]:
    """Of a list, of the one list of objects within an object, or else the object itself."""
    top = read_json(path)
    if isinstance(top, dict):
        lists = [own for own in top.values() if isinstance(own, list)]
        wraps = len(lists) == 1 and any(isinstance(x, dict) and len(x) > 1 for x in lists[0])
        top = lists[0] if wraps else top
    return enumerate(top if isinstance(top, list) else [top], 1)


def _lines(path: Path) -> Iterator[tuple[int, Any]]:
    for line, text in enumerate(read_text(path).split("\n"), 1):
        try:
            yield line, json.loads(text) if text.strip() else {}
        except (ValueError, RecursionError):
            raise UserError(
                f"{where(path, line)}: Not valid JSON. Write an object a line."
            ) from None


def _cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False) if value else ""
    return "" if value is None or value != value else str(value).strip()  # NaN: as pandas writes
