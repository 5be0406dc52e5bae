"""A scene's boxes as the model saw them, and who is in each."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxsocial.data.records import Scene
from jaxsocial.prediction.answers import identify, members
from jaxsocial.prediction.scorer import Scored
from jaxsocial.prediction.text import ranked

Boxes = Float[np.ndarray, "slots 4"]  # in fractions of the frame
Pair = dict[str, Any]  # of an answer


class SceneView:
    """A scored scene, with the id and best label of each person and the frame that shows most."""

    def __init__(self, scored: Scored) -> None:
        assert isinstance(scored.record, Scene) and scored.source_frames is not None
        self.row, self.mask = scored.row, scored.row["mask"]
        self.people, self.size = scored.spec.people, scored.record.size
        self.source_frames = scored.source_frames
        self.ids, self.key = identify(self.row, scored.spec)
        self.boxes = self.row["boxes"] / np.array(self.size * 2)
        distinct, first = np.unique(self.source_frames, return_index=True)
        self.frames = first[distinct >= 0]  # a resampled clip repeats some
        self.labels = {
            person["id"]: ranked(person["scores"])[0][0]
            for person in scored.answer.get("people", ())
            if person.get("scores")
        }

    def people_in(self, frame: int) -> Int[np.ndarray, " people"]:
        """Returns the slots of a frame's people, in the order of their ids."""
        slots = np.flatnonzero(self.mask[frame, : self.people])
        return slots[np.argsort(self.ids[frame, slots], kind="stable")]

    def groups_in(self, frame: int, name: str) -> list[list[int]]:
        """Returns the slots of each group of two or more, among the groups called `name`."""
        slots = np.where(self.mask[frame, : self.people], np.arange(self.people), -1)
        groups = members(self.row["outputs"]["groups"][name][frame], slots)
        return [group for group in groups if len(group) > 1]

    def largest_pairs(self, frame: int, pairs: Iterable[Pair]) -> list[Pair]:
        """Returns the pairs that are in view, by the size of their smaller person."""
        areas = (self.boxes[frame, :, 2:] - self.boxes[frame, :, :2]).prod(-1)
        area = {self.ids[frame, slot]: areas[slot] for slot in self.people_in(frame)}
        in_view = (pair for pair in pairs if area.keys() >= {*pair["people"]})
        return sorted(in_view, key=lambda pair: -min(map(area.__getitem__, pair["people"])))

    def name(self, frame: int, slot: int) -> str:
        """Returns what a figure calls the person or object in a slot."""
        if slot >= self.people:
            return f"object {slot - self.people}"
        return str(self.ids[frame, slot]) if self.ids[frame, slot] >= 0 else "?"

    def between(self, source_frame: int) -> tuple[int, Boxes]:
        """Returns the nearest frame that the model saw, with its boxes moved along tracks."""
        sampled = self.source_frames[self.frames]
        position = float(np.interp(source_frame, sampled, np.arange(len(sampled))))
        step = position - round(position)
        near, far = self.frames[[round(position), round(position) + int(np.sign(step))]]
        boxes, track = self.boxes[near].copy(), self.row["track"]
        same = (track[near, :, None] == track[far]) & self.mask[far] & (track[far] >= 0)
        slots, other = np.nonzero(same)
        boxes[slots] += abs(step) * (self.boxes[far, other] - boxes[slots])
        return int(near), boxes
