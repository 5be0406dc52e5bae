"""PISC and PIPA as three parallel lists a split: image names, boxes, and `[i, j, class]`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxsocial.errors import UserError, unknown
from jaxsocial.sources.common.annotated import divide_options
from jaxsocial.sources.common.assign_splits import SPLIT_NAMES
from jaxsocial.sources.common.listing import Contents
from jaxsocial.sources.public import pisc
from jaxsocial.sources.public.pair_photos import EXTRACTION, Photo, PhotoOptions, photo_contents
from jaxsocial.sources.tables.table import read_json, read_text

# Of Sun, Schiele and Fritz (2017).
PIPA_CLASSES = (
    *("father_child", "mother_child", "grandpa_grandchild", "grandma_grandchild"),
    *("friends", "siblings", "classmates", "lovers_spouses"),
    *("presenter_audience", "teacher_student", "trainer_trainee", "leader_subordinate"),
    *("band_members", "dance_team_members", "sport_team_members", "colleagues"),
)
# The label group and classes of the sets whose files begin so.
KNOWN = {
    **{f"pisc_{key}": (task.name, task.classes) for key, task in pisc.TASKS.items()},
    "pipa_fine": ("relation", PIPA_CLASSES),
}
_LIST = re.compile(rf"(.+?)(?:_relation)?_({'|'.join(SPLIT_NAMES)})_images\.txt", re.IGNORECASE)


@dataclass(frozen=True)
class PairListOptions(PhotoOptions):
    """The keys of `prepare pair_lists`."""

    set: str | None = None  # such as pisc_coarse, where the source holds several
    classes: tuple[str, ...] = ()  # of a set of your own, in the order of their numbers
    sizes: str | None = None  # PISC's annotation_image_info.json, since the lists have none


def read(source: Path, values: Mapping[str, Any]) -> Contents:
    """Returns the photos of one set of lists."""
    options, config = divide_options(PairListOptions(), values, EXTRACTION)
    name, lists = _chosen_set(source, options.set)
    group, classes = KNOWN.get(name, ("relation", ()))
    classes = options.classes or classes
    if not classes:
        raise UserError(f"Name the classes of '{name}' in the order of their numbers: classes=A,B.")
    photos = [photo for path, split in lists for photo in _photos(path, split)]
    if options.sizes:
        photos = _with_sizes(photos, Path(options.sizes).expanduser())
    return photo_contents(lists[0][0].parent, photos, group, classes, options, config)


def _chosen_set(source: Path, wanted: str | None) -> tuple[str, list[tuple[Path, str]]]:
    """Returns a set's name, and its lists with their splits. Sets share photos and never mix."""
    sets: dict[str, list[tuple[Path, str]]] = {}
    for path in sorted([*source.glob("[!.]*"), *source.glob("*/[!.]*")]):
        if match := _LIST.fullmatch(path.name):
            sets.setdefault(match[1].lower(), []).append((path, SPLIT_NAMES[match[2].lower()]))
    if not sets:
        raise UserError(
            f"{source} holds no lists. Give the folder of NAME_train_images.txt, "
            "NAME_train_bbox.json and NAME_train_relation.json."
        )
    if wanted is None and len(sets) > 1:
        raise UserError(f"{source} holds several sets. Choose one: set={' or set='.join(sets)}.")
    name = (wanted or next(iter(sets))).lower()
    if name not in sets:
        raise unknown("set", name, sets, str(source))
    return name, sets[name]


def _photos(listing: Path, split: str) -> list[Photo]:
    lines = enumerate(map(str.strip, read_text(listing).split("\n")), 1)
    names = {line: name for line, name in lines if name}
    lists = []
    for ending in ("bbox.json", "relation.json"):
        path = listing.with_name(listing.name[: -len("images.txt")] + ending)
        lists.append(read_json(path))
        if not isinstance(lists[-1], list) or len(lists[-1]) != len(names):
            raise UserError(
                f"{path} needs an entry for each of the {len(names):,} images of {listing.name}."
            )
    return [
        Photo(name, split, f"{listing}, line {line} ({name})", None, boxes, pairs)
        for (line, name), boxes, pairs in zip(names.items(), *lists, strict=True)
    ]


def _with_sizes(photos: list[Photo], path: Path) -> list[Photo]:
    info, sized = pisc.read_info(path), []
    for photo in photos:
        image = photo.file.partition(".")[0].lstrip("0") or "0"
        if image not in info:
            raise UserError(f"{photo.where}: {path} has no such image. Leave out 'sizes'.")
        sized.append(photo._replace(size=info[image][0]))
    return sized
