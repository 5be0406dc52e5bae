"""The padded shape of a run's batches, and the checks that a dataset fits it."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Int32

from jaxsocial.config.schema import MAX_FRAMES, DataConfig
from jaxsocial.data.records import (
    Index,
    LabelGroup,
    Level,
    Scene,
    Schema,
    extent,
    rank_within_group,
)
from jaxsocial.errors import UserError, unknown
from jaxsocial.runtime.progress import log

# Extraction settings that change what a feature means, and not only how many there are.
_FEATURE_SETTINGS = ("backbone", "box_backbone", "backbone_size", "crop_size", "stage", "bands")
_VIEW_SETTINGS = ("clip", "backbone", "size")
_VIEW_TABLES = ("attributes", "columns")  # name prefixes of the tables that describe columns


@dataclass(frozen=True)
class BatchSpec:
    """The fixed shape that a run pads or cuts every record to, with the schema that it reads.

    A *slot* holds one box of a frame. For `Views` records, all counts are 0.
    """

    frames: int
    people: int  # slots in a frame; people come first
    objects: int
    schema: Schema  # with the run's label groups alone
    pairs: int = 0  # in a frame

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
        """Returns the spec of a new run. Sizes that `config` leaves open follow the dataset.

        Args:
            config: the run's `data` section.
            schema: the dataset's schema.
            index: the dataset's index.
            levels: what the model can label: clips, people or pairs.
            pixels: whether the model reads encoded frames.
            features: whether the model reads stored features.
        """
        if pixels and not schema.image_size:
            raise UserError(
                "Training a backbone needs the frames, which this dataset lacks. Prepare it with "
                "keep_frames=true."
            )
        schema = replace(schema, labels=_learned_groups(config, schema, levels))
        if schema.is_views:
            return cls(0, 0, 0, schema)
        if pixels or not features:  # they would go stale under a backbone
            schema = replace(schema, box_width=0, frame_width=0, pair_width=0)
        if not pixels:
            schema = replace(schema, image_size=None)
        if not schema.groups("pair"):
            schema = replace(schema, pair_width=0)
        has_features = schema.box_width or schema.frame_width or schema.pair_width
        if config.mirror and has_features and any(g.mirrored for g in schema.labels.values()):
            raise UserError(
                "data.mirror swaps left and right labels, but cannot mirror stored features. Set "
                "data.mirror=false, or prepare the dataset from boxes alone (pixels=false)."
            )
        spec = cls(
            frames=config.frames or min(_max_without_outliers(index.frames), MAX_FRAMES),
            people=config.people or 1,
            objects=_slot_count("objects", index.objects)
            if config.objects is None
            else config.objects,
            schema=schema,
        )
        if spec.labels_people and (config.people or np.inf) < index.people.max():
            raise UserError(
                f"data.people={config.people} would drop labelled people: a frame has up to "
                f"{index.people.max()}. Leave it unset, or leave their labels out of data.labels."
            )
        if spec.labels_people or config.people:
            return spec.widened(index.people.max(), index.frame_pairs.max())
        return replace(spec, people=max(_slot_count("people", index.people), 1))

    @property
    def labels_people(self) -> bool:
        """Whether any label group labels each person or each pair."""
        return any(group.level != "clip" for group in self.schema.labels.values())

    @property
    def shows_tracks(self) -> bool:
        """Whether the model sees tracks. One that learned without any would misread them."""
        return (self.schema.extraction or {}).get("tracked", True)

    def widened(self, people: int | np.integer, pairs: int | np.integer) -> "BatchSpec":
        """Returns a spec with room for this many people and pairs in a frame.

        A run that labels only whole clips keeps its spec, since it need not answer for everyone.
        """
        if not self.labels_people:
            return self
        pairs = max(self.pairs, int(pairs), 1) if self.schema.groups("pair") else 0
        return replace(self, people=max(self.people, int(people)), pairs=pairs)

    @property
    def slots(self) -> int:
        """The number of boxes in a padded frame."""
        return self.people + self.objects

    def to_json(self) -> dict[str, Any]:
        """Returns the spec in JSON's types, without the schema's tables."""
        return {**vars(self), "schema": self.schema.to_json()}

    @classmethod
    def from_json(
        cls, stored: dict[str, Any], tables: dict[str, np.ndarray] | None = None
    ) -> "BatchSpec":
        """Returns the spec that `to_json` described, with the schema's `tables`."""
        return cls(**{**stored, "schema": Schema.from_json(stored["schema"], tables)})

    def arrange(
        self,
        frames: int | np.integer,
        frame: Int[np.ndarray, " boxes"],
        is_person: Bool[np.ndarray, " boxes"],
        score: Float[np.ndarray, " boxes"],
    ) -> Int32[np.ndarray, "frames slots"]:
        """Returns the index of the box in each slot of each frame, or -1 for an empty slot.

        Where a frame has more people or objects than slots, the most confident are kept.
        """
        order = np.lexsort((-score, ~is_person, frame))
        frame, is_person = frame[order], is_person[order]
        # The people of a frame are one group, and its objects are the next.
        rank = rank_within_group(2 * frame + ~is_person)
        kept = rank < np.where(is_person, self.people, self.objects)
        slot = np.where(is_person, rank, self.people + rank)
        box_in_slot = np.full((frames, self.slots), -1, np.int32)
        box_in_slot[frame[kept], slot[kept]] = order[kept]
        return box_in_slot

    def size_of(self, scene: Scene) -> tuple[int, int]:
        """Returns the picture's size as the model sees it.

        A run that learned without the sizes of pictures must not be told them now.
        """
        return scene.size if self.schema.sized else extent(scene.boxes)

    def class_numbers(self, source: Schema) -> dict[str, Int32[np.ndarray, " _"]]:
        """Returns, for each label group, the run's number of each class of `source`."""
        return {
            name: renumbered(source.labels[name].names, group.names)
            for name, group in self.schema.labels.items()
        }

    def check_features(self, where: object, box_width: int, frame_width: int) -> None:
        """Refuses the input called `where` if its features differ in width from the run's."""
        for kind, expected, actual in (
            ("box", self.schema.box_width, box_width),
            ("frame", self.schema.frame_width, frame_width),
        ):
            if expected and expected != actual:
                raise UserError(
                    f"{where} does not fit the run: it has {actual} {kind} features, and the run "
                    f"was trained on {expected}. Prepare it as the run's dataset was prepared."
                )

    def check_dataset(self, where: object, other: Schema) -> None:
        """Refuses a dataset whose features or labels mean something else than the run's."""
        if other.is_views != self.schema.is_views:
            raise UserError(f"{where} does not fit the run: one holds scenes, the other views.")
        if self.schema.sized and not other.sized:
            raise UserError(f"{where} does not fit the run: it lacks the sizes of its pictures.")
        self.check_features(where, other.box_width, other.frame_width)
        for what, needed, actual in (
            ("pair features", self.schema.pair_width, other.pair_width),
            ("frames of size", self.schema.image_size, other.image_size),
            *((f"view '{k}' of", v, other.views.get(k, v)) for k, v in self.schema.views.items()),
        ):
            if needed and needed != actual:
                raise UserError(
                    f"{where} does not fit the run, which needs {what} {needed} and not {actual}. "
                    "Prepare it as the run's dataset was prepared."
                )
        if other.views:
            _check_extraction(where, _VIEW_SETTINGS, self.schema, other)
        elif self.schema.box_width:
            _check_extraction(where, _FEATURE_SETTINGS, self.schema, other)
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


def _check_extraction(where: object, keys: Collection[str], run: Schema, dataset: Schema) -> None:
    if not (run.extraction and dataset.extraction):
        return
    for key in keys:
        expected, actual = run.extraction.get(key), dataset.extraction.get(key)
        if not _is_same_setting(expected, actual):
            raise UserError(
                f"{where} does not fit the run: it was prepared with {key}={actual}. "
                f"Prepare it with {key}={expected}."
            )


def _is_same_setting(a: object, b: object) -> bool:
    """Returns whether two settings agree. A hub name without a revision fits any revision."""
    if isinstance(a, str) and isinstance(b, str) and not os.path.isabs(a):
        return a == b or a == b.partition("@")[0] or b == a.partition("@")[0]
    return a == b


def renumbered(names: Collection[str], known: Collection[str]) -> Int32[np.ndarray, " names"]:
    """Returns the index of each of `names` in `known`, or -1 for an unknown name.

    The result has an extra last entry of -1, so that looking up -1 ("none") gives -1 again.
    """
    indices = {name: index for index, name in enumerate(known)}
    return np.array([*(indices.get(name, -1) for name in names), -1], np.int32)


def _learned_groups(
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


def _check_group(where: str, name: str, expected: LabelGroup, actual: LabelGroup) -> None:
    if extra := set(actual.names) - set(expected.names):
        raise unknown(f"'{name}' label", min(extra), expected.names, where)
    if actual.level != expected.level:
        raise UserError(
            f"{where}: '{name}' labels each {actual.level}, and not each {expected.level}."
        )
    if actual.multi and not expected.multi:
        raise UserError(f"{where}: its clips have several '{name}' labels, and the run gives one.")


def _max_without_outliers(counts: Int32[np.ndarray, " records"]) -> int:
    """Returns the largest ordinary count: one huge clip must not set every clip's padding."""
    usual = np.quantile(counts, 0.95, method="lower")
    return int(counts[counts <= max(4 * usual, 16)].max())


def _slot_count(kind: str, counts: Int32[np.ndarray, " records"]) -> int:
    slots = _max_without_outliers(counts)
    if crowded := int((counts > slots).sum()):
        log.warning(
            f"{crowded} clips have far more {kind} in a frame than the rest, and keep the {slots} "
            f"most confident. Set data.{kind}={counts.max()} to keep all."
        )
    return slots
