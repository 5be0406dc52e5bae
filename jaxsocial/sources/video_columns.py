"""Finds which columns of a table of clips hold what."""

import re
from dataclasses import dataclass

from jaxsocial.errors import UserError, unknown
from jaxsocial.progress import log
from jaxsocial.sources.table import Table, column_key

# A field's own name comes first, and wins over the others.
NAMES = {
    "path": ("path", "videopath", "filepath", "file", "filename", "videofile", "video", "clip"),
    "start": ("start", "starttime", "starts", "startsec", "startseconds", "begin"),
    "end": ("end", "endtime", "ends", "endsec", "endseconds", "stop"),
    "split": ("split", "subset", "set", "partition"),
    "group": ("group", "groupid"),
}
# The last two are SRIV's groups.
_LABEL = re.compile(r"labels?(\W.*|[0-9]+)?|.*\Wlabels?|class(es)?|(subjective|objective)(\W.*)?")
_REMARK = re.compile(r"(note|comment|remark|description|id|index|name|title|url)s?")


@dataclass(frozen=True)
class Columns:
    """The table's own names. Empty: one of the usual names. None: the table has no such column."""

    path: str = ""
    label: tuple[str, ...] = ()
    start: str | None = ""
    end: str | None = ""
    split: str | None = ""
    group: str | None = ""


def find_columns(table: Table, columns: Columns) -> tuple[dict[str, int], dict[str, int]]:
    """The place of each field that the table has, and of each label column by its name."""
    labels = [_place(table, name) for name in columns.label]
    fields = {f: _place(table, name) for f in NAMES if (name := getattr(columns, f))}
    unsaid = [field for field in NAMES if getattr(columns, field) == ""]

    def free() -> dict[int, str]:
        taken = {*labels, *fields.values()}
        return {i: column_key(n) for i, n in enumerate(table.header) if n and i not in taken}

    for field in unsaid:
        keys = [key for key in free().values() if key in NAMES[field]]
        if field in keys or len(keys) == 1:
            fields[field] = _place(table, field if field in keys else keys[0])
        elif keys or field == "path":
            raise UserError(f"{table.path}: Say which column is the {field}: columns.{field}=NAME.")
    labels = labels or _label_places(table, free())
    for place, key in free().items():
        for field in unsaid:
            # Dropping `start_frame` or `split1` unasked would change the clips or leak test data.
            if field not in fields and key.startswith(field):
                name, unit = table.header[place], " in seconds" * (field in ("start", "end"))
                raise UserError(
                    f"{table.path}: Is '{name}' the clips' {field}{unit}? If so, add "
                    f"columns.{field}={name}; to ignore it, add columns.{field}=none."
                )
    if ignored := [table.header[place] for place in free()]:
        log.info(
            f"Ignoring the columns {', '.join(ignored)}. columns.label=A,B chooses the labels."
        )
    return fields, {" ".join(table.header[place].lower().split()): place for place in labels}


def _place(table: Table, name: str) -> int:
    places = [i for i, cell in enumerate(table.header) if column_key(cell) == column_key(name)]
    if not places:
        raise unknown("column", name, filter(None, table.header), str(table.path))
    if len(places) > 1:
        raise UserError(f"{table.path} has {len(places)} columns '{name}'. Rename all but one.")
    return places[0]


def _label_places(table: Table, free: dict[int, str]) -> list[int]:
    """The columns that are named as labels or, failing those, the only one that can be labels."""
    names = {place: table.header[place] for place in free}
    named = [name for name in names.values() if _LABEL.fullmatch(name.lower().replace("_", " "))]
    others = [name for place, name in names.items() if not _REMARK.fullmatch(free[place])]
    if named or len(others) == 1:
        return [_place(table, name) for name in named or others]
    if not others:
        raise UserError(f"{table.path} has no label column. Add one named 'label'.")
    raise UserError(
        f"{table.path}: Say which columns hold labels. For all that are left, add "
        f"columns.label={','.join(others)}"
    )
