"""Finds the columns of a table of boxes that hold labels, splits and groups."""

from dataclasses import dataclass

from jaxsocial.data.records import Level
from jaxsocial.errors import UserError
from jaxsocial.progress import log
from jaxsocial.sources.boxes.columns import find_columns, refuse_look_alike, without
from jaxsocial.sources.boxes.options import BoxColumns
from jaxsocial.sources.table import Table, column_key

_FIELDS = {"clip": ("clip_id",), "split": ("subset", "set", "partition"), "group": ("group_id",)}
_LABELS: dict[Level, tuple[str, ...]] = {
    "clip": ("label", "labels", "cliplabel", "activity", "groupactivity"),
    "person": ("personlabel", "action"),
    "pair": ("pairlabel", "relation", "relationship"),
}


@dataclass(frozen=True)
class LabelledColumns(BoxColumns):
    clip: str | None = ""  # parts a file into several clips
    split: str | None = ""
    group: str | None = ""
    label: tuple[str, ...] = ()  # of clips
    person_label: tuple[str, ...] = ()
    pair_label: tuple[str, ...] = ()


def find_labelled_columns(
    table: Table, columns: LabelledColumns
) -> tuple[dict[str, int], dict[str, tuple[Level, int]]]:
    """The place of each field, and the level and place of each label group."""
    named = zip(_LABELS, (columns.label, columns.person_label, columns.pair_label), strict=True)
    levels = {table.place(name): level for level, names in named for name in names}
    given = {f: table.place(name) for f in _FIELDS if (name := getattr(columns, f))}
    places = find_columns(table, columns, {*levels, *given.values()}) | given
    for field, usual in _FIELDS.items():
        free = without(table, {*levels, *places.values()})
        if getattr(columns, field) == "" and (place := free.find(field, "", usual)) is not None:
            places[field] = place
    if "path" not in places:
        raise UserError(
            f"{table.path}: Say which column names each box's video or photo: columns.path=NAME."
        )

    header = without(table, {*levels, *places.values()}).header
    free_keys = {place: column_key(name) for place, name in enumerate(header) if name}
    for level in _LABELS.keys() - levels.values():
        levels |= {place: level for place, key in free_keys.items() if key in _LABELS[level]}
    ignored = [header[place] for place in free_keys if place not in levels]
    if "split" not in places and columns.split == "":
        refuse_look_alike(without(table, {*levels, *places.values()}), "split")
    if not levels:
        raise UserError(
            f"{table.path} has no label column. Name yours with columns.label=NAME (of clips), "
            "columns.person_label=NAME or columns.pair_label=NAME."
        )
    if ignored:
        log.info(f"Ignoring the columns {', '.join(ignored)}.")
    names = {place: " ".join(table.header[place].lower().split()) for place in sorted(levels)}
    return places, {name: (levels[place], table.place(name)) for place, name in names.items()}
