"""The fixed shape that a run gives to records, and which datasets fit it."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float32, Int32

from jaxsocial.config.schema import MAX_FRAMES, DataConfig
from jaxsocial.data.records import Index, LabelGroup, Level, Scene, Schema
from jaxsocial.errors import UserError, unknown
from jaxsocial.runtime.progress import log

# Extraction settings that change what a feature means, and not only how many there are.
_FEATURE_SETTINGS = ("backbone", "box_backbone", "backbone_size", "crop_size", "stage", "bands")
_VIEW_SETTINGS = ("clip", "backbone", "size")
_VIEW_TABLES = ("attributes", "columns")  # how the names begin of those that say what a column is


@dataclass(frozen=True)
class BatchSpec:
    frames: int
    people: int  # slots a frame; people come first
    objects: int
    schema: Schema  # with the run's label groups alone
    pairs: int = 0  # a frame

    @classmethod
    def of(
        cls,
        config: DataConfig,
        schema: Schema,
        index: Index,
        levels: tuple[Level, ...] = ("clip",),
        pixels: bool = False,
        features: bool = True,
    ) -> "BatchSpec":
        """For a model that learns labels of these `levels`, and reads `pixels` or `features`."""
        if pixels and not schema.image_size:
            raise UserError(
                "Training a backbone needs the frames, which this dataset lacks. Prepare it with "
                "keep_frames=true."
            )
        schema = replace(schema, labels=_learned(config, schema, levels))
        if schema.is_views:
            return cls(0, 0, 0, schema)
        if pixels or not features:  # they would go stale under a backbone
            schema = replace(schema, box_width=0, frame_width=0, pair_width=0)
        if not pixels:
            schema = replace(schema, image_size=None)
        if not schema.groups("pair"):
            schema = replace(schema, pair_width=0)
        if config.mirror and schema.box_width and any(g.mirrored for g in schema.labels.values()):
            raise UserError(
                "data.mirror swaps left and right labels, but cannot mirror stored features. Set "
                "data.mirror=false, or prepare the dataset with pixels=false."
            )
        spec = cls(
            frames=config.frames or min(_usual_most(index.frames), MAX_FRAMES),
            people=config.people or 1,
            objects=_slots("objects", index.objects) if config.objects is None else config.objects,
            schema=schema,
        )
        if spec.labels_people and (config.people or np.inf) < index.people.max():
            raise UserError(
                f"data.people={config.people} would drop labelled people: a frame has up to "
                f"{index.people.max()}. Leave it unset."
            )
        if spec.labels_people or config.people:
            return spec.widened(index.people.max(), index.frame_pairs.max())
        return replace(spec, people=max(_slots("people", index.people), 1))

    @property
    def labels_people(self) -> bool:
        return any(group.level != "clip" for group in self.schema.labels.values())

    @property
    def shows_tracks(self) -> bool:
        """Whether the model sees tracks. One that learned without any would misread them."""
        return (self.schema.extraction or {}).get("tracked", True)

    def widened(self, people: int, pairs: int) -> "BatchSpec":
        """With room for so many people and pairs in a frame, if the run gives each an answer."""
        if not self.labels_people:
            return self
        pairs = max(self.pairs, int(pairs), 1) if self.schema.groups("pair") else 0
        return replace(self, people=max(self.people, int(people)), pairs=pairs)

    @property
    def slots(self) -> int:
        return self.people + self.objects

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "schema": self.schema.to_json()}

    @classmethod
    def from_json(
        cls, stored: dict[str, Any], tables: dict[str, np.ndarray] | None = None
    ) -> "BatchSpec":
        return cls(**{**stored, "schema": Schema.from_json(stored["schema"], tables)})

    def arrange(
        self, frames: int, frame: np.ndarray, is_person: np.ndarray, score: np.ndarray
    ) -> Int32[np.ndarray, "frames slots"]:
        """The box in each slot of each frame, or -1. The most confident boxes get slots."""
        order = np.lexsort((-score, ~is_person, frame))
        frame, is_person = frame[order], is_person[order]
        run = 2 * frame + ~is_person
        rank = np.arange(len(order)) - np.searchsorted(run, run)
        kept = rank < np.where(is_person, self.people, self.objects)
        slots = np.full((frames, self.slots), -1, np.int32)
        slots[frame[kept], (rank + ~is_person * self.people)[kept]] = order[kept]
        return slots

    def size_of(self, scene: Scene) -> tuple[int, int]:
        """Returns the picture's size as the model sees it.

        A run that learned without the sizes of pictures must not be told them now.
        """
        return scene.size if self.schema.sized else extent(scene.boxes)

    def class_numbers(self, source: Schema) -> dict[str, Int32[np.ndarray, " classes"]]:
        """For each label group, the run's number of each of the `source`'s classes."""
        return {
            name: renumbered(source.labels[name].names, group.names)
            for name, group in self.schema.labels.items()
        }

    def check_features(self, where: object, box_width: int, frame_width: int) -> None:
        for kind, own, other in (
            ("box", self.schema.box_width, box_width),
            ("frame", self.schema.frame_width, frame_width),
        ):
            if own and own != other:
                raise UserError(
                    f"{where} does not fit the run: it has {other} {kind} features, and the run "
                    f"was trained on {own}. Prepare it as the run's dataset was prepared."
                )

    def check_dataset(self, where: object, other: Schema) -> None:
        """Refuses a dataset whose features or labels mean something else than the run's."""
        if other.is_views != self.schema.is_views:
            raise UserError(f"{where} does not fit the run: one holds scenes, the other views.")
        if self.schema.sized and not other.sized:
            raise UserError(f"{where} does not fit the run: it lacks the sizes of its pictures.")
        self.check_features(where, other.box_width, other.frame_width)
        for what, needed, given in (
            ("pair features", self.schema.pair_width, other.pair_width),
            ("frames of size", self.schema.image_size, other.image_size),
            *((f"view '{k}' of", v, other.views.get(k, v)) for k, v in self.schema.views.items()),
        ):
            if needed and needed != given:
                raise UserError(
                    f"{where} does not fit the run, which needs {what} {needed} and not {given}. "
                    "Prepare it as the run's dataset was prepared."
                )
        ours, theirs = self.schema.extraction or {}, other.extraction or {}
        keys = _VIEW_SETTINGS if other.views else _FEATURE_SETTINGS * bool(self.schema.box_width)
        for key in keys if ours and theirs else ():
            if not _is_same_setting(ours.get(key), theirs.get(key)):
                raise UserError(
                    f"{where} does not fit the run: it was prepared with {key}={theirs.get(key)}. "
                    f"Prepare it with {key}={ours.get(key)}."
                )
        for name in other.tables.keys() & self.schema.tables.keys():
            tables = self.schema.tables[name], other.tables[name]
            if name.startswith(_VIEW_TABLES) and not np.array_equal(*tables):
                raise UserError(
                    f"{where} does not fit the run: its views hold other columns, or the same in "
                    "another order. Prepare it alike, or give its file to 'jaxsocial predict'."
                )
        for name, group in self.schema.labels.items():
            if name not in other.labels:
                raise UserError(
                    f"{where} does not fit the run: it has no label group '{name}', only: "
                    f"{', '.join(other.labels) or 'none'}."
                )
            _check_group(f"{where} does not fit the run", name, group, other.labels[name])


def extent(boxes: Float32[np.ndarray, "boxes 4"]) -> tuple[int, int]:
    """Returns the width and height of the smallest picture that holds the boxes."""
    corners = boxes[:, 2:]
    width, height = np.ceil(corners.max(0, where=np.isfinite(corners), initial=1)).tolist()
    return int(width), int(height)


def _is_same_setting(a: object, b: object) -> bool:
    """Returns whether two settings agree. A hub name without a revision fits any revision."""
    if isinstance(a, str) and isinstance(b, str) and not os.path.isabs(a):
        return a == b or a == b.partition("@")[0] or b == a.partition("@")[0]
    return a == b


def renumbered(names: Collection[str], known: Collection[str]) -> Int32[np.ndarray, " names"]:
    """The place of each of `names` among those `known`, or -1. A last entry keeps -1 at -1."""
    places = {name: place for place, name in enumerate(known)}
    return np.array([*(places.get(name, -1) for name in names), -1], np.int32)


def _learned(
    config: DataConfig, schema: Schema, levels: tuple[Level, ...]
) -> dict[str, LabelGroup]:
    learnable = {name: group for name, group in schema.labels.items() if group.level in levels}
    kinds = f"The model learns labels for each {' or '.join(levels)}"
    for name in config.labels or ():
        if name not in schema.labels:
            raise unknown("label group", name, schema.labels, "data.labels")
        if name not in learnable:
            raise UserError(f"{kinds}, and '{name}' labels each {schema.labels[name].level}.")
    if not schema.labels:
        raise UserError("The dataset has no labels to learn. Prepare it with labels.")
    if not learnable:
        raise UserError(f"{kinds}, and the dataset has none. Choose another model or dataset.")
    return {name: learnable[name] for name in config.labels or learnable}


def _check_group(where: str, name: str, own: LabelGroup, other: LabelGroup) -> None:
    for label in sorted(set(other.names) - set(own.names)):
        raise unknown(f"'{name}' label", label, own.names, where)
    if other.level != own.level:
        raise UserError(f"{where}: '{name}' labels each {other.level}, and not each {own.level}.")
    if other.multi and not own.multi:
        raise UserError(f"{where}: its clips have several '{name}' labels, and the run gives one.")


def _usual_most(counts: Int32[np.ndarray, " records"]) -> int:
    """The largest count, outliers aside: one huge clip must not set every clip's padding."""
    usual = np.quantile(counts, 0.95, method="lower")
    return int(counts[counts <= max(4 * usual, 16)].max())


def _slots(kind: str, counts: Int32[np.ndarray, " records"]) -> int:
    slots = _usual_most(counts)
    if crowded := int((counts > slots).sum()):
        log.warning(
            f"{crowded} clips have far more {kind} in a frame than the rest, and keep the {slots} "
            f"most confident. Set data.{kind}={counts.max()} to keep all."
        )
    return slots
