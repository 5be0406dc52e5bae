"""People in Social Context (Li, Wong, Zhao and Kankanhalli, 2017), as it is published."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxsocial.errors import UserError
from jaxsocial.sources.common.annotated import divide_options
from jaxsocial.sources.common.listing import Contents
from jaxsocial.sources.public.pair_photos import EXTRACTION, Photo, PhotoOptions, photo_contents
from jaxsocial.sources.tables.table import read_json

INFO = "annotation_image_info.json"
_SPLITS = {"train": "train", "val": "validation", "test": "test"}


class PISCTask(NamedTuple):
    """One of PISC's two tasks, with the names of its files and classes."""

    name: str  # of its label group, its file of labels and its folder of splits
    prefix: str  # of the splits' files
    classes: tuple[str, ...]


TASKS = {
    "fine": PISCTask(
        "relationship",
        "relation",
        ("friends", "family", "couple", "professional", "commercial", "none"),
    ),
    "coarse": PISCTask("domain", "domain", ("intimate", "non_intimate", "none")),
}


@dataclass(frozen=True)
class PISCOptions(PhotoOptions):
    """The keys of `prepare pisc`."""

    # A dataset holds one: each task tests on photos that the other trains on.
    task: Literal["fine", "coarse"] = "fine"


def read(source: Path, values: Mapping[str, Any]) -> Contents:
    """Returns the photos of one task, in its official splits."""
    options, config = divide_options(PISCOptions(), values, EXTRACTION)
    task = TASKS[options.task]
    if not (source / INFO).is_file():
        raise UserError(f"{source} has no {INFO}. Give the folder of PISC's annotation files.")
    folder = source / f"{task.name}_split"
    if not folder.is_dir():
        raise UserError(
            f"{folder} does not exist, and the other task's split would leak test photos. Add it "
            "from PISC's download, or read the split's lists with the format pair_lists."
        )
    info, path = read_info(source / INFO), source / f"{task.name}.json"
    labels, photos = read_json(path), []
    for short, split in _SPLITS.items():
        listing = folder / f"{task.prefix}_{short}idx.json"
        if not isinstance(ids := read_json(listing), list):
            raise UserError(f"{listing} must be a list of image ids.")
        for image in map(str, ids):
            if image not in info or image not in labels:
                lacking = path if image in info else source / INFO
                raise UserError(f"{listing} lists image {image[:40]}, which {lacking} lacks.")
            where = f"{path}, image {image}"
            pairs = _pairs(where, labels, image)
            photos.append(Photo(f"{int(image):05}.jpg", split, where, *info[image], pairs))
    return photo_contents(source, photos, task.name, task.classes, options, config)


def read_info(path: Path) -> dict[str, tuple[tuple[int, int], Any]]:
    """Returns each image's size and boxes by its id, which is not its index in the file."""
    listed = read_json(path)
    try:
        return {
            str(int(image["id"])): ((int(image["imgW"]), int(image["imgH"])), image["bbox"])
            for image in listed
        }
    except (KeyError, OverflowError, TypeError, ValueError):
        raise UserError(f"{path} must list each image's id, imgW, imgH and bbox.") from None


def _pairs(where: str, labels: Any, image: str) -> list[list[int]]:
    """Returns an image's pairs and classes counted from 0. The files count from 1."""
    try:
        return [[int(n) - 1 for n in (*two.split(), label)] for two, label in labels[image].items()]
    except (AttributeError, OverflowError, TypeError, ValueError):
        raise UserError(f'{where}: Expected pairs and their classes, like {{"1 2": 3}}.') from None
