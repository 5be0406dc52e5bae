"""Reads a table's label columns as label groups, alike for tables of videos and of boxes."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from jaxsocial.data.records import LabelGroup
from jaxsocial.errors import UserError
from jaxsocial.sources.common.labels import DEFAULT_GROUP
from jaxsocial.sources.common.listing import ListingOptions, folded
from jaxsocial.sources.tables.cells import SEPARATORS, flag_values, split_names
from jaxsocial.sources.tables.table import TextTable, locate

Names = tuple[str, ...] | None  # None: unknown

# The `words` of a column that may hold classes.
CLASS_LIKE = re.compile(
    r"(class|category|categories|action|activity|behaviou?r|annotation|choice|tag|target|event"
    r"|relation|relationship|interaction)s?( ?(name|id|idx|index))?"
)
# Among this many single labels, one cell with a comma is more likely a phrase than a list.
_MANY_ROWS = 10


@dataclass(frozen=True)
class TableOptions(ListingOptions):
    """The keys of the formats whose source is a table of paths and labels."""

    root: str | None = None  # where relative paths start; by default the table's folder
    separators: str = SEPARATORS  # each of these separates the labels in a cell


def group_name(table: TextTable, column: int) -> str:
    """Returns the name of the label group that a column holds."""
    return " ".join(table.header[column].lower().split())


def read_clip_labels(
    table: TextTable, columns: Sequence[int], options: TableOptions
) -> tuple[dict[str, list[Names]], dict[str, LabelGroup]]:
    """Returns each row's names for each label group, and the group that the header lists, if any.

    Several columns of nothing but flags are the classes of one multi-label group.
    """
    names = [group_name(table, column) for column in columns]
    every_cell = (cell for column in columns for cell in table.texts(column))
    flags = flag_values(every_cell) if len(columns) > 1 else None
    if flags is None:
        return {group_name(table, i): read_names(table, i, options) for i in columns}, {}
    rows: list[Names] = []
    for cells in table.rows.values():
        values = [flags[cells[column]] for column in columns]
        marked = tuple(name for name, value in zip(names, values, strict=True) if value)
        rows.append(None if None in values else marked)  # a record knows all classes or none
    return {DEFAULT_GROUP: rows}, {DEFAULT_GROUP: LabelGroup(tuple(names), multi=True)}


def read_names(table: TextTable, column: int, options: TableOptions) -> list[Names]:
    """Returns the class names in each cell. A class that the user has listed is taken as it is."""
    key = group_name(table, column)
    listed = {
        folded(name)
        for group, classes in options.classes.items()
        if group.casefold() == key.casefold()
        for name in classes
    }
    parsed: dict[str, Names] = {}
    for line, cells in table.rows.items():
        if (cell := cells[column]) not in parsed:
            parsed[cell] = (
                (cell,)
                if folded(cell) in listed
                else split_names(cell, options.separators, locate(table.path, line))
            )
    rows = [parsed[cell] for cell in table.texts(column)]
    if not (listed or options.multi_label):
        _check_lone_comma(table, column, rows)
    return rows


def _check_lone_comma(table: TextTable, column: int, rows: Sequence[Names]) -> None:
    """Asks before one comma makes a whole group multi-label and adds a class of one example."""
    several = [row for row, names in enumerate(rows) if names and len(names) > 1]
    if len(several) != 1 or len(rows) < _MANY_ROWS:
        return
    [row] = several
    cell = table.texts(column)[row]
    counts = Counter(folded(name) for names in rows for name in names or ())
    is_new = any(counts[folded(name)] == 1 for name in rows[row] or ())
    if is_new and "," in cell and cell[0] not in "[({":
        raise UserError(
            f"{table.where(row)}: Is '{cell}' one class or several? For one, add "
            "'separators=;|'; for several, add multi_label=true."
        )
