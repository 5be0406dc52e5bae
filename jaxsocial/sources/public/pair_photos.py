"""Photos with labelled pairs of people: what PISC's files and the lists of pairs share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsocial.data.records import LabelGroup
from jaxsocial.errors import UserError
from jaxsocial.extract.config import ExtractionConfig
from jaxsocial.extract.given import given_scene
from jaxsocial.runtime.progress import log
from jaxsocial.sources.common.annotated import Annotated, unsized_contents
from jaxsocial.sources.common.listing import Contents

# The detector's proposals are the context, beside the other people.
EXTRACTION = {"context": 30, "image_size": (448, 448)}


@dataclass(frozen=True)
class PhotoOptions:
    """The keys that the formats of photos share."""

    images: str | None = None  # their folder; by default `image` in the source
    skip_missing: bool = False  # leave out the photos that are not there, and say how many


class Photo(NamedTuple):
    """A photo with its people's boxes and labelled pairs, which are not checked yet."""

    file: str
    split: str
    where: str  # for messages
    size: tuple[int, int] | None
    boxes: Any  # corners, as the file has them
    pairs: Any  # each is two people and a class, all counted from 0


def photo_contents(
    source: Path,
    photos: Sequence[Photo],
    task: str,
    classes: tuple[str, ...],
    options: PhotoOptions,
    config: ExtractionConfig,
) -> Contents:
    """Returns the photos as contents, with one label group of pairs that is named `task`.

    Every person stays, in a labelled pair or not. A pair without a label is not listed.
    """
    splits: dict[str, str] = {}
    for photo in photos:
        if photo.file in splits:
            raise UserError(
                f"{photo.where}: {photo.file} is listed in {splits[photo.file]} and again in "
                f"{photo.split}. List each photo once."
            )
        splits[photo.file] = photo.split
    folder = Path(options.images).expanduser() if options.images else source / "image"
    if options.skip_missing:
        photos = _present(photos, folder)
    clips = [_annotated(photo, task, len(classes), folder) for photo in photos]
    return unsized_contents(clips, {task: LabelGroup(classes, multi=False, level="pair")}, config)


def _present(photos: Sequence[Photo], folder: Path) -> list[Photo]:
    present = [photo for photo in photos if (folder / photo.file).exists()]
    if not present:
        raise UserError(f"{folder} has none of the photos. Give their folder: images=FOLDER.")
    if missing := len(photos) - len(present):
        log.warning(
            f"Leaving out {missing:,} of {len(photos):,} photos, which are not in {folder}. "
            "Scores will not compare with those on the official split."
        )
    return present


def _annotated(photo: Photo, task: str, classes: int, folder: Path) -> Annotated:
    try:
        boxes = np.array(photo.boxes, np.float32).reshape(len(photo.boxes), 4)
        labelled = _unordered(photo.where, photo.pairs, len(boxes), classes)
    except UserError:
        raise
    except (TypeError, ValueError):
        raise UserError(
            f"{photo.where}: A box must be four numbers, and a pair two people and a class."
        ) from None
    scene = given_scene(
        photo.size or (0, 0),
        [0],
        np.zeros(len(boxes)),
        boxes,
        pairs=list(labelled),
        labels={task: np.array(list(labelled.values()), np.int32)},
    )
    return Annotated(photo.file, photo.split, "", scene, (f"{folder}/{photo.file}",))


def _unordered(
    where: str, pairs: Iterable[Sequence[int]], people: int, classes: int
) -> dict[tuple[int, int], int]:
    """Returns each pair's class. A pair that is listed in both orders counts once."""
    labelled: dict[tuple[int, int], int] = {}
    for one, other, label in pairs:
        if one == other or one not in range(people) or other not in range(people):
            raise UserError(f"{where}: A pair must name two of the photo's {people} people.")
        if label not in range(classes):
            raise UserError(f"{where}: A pair's label is not one of the {classes} classes.")
        if labelled.setdefault((min(one, other), max(one, other)), label) != label:
            raise UserError(f"{where}: A pair is listed twice, with different labels.")
    return labelled
