"""A scene's boxes as the model saw them, and who is in each."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxsocial.data.records import Scene
from jaxsocial.prediction.answers import identify, members
from jaxsocial.prediction.scorer import Answered
from jaxsocial.prediction.text import ranked

Boxes = Float[np.ndarray, "slots 4"]  # in fractions of the frame
Pair = dict[str, Any]  # of an answer


class Stage:
    def __init__(self, answered: Answered) -> None:
        assert isinstance(answered.record, Scene) and answered.source_frames is not None
        self.row, self.mask = answered.row, answered.row["mask"]
        self.people, self.size = answered.spec.people, answered.record.size
        self.source_frames = answered.source_frames
        self.ids, self.key = identify(self.row, answered.spec)
        self.boxes = self.row["boxes"] / np.array(self.size * 2)
        distinct, first = np.unique(self.source_frames, return_index=True)
        self.frames = first[distinct >= 0]  # a resampled clip repeats some
        scored = (own for own in answered.answer.get("people", ()) if own.get("scores"))
        self.labels = {own["id"]: ranked(own["scores"])[0][0] for own in scored}

    def people_in(self, frame: int) -> Int[np.ndarray, " people"]:
        """Their slots, in the order of their ids."""
        slots = np.flatnonzero(self.mask[frame, : self.people])
        return slots[np.argsort(self.ids[frame, slots], kind="stable")]

    def groups_in(self, frame: int, name: str) -> list[list[int]]:
        """The slots of each group of two or more."""
        slots = np.where(self.mask[frame, : self.people], np.arange(self.people), -1)
        groups = members(self.row["outputs"]["groups"][name][frame], slots)
        return [group for group in groups if len(group) > 1]

    def foremost(self, frame: int, pairs: Iterable[Pair]) -> list[Pair]:
        """Those of the pairs that are in view, by the size of their smaller person."""
        areas = (self.boxes[frame, :, 2:] - self.boxes[frame, :, :2]).prod(-1)
        area = {self.ids[frame, slot]: areas[slot] for slot in self.people_in(frame)}
        in_view = (pair for pair in pairs if area.keys() >= {*pair["people"]})
        return sorted(in_view, key=lambda pair: -min(map(area.__getitem__, pair["people"])))

    def name(self, frame: int, slot: int) -> str:
        if slot >= self.people:
            return f"object {slot - self.people}"
        return str(self.ids[frame, slot]) if self.ids[frame, slot] >= 0 else "?"

    def between(self, source_frame: int) -> tuple[int, Boxes]:
        """The nearest frame that the model saw, with its boxes moved along their tracks."""
        seen = self.source_frames[self.frames]
        place = float(np.interp(source_frame, seen, np.arange(len(seen))))
        step = place - round(place)
        near, far = self.frames[[round(place), round(place) + int(np.sign(step))]]
        boxes, track = self.boxes[near].copy(), self.row["track"]
        same = (track[near, :, None] == track[far]) & self.mask[far] & (track[far] >= 0)
        own, other = np.nonzero(same)
        boxes[own] += abs(step) * (self.boxes[far, other] - boxes[own])
        return int(near), boxes
