"""The keys for reading files of boxes, and how they apply to every format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from jaxsocial.config.fields import setting
from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.box_set import BoxSet, is_id
from jaxsocial.sources.common.listing import changed_keys

PERSON_NAMES = ("person", "persons", "people", "pedestrian", "human")
MIN_SCORE = 0.5

_WHY_UNUSED = {
    "first_frame": "numbers no frames",
    "min_score": "gives no scores",
    "person": "gives no categories",
    "coco_images": "holds no COCO JSON",
    "columns": "holds no table with a header",
}


@dataclass(frozen=True)
class BoxColumns:
    """The user's names for a table's columns. Empty means a usual name, and None no column."""

    path: str | None = ""
    frame: str | None = ""
    time: str | None = ""  # in place of the frame
    x1: str | None = ""
    y1: str | None = ""
    x2: str | None = ""
    y2: str | None = ""
    centre_x: str | None = ""
    centre_y: str | None = ""
    width: str | None = ""
    height: str | None = ""
    image_width: str | None = ""
    image_height: str | None = ""
    track: str | None = ""
    other: str | None = ""  # the track of a pair's second person
    category: str | None = ""
    score: str | None = ""


@dataclass(frozen=True)
class BoxFilters:
    """The keys that have the same name in every command that reads boxes."""

    first_frame: int | None = setting(None, low=0, high=10**9)  # None: as usual in the format
    min_score: float | None = None  # None: untracked boxes need 0.5, and tracked ones all stay
    person: tuple[str, ...] = ()  # the categories of people, by name or number
    coco_images: str | None = None  # an annotation file that names a COCO result list's images


@dataclass(frozen=True)
class BoxOptions(BoxFilters):
    """All keys for reading boxes."""

    columns: BoxColumns = field(default_factory=BoxColumns)


@dataclass
class ReadContext:
    """The state of reading one file or folder of boxes, such as which options were used."""

    options: BoxOptions
    section: str = "columns"  # the key under which the command takes `options.columns`
    used: set[str] = field(default_factory=set)
    num_boxes: int = 0
    num_confident: int = 0

    def first_frame(self, default: int) -> int:
        """Returns the number of the first frame: the user's, or else the format's `default`."""
        self.used.add("first_frame")
        return default if self.options.first_frame is None else self.options.first_frame

    def are_people(
        self,
        file: Path,
        categories: Sequence[str],
        usual: Sequence[str] = (),
        ids: Sequence[str] = (),
    ) -> Bool[np.ndarray, " boxes"]:
        """Tells people from objects. A box without a category is a person.

        `usual` are the format's own numbers for people. `ids` number the named `categories`.
        """
        chosen = self.options.person
        if ids:
            categories = [
                n if n in chosen else name for n, name in zip(ids, categories, strict=True)
            ]
        present = {text.casefold() for text in set(categories)} - {"", "-1"}
        people = {name.casefold() for name in chosen or PERSON_NAMES}
        if present:
            self.used.add("person")
        if not chosen and present and all(map(is_id, present)):
            # People are 0 to some detectors, and 1 to others.
            if present != {"0"} and ("0" in present or not (usual or present == {"1"})):
                numbers = ", ".join(sorted(present, key=int)[:10])
                raise UserError(
                    f"{file} gives categories as numbers ({numbers}). Say which are people, as in "
                    "person=0 or person=1."
                )
            people = {"0", "1", *usual}
        people |= {"", "-1"}
        return np.array([text.casefold() in people for text in categories], bool)

    def confident(self, boxes: BoxSet, has_scores: bool) -> Bool[np.ndarray, " boxes"]:
        """Returns which boxes score enough. By default, all that a tracker has kept do."""
        kept = ~np.isnan(boxes.boxes[:, 0])
        self.num_boxes += int(kept.sum())
        if has_scores:
            self.used.add("min_score")
            if self.options.min_score is None:
                kept &= (boxes.score >= MIN_SCORE) | (boxes.track >= 0)
            else:
                kept &= boxes.score >= self.options.min_score
        self.num_confident += int(kept.sum())
        return kept

    def finish(self, path: Path, inputs: Sequence[BoxSet]) -> None:
        """Refuses options that had no effect, and a result without people."""
        if not self.num_boxes:
            return  # nobody was in view, so there was nothing for the options to act on
        for key in changed_keys(self.options):
            option = key.partition(".")[0]
            if option in _WHY_UNUSED.keys() - self.used:
                typed = key.replace("columns", self.section, 1)
                raise UserError(
                    f"'{typed}' has no effect: {path} {_WHY_UNUSED[option]}. Leave it out."
                )
        if not self.num_confident:
            threshold = MIN_SCORE if self.options.min_score is None else self.options.min_score
            raise UserError(f"No box of {path} scores {threshold:g} or more. Lower min_score=.")
        if any(len(b.frame) for b in inputs) and not any(b.is_person.any() for b in inputs):
            ignore = f" If all are, add {self.section}.category=none."
            raise UserError(
                f"No box of {path} is a person. Say which categories are people: "
                f"person=NAME,NAME.{ignore if 'columns' in self.used else ''}"
            )
