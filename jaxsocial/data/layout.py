"""The fixed shape that a run gives to scenes, and how one scene is laid out in it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Int32

from jaxsocial.data.config import MOST_FRAMES, DataConfig
from jaxsocial.data.records import Index, LabelGroup, Scene, Schema
from jaxsocial.errors import UserError, unknown
from jaxsocial.progress import log

# Extraction settings that change what a feature means, and not only how many there are.
_FEATURE_SETTINGS = ("backbone", "box_backbone", "backbone_size", "crop_size", "stage", "bands")


@dataclass(frozen=True)
class Layout:
    frames: int
    people: int  # slots a frame; people come first
    objects: int
    schema: Schema  # with the run's label groups alone

    @classmethod
    def of(cls, config: DataConfig, schema: Schema, index: Index) -> "Layout":
        for name in config.labels or ():
            if name not in schema.labels:
                raise unknown("label group", name, schema.labels, "data.labels")
        labels = {name: schema.labels[name] for name in config.labels or schema.labels}
        if not labels:
            raise UserError("The dataset has no labels to learn. Prepare it with labels.")
        return cls(
            frames=config.frames or min(_usual_most(index.frames), MOST_FRAMES),
            people=config.people or max(_slots("people", index.people), 1),
            objects=_slots("objects", index.objects) if config.objects is None else config.objects,
            schema=replace(schema, labels=labels),
        )

    @property
    def slots(self) -> int:
        return self.people + self.objects

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "schema": self.schema.to_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Layout":
        return cls(**{**stored, "schema": Schema.from_json(stored["schema"])})

    def arrange(self, scene: Scene) -> Int32[np.ndarray, "frames slots"]:
        """The box in each slot of each stored frame, or -1. The most confident boxes get slots."""
        return self.arrange_boxes(scene.num_frames, scene.frame, scene.is_person, scene.score)

    def arrange_boxes(
        self, frames: int, frame: np.ndarray, is_person: np.ndarray, score: np.ndarray
    ) -> Int32[np.ndarray, "frames slots"]:
        order = np.lexsort((-score, ~is_person, frame))
        frame, is_person = frame[order], is_person[order]
        run = 2 * frame + ~is_person
        rank = np.arange(len(order)) - np.searchsorted(run, run)
        kept = rank < np.where(is_person, self.people, self.objects)
        slots = np.full((frames, self.slots), -1, np.int32)
        slots[frame[kept], (rank + ~is_person * self.people)[kept]] = order[kept]
        return slots

    def labels_of(
        self, scene: Scene, source: Schema
    ) -> tuple[dict[str, Bool[np.ndarray, " classes"]], dict[str, Bool[np.ndarray, ""]]]:
        """A scene's labels in the run's order of classes, and which groups it has."""
        labels = {}
        for name, group in self.schema.labels.items():
            if name not in scene.labels:
                labels[name] = np.zeros(len(group.names), bool)
            elif source.labels[name].names == group.names:
                labels[name] = scene.labels[name]
            else:
                true = np.asarray(source.labels[name].names)[scene.labels[name]]
                labels[name] = np.isin(group.names, true)
        return labels, {name: np.array(name in scene.labels) for name in labels}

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
        self.check_features(where, other.box_width, other.frame_width)
        ours, theirs = self.schema.extraction or {}, other.extraction or {}
        for key in _FEATURE_SETTINGS if ours and theirs and self.schema.box_width else ():
            if ours[key] != theirs[key]:
                raise UserError(
                    f"{where} does not fit the run: it was prepared with {key}={theirs[key]}. "
                    f"Prepare it with {key}={ours[key]}."
                )
        for name, group in self.schema.labels.items():
            if name not in other.labels:
                raise UserError(
                    f"{where} does not fit the run: it has no label group '{name}', only: "
                    f"{', '.join(other.labels) or 'none'}."
                )
            _check_group(f"{where} does not fit the run", name, group, other.labels[name])


def _check_group(where: str, name: str, own: LabelGroup, other: LabelGroup) -> None:
    for label in other.names:
        if label not in own.names:
            raise unknown(f"'{name}' label", label, own.names, where)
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
