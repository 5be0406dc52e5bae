"""The grammar of a table's cells: missing values, flags, and lists of class names."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterable

from jaxsocial.errors import UserError
from jaxsocial.sources.tables.workbook import LINE_BREAK

SEPARATORS = ";|,"

# `NA` and `none` are not among these, because they are the names of classes too.
_UNKNOWN = {"?", "n/a", "#n/a", "nan", "<na>", "null", "\\n"}
_TRUTH = {
    **dict.fromkeys(["1", "true", "t", "yes", "y"], True),
    **dict.fromkeys(["0", "false", "f", "no", "n", ""], False),
}
_TICKS = {"x", "\u2713", "\u2714"}
_WHOLE_FLOAT = re.compile(r"(-?[0-9]+)\.0+")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_ARRAY = re.compile(rf"\[\s*(?:(?:{_QUOTED}|[-0-9.]+)(?:\s+|(?=\])))+\]")


def is_unknown(cell: str) -> bool:
    """Tells whether a cell says that its value is not known."""
    return cell.casefold() in _UNKNOWN


def is_missing(cell: str) -> bool:
    """Tells whether a cell that cannot hold a name, such as a number's, has no value."""
    return is_unknown(cell) or cell.casefold() in ("", "na", "none")


def plain_name(text: str) -> str:
    """Normalises spaces and accents, and undoes the 7.0 that pandas writes for 7 beside gaps."""
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    return whole[1] if text.endswith("0") and (whole := _WHOLE_FLOAT.fullmatch(text)) else text


def flag_values(cells: Iterable[str]) -> dict[str, bool | None] | None:
    """Maps each cell to true, false or None for unknown. Returns None unless all are flags."""
    spellings = {cell: plain_name(cell.replace(",", ".")).casefold() for cell in set(cells)}
    marks = {text for text in spellings.values() if not is_missing(text)}
    truth = _TRUTH | dict.fromkeys(_TICKS, True) if marks <= _TICKS else _TRUTH
    if not marks or not marks <= truth.keys():
        return None
    return {cell: truth.get(text) for cell, text in spellings.items()}


def split_names(cell: str, separators: str, where: str) -> tuple[str, ...] | None:
    """Returns the names in a cell, or None if it says that they are unknown.

    A name stays whole within a list, as JSON, pandas or NumPy writes one, and a separator within
    parentheses belongs to the name.
    """
    items = _parse_list(cell)
    if items is None:
        if is_unknown(cell):  # before splitting, since `/` may be a separator
            return None
        text = cell[1:-1] if cell.startswith("[") and cell.endswith("]") else cell
        items = re.findall(rf"(?:\([^()]*\)|[^{re.escape(separators)}\n{LINE_BREAK}])+", text)
    names = [name for item in items if (name := plain_name(_item_name(item, where)))]
    if names and all(map(is_unknown, names)):
        return None
    return tuple(dict.fromkeys(name for name in names if name != "?"))


def _parse_list(cell: str) -> list[object] | None:
    if not cell.startswith(("[", "(", "{")):
        return None
    if _NUMPY_ARRAY.fullmatch(cell):  # it has no commas, so Python would join its strings
        cell = "[" + ",".join(re.findall(rf"{_QUOTED}|[-0-9.]+", cell)) + "]"
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(value, dict):
            value = value.get("choices", [value])  # Label Studio's multiple choice
        if isinstance(value, set):
            return sorted(value, key=str)
        return list(value) if isinstance(value, list | tuple) else None
    return None


def _item_name(item: object, where: str) -> str:
    if isinstance(item, str):
        return item
    if isinstance(item, dict) and "name" in item:
        item = item["name"]
    if isinstance(item, dict | list | tuple):
        raise UserError(f"{where}: A list must hold names, or objects with a 'name'.")
    return "" if item is None else str(item)
