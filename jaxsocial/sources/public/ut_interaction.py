"""The segmented UT-Interaction benchmark (Ryoo and Aggarwal, 2010), set 1 or 2."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxsocial.config.fields import setting
from jaxsocial.data.records import LabelGroup
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import VIDEO_SUFFIXES, Clip
from jaxsocial.sources.common.footage import divide_options, extract
from jaxsocial.sources.common.labels import DEFAULT_GROUP
from jaxsocial.sources.common.listing import Contents, Item, children

CLASSES = ("shake_hands", "hug", "kick", "point", "punch", "push")
_NAME = re.compile(r"[0-9]+_([0-9]+)_([0-9]+)")  # index, sequence, class


@dataclass(frozen=True)
class UTInteractionOptions:
    """The keys of `prepare ut_interaction`, besides those of the extraction."""

    set: int | None = setting(None, low=1, high=2)  # where the source holds both


def read(source: Path, values: Mapping[str, Any]) -> Contents:
    """Returns the clips of one set, by default with the features of the recipe `pose`."""
    options, config = divide_options(UTInteractionOptions(), {"recipe": "pose", **values})
    items, clips = list_clips(source, options)
    return extract(items, clips, {DEFAULT_GROUP: LabelGroup(CLASSES, multi=False)}, config)


def list_clips(source: Path, options: UTInteractionOptions) -> tuple[list[Item], list[Clip]]:
    """Lists the clips. A sequence is a group, and the last sequence is the test split."""
    videos = []
    for path in _videos(_folder(source, options.set)):
        match = _NAME.fullmatch(path.stem)
        if not match or int(match[2]) >= len(CLASSES):
            raise UserError(f"{path}: Expected INDEX_SEQUENCE_CLASS.avi, with a class of 0 to 5.")
        videos.append((path, int(match[1]), CLASSES[int(match[2])]))
    sequences = {sequence for _, sequence, _ in videos}
    items = []
    for path, sequence, label in videos:
        split = "test" if min(sequences) < sequence == max(sequences) else "train"
        items.append(Item(path.name, str(path), {DEFAULT_GROUP: (label,)}, split, str(sequence)))
    return items, [Clip(path) for path, _, _ in videos]


def _videos(folder: Path) -> list[Path]:
    return [path for path in children(folder) if path.suffix.lower() in VIDEO_SUFFIXES]


def _folder(source: Path, number: int | None) -> Path:
    if not source.is_dir():
        raise UserError(f"{source} is not a folder. Give the folder of a segmented set.")
    candidates = [source, *(path for path in children(source) if path.is_dir())]
    sets = [path for path in candidates if any(_NAME.fullmatch(v.stem) for v in _videos(path))]
    if number:
        sets = [path for path in sets if _set_number(path) == number]
    if not sets:
        wanted = f"set {number}" if number else "a segmented set"
        raise UserError(f"{source} holds no videos of {wanted}, which are named like 0_1_4.avi.")
    if len(sets) > 1:
        names = ", ".join(path.name for path in sets)
        raise UserError(f"{source} holds several sets ({names}). Give one, or add set=1 or set=2.")
    return sets[0]


def _set_number(folder: Path) -> int:
    """Returns 1 for a folder of sequences 1 to 10, and 2 for one of 11 to 20."""
    matches = filter(None, (_NAME.fullmatch(path.stem) for path in _videos(folder)))
    return 1 if min(int(match[1]) for match in matches) <= 10 else 2
