"""Lists clips from a table of paths, labels and, optionally, times, splits and groups."""

import os
import re
from pathlib import Path

from jaxsocial.data.records import LabelGroup
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip
from jaxsocial.sources.labels import DEFAULT_GROUP
from jaxsocial.sources.listing import Item
from jaxsocial.sources.table import Table, read_table
from jaxsocial.sources.video_columns import NAMES, Columns, find_columns

UNKNOWN = "?"
_TIME = re.compile(
    r"(?:(?:([0-9]+):)?([0-9]+):(?=[0-5][0-9](?![0-9])))?"  # hours and minutes
    r"((?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]{1,2})?)"
)
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}

Labels = dict[str, tuple[str, ...] | None]


def list_table(
    path: Path, columns: Columns, root: Path, separators: str
) -> tuple[list[Item], list[Clip], dict[str, LabelGroup]]:
    """The items, their clips, and the label group whose classes the header lists, if any."""
    table = read_table(path, [columns.path] if columns.path else NAMES["path"])
    fields, label_places = find_columns(table, columns)
    flags = _holds_flags(table, label_places)
    table.refuse_thousands_points([fields[key] for key in ("start", "end") if key in fields])
    items, clips = [], []
    for line, cells in table.rows.items():
        where = f"{path}, line {line}"
        row = dict.fromkeys(NAMES, "") | {field: cells[place] for field, place in fields.items()}
        if not row["path"]:
            raise UserError(f"{where}: The path is empty. Fill it in or remove the row.")
        name = row["path"].replace("\\", "/")
        start, end = (_seconds(row[field], f"{where}: The {field}") for field in ("start", "end"))
        if end is not None and end <= (start or 0):
            raise UserError(f"{where}: The end ({row['end']}) must come after the start.")
        clips.append(Clip(root / os.path.expanduser(name), start or None, end))
        if start or end:
            name += f"#t={start or 0:.10g}" + (f",{end:.10g}" if end else "")
        labels: Labels
        if flags:
            marked = (key for key, place in label_places.items() if _FLAGS[cells[place].lower()])
            labels = {DEFAULT_GROUP: tuple(marked)}
        else:
            labels = {key: _names(cells[place], separators) for key, place in label_places.items()}
        items.append(Item(name, where, labels, row["split"], row["group"]))
    return items, clips, {DEFAULT_GROUP: LabelGroup(tuple(label_places), True)} if flags else {}


def _holds_flags(table: Table, places: dict[str, int]) -> bool:
    """Several label columns of nothing but 0 and 1 are the classes of one multi-label group."""
    cells = (row[place].lower() for row in table.rows.values() for place in places.values())
    return len(places) > 1 and all(cell in _FLAGS for cell in cells)


def _names(cell: str, separators: str) -> tuple[str, ...] | None:
    if cell == UNKNOWN:
        return None
    as_list = cell.startswith("[") and cell.endswith("]")  # as pandas saves a list
    text = cell[1:-1] if as_list else cell
    parts = re.split(f"[{re.escape(separators)}\n]", text)
    names = (" ".join((part.strip(" '\"") if as_list else part).split()) for part in parts)
    return tuple(filter(None, names))


def _seconds(cell: str, what: str) -> float | None:
    if not cell:
        return None
    if len(cell) > 40 or not (match := _TIME.fullmatch(cell)):
        raise UserError(f"{what} '{cell}' must be seconds (75.5) or h:mm:ss (0:01:15.5).")
    if _THOUSANDS.fullmatch(cell):
        readings = f"{cell.replace(',', '.')} or {cell.replace(',', '')}"
        raise UserError(f"{what} '{cell}' is ambiguous. Write {readings}.")
    hours, minutes, seconds = (float(part.replace(",", ".")) for part in match.groups("0"))
    return 3600 * hours + 60 * minutes + seconds
