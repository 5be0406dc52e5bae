"""The format `boxes`: a table with a row a box, and labels for clips, people or pairs."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxsocial.data.records import LabelGroup, Level
from jaxsocial.errors import UserError
from jaxsocial.sources.annotated import Annotated, divide_options
from jaxsocial.sources.boxes.columns import landmarks
from jaxsocial.sources.boxes.given import check_people
from jaxsocial.sources.boxes.label_columns import LabelledColumns, find_labelled_columns
from jaxsocial.sources.boxes.options import BoxOptions
from jaxsocial.sources.boxes.rows import Gathered, gather, paths, texts
from jaxsocial.sources.extents import contents_of
from jaxsocial.sources.labels import entries, label_groups
from jaxsocial.sources.listing import Contents, Item, ListingOptions, folded
from jaxsocial.sources.splits import with_splits
from jaxsocial.sources.table import Table, read_table

_SIDE = re.compile(r"(?<![a-z])(?:left|right|l|r)(?![a-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


@dataclass(frozen=True)
class LabelledOptions(BoxOptions, ListingOptions):
    columns: LabelledColumns = field(default_factory=LabelledColumns)
    root: str | None = None  # where relative paths start; by default the table's folder


def read_labelled(source: Path, values: Mapping[str, Any]) -> Contents:
    options, config = divide_options(LabelledOptions(), values)
    if source.is_dir() or source.suffix.lower() == ".json":
        raise UserError(
            f"{source} is not a table of boxes and labels. COCO JSON and MOT text hold boxes "
            f"alone: list your clips and labels for 'prepare videos', and add boxes={source}."
        )
    table = read_table(source, landmarks(options.columns), "columns.x1", columns=4)
    places, labels = find_labelled_columns(table, options.columns)
    files, parts = paths(table, places), texts(table, places.get("clip"))
    names = [f"{file}#{part}" if part else file for file, part in zip(files, parts, strict=True)]
    gathered = gather(table, places, names, options)
    check_people(source, any(own.boxes.is_person.any() for own in gathered.values()))

    listed = _Listing(table, places, labels, files)
    said = [listed.labels_of(own) for own in gathered.values()]
    items = [listed.item(*named, own) for named, own in zip(gathered.items(), said, strict=True)]
    items = with_splits(items, options)
    groups = {
        key: _at_level(group, labels[key][0])
        for key, group in label_groups(items, options, {}).items()
    }

    root = Path(options.root).expanduser() if options.root else source.parent
    numbers = {key: {n.casefold(): i for i, n in enumerate(g.names)} for key, g in groups.items()}
    of_clips = {key: group for key, group in groups.items() if group.level == "clip"}
    scenes = []
    for own, by_column in zip(gathered.values(), said, strict=True):
        classes = {
            key: np.array([numbers[key].get(text.casefold(), -1) for text in by_column[key]], "i4")
            for key in groups.keys() - of_clips.keys()
        }
        scene = own.boxes.scene(None, own.frames if len(own.frames) else [0])
        scenes.append(replace(scene, labels=classes))
    clips = []
    for entry, scene in zip(entries(items, of_clips, scenes), scenes, strict=True):
        pixels = root / os.path.expanduser(files[gathered[entry.name].rows[0]])
        scene = replace(scene, labels=entry.scene.labels | scene.labels)
        clips.append(Annotated(*entry[:3], scene, pixels))
    return contents_of(clips, groups, config)


class _Listing:
    """What a table says of each clip besides its boxes. Rows may repeat it, or leave it empty."""

    def __init__(
        self,
        table: Table,
        places: dict[str, int],
        labels: dict[str, tuple[Level, int]],
        files: Sequence[str],
    ) -> None:
        self.table, self.places, self.labels, self.files = table, places, labels, files
        self.lines, self.cells = list(table.rows), list(table.rows.values())

    def labels_of(self, clip: Gathered) -> dict[str, list[str]]:
        """For each label column, the text of the clip, of each box, or of each pair."""
        rows = clip.rows.tolist()
        people = {row: box for row, box in clip.box_of.items() if clip.boxes.is_person[box]}
        subjects = {
            "clip": (dict.fromkeys(rows, 0), 1),
            "person": (people, len(clip.boxes.frame)),
            "pair": (clip.pair_of, len(clip.boxes.pairs)),
        }
        labels = {}
        for key, (level, place) in self.labels.items():
            of_row, count = subjects[level]
            for row in (row for row in rows if row not in of_row and self.cells[row][place]):
                needs = "a person's box" if level == "person" else "the other person's track"
                raise UserError(f"{self._where(row)}: A row that gives '{key}' needs {needs}.")
            mend = _MENDS[level].format(self.table.header[place])
            labels[key] = self._agreed(place, of_row, count, mend)
        return labels

    def item(self, name: str, clip: Gathered, labels: dict[str, list[str]]) -> Item:
        rows, given = dict.fromkeys(clip.rows.tolist(), 0), {}
        for key in self.places.keys() & {"split", "group"}:
            mend = f"If that is not the clip's {key}, add columns.{key}=none."
            [given[key]] = self._agreed(self.places[key], rows, 1, mend)
        if "clip" in self.places and not given.get("group"):  # parts of a video share its people
            given["group"] = self.files[clip.rows[0]]
        names: dict[str, tuple[str, ...] | None] = {}
        for key, own in labels.items():
            if self.labels[key][0] == "clip":
                names[key] = tuple(filter(None, map(str.strip, re.split("[;|]", own[0]))))
            else:
                names[key] = tuple(dict.fromkeys(filter(None, own))) or None
        return Item(name, self._where(clip.rows[0]), names, **given)

    def _agreed(self, place: int, of_row: dict[int, int], count: int, mend: str) -> list[str]:
        values = [""] * count
        for row, subject in of_row.items():
            text = unicodedata.normalize("NFC", " ".join(self.cells[row][place].split()))
            known = values[subject]
            if text and known and folded(text) != folded(known):
                raise UserError(
                    f"{self._where(row)}: '{self.table.header[place]}' is '{text}' here, and "
                    f"'{known}' in an earlier row. {mend}"
                )
            values[subject] = known or text
        return values

    def _where(self, row: int) -> str:
        return f"{self.table.path}, line {self.lines[row]}"


_MENDS = {
    "clip": "Give a clip the same label in all its rows or, if it labels people, add "
    "columns.person_label={}.",
    "person": "Give a person one label in a frame.",
    "pair": "Give a pair one label in a frame: it is the same in both orders.",
}


def _at_level(group: LabelGroup, level: Level) -> LabelGroup:
    """Classes that differ only in left and right are each other's mirror image."""
    names = {name.casefold(): name for name in group.names}
    turned = (_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], key) for key in names)
    mirrored = tuple(names.get(key, name) for key, name in zip(turned, group.names, strict=True))
    multi = group.multi and level == "clip"
    return LabelGroup(group.names, multi, level, () if mirrored == group.names else mirrored)
