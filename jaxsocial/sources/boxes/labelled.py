"""The format `boxes`: a table with a row a box, and labels for clips, people or pairs."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxsocial.data.records import LabelGroup, Level, Scene
from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.box_set import frames_at, in_pixels
from jaxsocial.sources.boxes.columns import LABEL_NAMES, ask_about_leftovers, find_box_columns
from jaxsocial.sources.boxes.layouts import read_layout
from jaxsocial.sources.boxes.options import BoxColumns, BoxOptions, ReadContext
from jaxsocial.sources.boxes.rows import InputRows, gather
from jaxsocial.sources.common.annotated import Annotated, divide_options, unsized_contents
from jaxsocial.sources.common.assign_splits import with_splits
from jaxsocial.sources.common.labels import clip_labels, label_groups
from jaxsocial.sources.common.listing import Contents, Item, folded
from jaxsocial.sources.common.media_paths import MediaFolder, read_paths
from jaxsocial.sources.tables.cells import plain_name
from jaxsocial.sources.tables.columns import SPLIT_FIELDS, ColumnFinder, Field
from jaxsocial.sources.tables.label_cells import (
    CLASS_LIKE,
    Names,
    TableOptions,
    group_name,
    read_clip_labels,
    read_names,
)
from jaxsocial.sources.tables.table import TextTable, locate

_LABEL_KEYS: dict[Level, str] = {"clip": "label", "person": "person_label", "pair": "pair_label"}

_SIDE = re.compile(r"(?<![a-z])(?:left|right|l|r)(?![a-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


@dataclass(frozen=True)
class LabelledColumns(BoxColumns):
    """The `columns` of `prepare boxes`: those of boxes, and those of clips and labels."""

    clip: str | None = ""  # divides a file into several clips
    split: str | None = ""
    group: str | None = ""
    label: tuple[str, ...] = ()  # of clips
    person_label: tuple[str, ...] = ()
    pair_label: tuple[str, ...] = ()


@dataclass(frozen=True)
class LabelledOptions(BoxOptions, TableOptions):
    """The keys of `prepare boxes`."""

    columns: LabelledColumns = field(default_factory=LabelledColumns)


class _LabelColumn(NamedTuple):
    level: Level
    rows: list[Names]  # empty where the row says nothing


def read_labelled(source: Path, values: Mapping[str, Any]) -> Contents:
    """Returns the clips of a table of boxes, with the labels of clips, people and pairs."""
    options, config = divide_options(LabelledOptions(), values)
    if source.is_dir() or source.suffix.lower() == ".json":
        raise UserError(
            f"{source} is not a table of boxes and labels. COCO JSON, MOT text and YOLO labels "
            f"hold boxes alone: list your clips and labels for 'prepare videos', and add "
            f"boxes={source}."
        )
    context = ReadContext(options)
    table = read_layout(source, context, labelled=True)
    assert isinstance(table, TextTable)
    finder, levels = _find_columns(table, options)
    files, parts = (
        read_paths(table, finder.assigned["path"]),
        table.texts(finder.assigned.get("clip")),
    )
    names = [f"{file}#{part}" if part else file for file, part in zip(files, parts, strict=True)]
    gathered = gather(finder, names, context, "person" in levels.values())
    context.finish(source, [clip.boxes for clip in gathered.values()])

    columns, stored = _read_labels(table, levels, options)
    listing = _Listing(finder, columns, files)
    labels = [listing.labels_of(clip) for clip in gathered.values()]
    items = [
        listing.item(name, clip, names_by_group)
        for (name, clip), names_by_group in zip(gathered.items(), labels, strict=True)
    ]
    items = with_splits(items, options)

    groups: dict[str, LabelGroup] = {}
    subject_labels: list[dict[str, np.ndarray]] = [{} for _ in items]
    for key, group in label_groups(items, options, stored).items():
        if (level := columns[key].level) == "clip":
            groups[key] = replace(group, mirrored=mirrored(group.names))
            continue
        several = any(len(names or ()) > 1 for clip in labels for names in clip[key])
        for name, encoding in encodings(key, group.names, level, several).items():
            if name in groups or (name != key and name in columns):
                raise UserError(f"{source}: Two label groups are called '{name}'. Rename a column.")
            groups[name] = encoding.group
            for encoded, names_by_group in zip(subject_labels, labels, strict=True):
                encoded[name] = encoding.encode(names_by_group[key])

    folder = MediaFolder(source, options.root)
    pictures = [folder.resolve(files[clip.rows[0]]) for clip in gathered.values()]
    scenes = [
        _scene(clip, picture, source, config.fps)
        for clip, picture in zip(gathered.values(), pictures, strict=True)
    ]
    clip_groups = {key: group for key, group in groups.items() if group.level == "clip"}
    clips = []
    for item, scene, encoded, picture in zip(items, scenes, subject_labels, pictures, strict=True):
        scene = replace(scene, labels=clip_labels(item, clip_groups) | encoded)
        clips.append(Annotated(item.name, item.split, item.group, scene, picture))
    return unsized_contents(clips, groups, config)._replace(items=items)


def _find_columns(
    table: TextTable, options: LabelledOptions
) -> tuple[ColumnFinder, dict[int, Level]]:
    """Assigns the table's fields, and returns the level of each label column."""
    finder = ColumnFinder(table, asdict(options.columns))
    find_box_columns(finder, options.person)
    finder.find({"clip": Field(("clip_id",)), **SPLIT_FIELDS})
    if "path" not in finder.assigned:
        raise finder.which("path")
    levels: dict[int, Level] = {}
    for level, key in _LABEL_KEYS.items():
        columns = [table.index(name) for name in getattr(options.columns, key)]
        columns = columns or finder.named(LABEL_NAMES[level])
        if level == "person" and not columns:
            columns = finder.named(["action_id"])  # AVA's
        finder.take(columns)
        levels |= dict.fromkeys(columns, level)
    keys = "columns.label={0} (of clips), columns.person_label={0} or columns.pair_label={0}"
    if not levels:
        raise UserError(f"{table.path} has no label column. Name yours with {keys.format('NAME')}.")
    finder.ask_about_splits()
    ask_about_leftovers(finder)
    if not any(getattr(options.columns, key) for key in _LABEL_KEYS.values()):
        _ask_about_labels(finder, levels)
    finder.report_ignored()
    return finder, dict(sorted(levels.items()))


def _ask_about_labels(finder: ColumnFinder, levels: dict[int, Level]) -> None:
    header = finder.table.header
    for column, name in finder.free().items():
        is_category = name.startswith(("class", "categor"))  # which was asked about already
        if CLASS_LIKE.fullmatch(name) and not is_category and name != "action id":
            first, level = next(iter(levels.items()))
            raise UserError(
                f"{finder.table.path}: Is '{header[column]}' a label? If so, name it in "
                "columns.label (of clips), columns.person_label or columns.pair_label; to ignore "
                f"it, add {finder.key(_LABEL_KEYS[level], header[first])}."
            )


def _read_labels(
    table: TextTable, levels: dict[int, Level], options: LabelledOptions
) -> tuple[dict[str, _LabelColumn], dict[str, LabelGroup]]:
    """Returns the labels of each group, in the table's order, and any group of flags."""
    of_clips = [column for column, level in levels.items() if level == "clip"]
    clip_rows, stored = read_clip_labels(table, of_clips, options)
    columns = {key: _LabelColumn("clip", clip_rows[key]) for key in stored}
    for column, level in levels.items():
        key = group_name(table, column)
        if level != "clip":
            columns[key] = _LabelColumn(level, read_names(table, column, options))
        elif not stored:
            columns[key] = _LabelColumn(level, clip_rows[key])
    return columns, stored


def _scene(clip: InputRows, picture: Path, table: Path, fps: float | None) -> Scene:
    boxes = in_pixels(clip.boxes, picture, table)
    scene = boxes.scene(None, clip.frames if len(clip.frames) else [0])
    if not boxes.in_milliseconds:
        return scene
    frames = frames_at(scene.source_frames, picture, table, fps, "columns")
    return replace(scene, source_frames=frames)


class _Listing:
    """A reader of what a table says of each clip, which its rows may repeat or leave empty."""

    def __init__(
        self, finder: ColumnFinder, columns: dict[str, _LabelColumn], files: Sequence[str]
    ) -> None:
        self.finder, self.columns, self.files = finder, columns, files
        self.lines, self.cells = list(finder.table.rows), list(finder.table.rows.values())

    def labels_of(self, clip: InputRows) -> dict[str, list[Names]]:
        """Returns, for each label group, the names of the clip, of each box, or of each pair."""
        rows = [row for row in clip.rows.tolist() if row not in clip.dropped]
        people = {row: box for row, box in clip.box_of.items() if clip.boxes.is_person[box]}
        labels = {}
        for key, (level, row_names) in self.columns.items():
            if level == "clip":
                labels[key] = self._agreed(key, dict.fromkeys(clip.rows.tolist(), 0), 1)
                continue
            subject_of = people if level == "person" else clip.pair_of
            if strays := [row for row in rows if row_names[row] and row not in subject_of]:
                needs = "a person's box" if level == "person" else "the other person's track"
                raise UserError(
                    f"{self._where(strays[0])}: A row that gives '{key}' needs {needs}."
                )
            if level == "pair":
                labels[key] = self._agreed(key, subject_of, len(clip.boxes.pairs))
                continue
            actions: list[Names] = [()] * len(clip.boxes.frame)
            for row in rows:
                if names := row_names[row]:
                    if earlier := actions[people[row]]:
                        names = tuple({folded(name): name for name in earlier + names}.values())
                    actions[people[row]] = names
            labels[key] = actions
        return labels

    def item(self, name: str, clip: InputRows, labels: dict[str, list[Names]]) -> Item:
        """Returns the clip as an item, with every class that occurs in it."""
        split, group = (self._clip_field(clip, key) for key in SPLIT_FIELDS)
        if "clip" in self.finder.assigned and not group:  # parts of a video share its people
            group = self.files[clip.rows[0]]
        classes: dict[str, Names] = {}
        for key, subjects in labels.items():
            if self.columns[key].level == "clip":
                classes[key] = subjects[0]
            else:
                occurring = dict.fromkeys(name for names in subjects for name in names or ())
                classes[key] = tuple(occurring) or None
        return Item(name, self._where(clip.rows[0]), classes, split, group)

    def _agreed(self, key: str, subject_of: dict[int, int], count: int) -> list[Names]:
        """Returns the names of each clip or pair, on which all its rows must agree."""
        level, row_names = self.columns[key]
        subjects: list[Names] = [()] * count
        for row, subject in subject_of.items():
            names, earlier = row_names[row], subjects[subject]
            if not earlier:
                subjects[subject] = names if names != () else earlier
            elif names and names != earlier and {*map(folded, names)} != {*map(folded, earlier)}:
                hint = "Give a pair the same labels in both orders."
                if level == "clip":
                    hint = (
                        "Give a clip the same labels in all its rows or, if they are of people, "
                        f"add {self.finder.key('person_label', key)}."
                    )
                raise self._disagreement(row, key, ";".join(names), ";".join(earlier), hint)
        return subjects

    def _clip_field(self, clip: InputRows, key: str) -> str:
        column, value = self.finder.assigned.get(key), ""
        if column is None:
            return value
        for cell, row in {self.cells[r][column]: r for r in clip.rows.tolist()}.items():
            text = plain_name(cell)
            if text and value and folded(text) != folded(value):
                hint = f"If that is not the clip's {key}, add columns.{key}=none."
                raise self._disagreement(row, self.finder.table.header[column], text, value, hint)
            value = value or text
        return value

    def _disagreement(self, row: int, name: str, here: str, earlier: str, hint: str) -> UserError:
        return UserError(
            f"{self._where(row)}: '{name}' is '{here}' here, and '{earlier}' in another row. {hint}"
        )

    def _where(self, row: int) -> str:
        return locate(self.finder.table.path, self.lines[row])


class Encoding(NamedTuple):
    """A label group, with a function from a person's or pair's `folded` names to its class."""

    group: LabelGroup
    class_of: Callable[[set[str]], int]

    def encode(self, subjects: Sequence[Names]) -> Int32[np.ndarray, " subjects"]:
        """Returns the class of each person or pair, or -1 where it has no label."""
        classes = {
            names: self.class_of(set(map(folded, names))) for names in set(subjects) if names
        }
        return np.array([classes[names] if names else -1 for names in subjects], np.int32)


def encodings(key: str, names: tuple[str, ...], level: Level, several: bool) -> dict[str, Encoding]:
    """Returns the label groups of one column.

    A scene holds one class for each person or pair in a group. So where one may have `several`,
    each class becomes a group of `no` and `yes`.
    """
    if not several:
        numbers = {folded(name): number for number, name in enumerate(names)}
        group = LabelGroup(names, False, level, mirrored(names))
        return {key: Encoding(group, lambda folded_names: numbers[next(iter(folded_names))])}
    groups: dict[str, Encoding] = {}
    for name, mirror in zip(names, mirrored(names) or names, strict=True):
        if name == mirror:
            group = LabelGroup(("no", "yes"), False, level)
            groups[f"{key}_{name}"] = Encoding(group, _bits(name))
        elif f"{key}_{mirror}_or_{name}" not in groups:
            # A mirror swaps classes only within a group, so left and right share one.
            classes, swapped = ("no", name, mirror, "both"), ("no", mirror, name, "both")
            group = LabelGroup(classes, False, level, swapped)
            groups[f"{key}_{name}_or_{mirror}"] = Encoding(group, _bits(name, mirror))
    return groups


def mirrored(names: tuple[str, ...]) -> tuple[str, ...]:
    """Swaps the classes that differ only in left and right. Returns () if there are none."""
    by_key = {name.casefold(): name for name in names}
    turned = (_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], key) for key in by_key)
    swapped = tuple(by_key.get(key, name) for key, name in zip(turned, names, strict=True))
    return () if swapped == names else swapped


def _bits(*names: str) -> Callable[[set[str]], int]:
    keys = list(map(folded, names))
    return lambda folded_names: sum(1 << bit for bit, key in enumerate(keys) if key in folded_names)
