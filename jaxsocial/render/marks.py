"""What is drawn on a frame, as shapes and tags that a page or a video can then paint."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsocial.models.shown import Edges, Weights
from jaxsocial.prediction.scorer import Answered
from jaxsocial.prediction.text import ranked
from jaxsocial.training.answers import identify, members

PEOPLE = ("#38bdf8", "#f472b6", "#4ade80", "#a78bfa", "#fb923c", "#5eead4", "#d9f99d", "#f87171")
PLAIN, GLOW = "#f1f5f9", "#fbbf24"
MOST_GLOWING, MOST_PAIRS = 5, 6
MOST_NAMED = 16  # in a larger crowd, tags hold numbers alone
Boxes = Float[np.ndarray, "slots 4"]


class Shape(NamedTuple):
    """A line or a polygon, in fractions of the frame."""

    points: Float[np.ndarray, "points 2"]
    color: str
    width: float  # in pixels of a picture 640 wide
    opacity: float = 1.0
    fill: float = 0.0


class Tag(NamedTuple):
    x: float
    y: float
    color: str
    number: str
    label: str = ""  # in any script
    place: str = "above"  # of the point: above, inside or middle


class Groups(NamedTuple):
    """One of an answer's `groups`."""

    title: str
    note: str = "People within one outline form a group."


class Pairs(NamedTuple):
    """Some of an answer's `pairs`."""

    pairs: Sequence[dict[str, Any]]


Layer = Edges | Weights | Groups | Pairs
Mark = Shape | Tag


def color_of(person: int) -> str:
    return PEOPLE[person % len(PEOPLE)]


class Stage:
    """A scene's boxes as the model saw them."""

    def __init__(self, answered: Answered) -> None:
        self.answer, self.row, self.people = answered.answer, answered.row, answered.layout.people
        self.size: tuple[int, int] = answered.record.size  # type: ignore[union-attr]
        self.source_frames: np.ndarray = answered.source_frames  # type: ignore[assignment]
        self.ids, self.key = identify(self.row, answered.layout)
        self.boxes = self.row["boxes"] / np.array(self.size * 2)
        distinct, first = np.unique(self.source_frames, return_index=True)
        self.frames = first[distinct >= 0]  # a resampled clip repeats some
        people = [own for own in self.answer.get("people", ()) if own.get("scores")]
        named = people if self.row["mask"][self.key, : self.people].sum() <= MOST_NAMED else []
        self._labels = {own["id"]: ranked(own["scores"])[0][0] for own in named}

    def marks(
        self, frame: int, layers: Sequence[Layer], boxes: Boxes | None = None, named: bool = True
    ) -> list[Mark]:
        boxes = (self.boxes[frame] if boxes is None else boxes).clip(0, 1)
        draw: dict[type, Any] = {
            Edges: self._edges,
            Weights: self._weights,
            Groups: self._groups,
            Pairs: self._pairs,
        }
        marks = [mark for layer in layers for mark in draw[type(layer)](layer, frame, boxes)]
        focus = {n for own in layers if isinstance(own, Pairs) for n in _one_pair(own)}
        return [*marks, *self._people(frame, boxes, focus, named)]

    def between(self, source_frame: int) -> tuple[int, Boxes]:
        """The nearest frame that the model saw, with its boxes moved along their tracks."""
        seen = self.source_frames[self.frames]
        place = float(np.interp(source_frame, seen, np.arange(len(seen))))
        step = place - round(place)
        near, far = self.frames[[round(place), round(place) + int(np.sign(step))]]
        boxes, track, mask = self.boxes[near].copy(), self.row["track"], self.row["mask"]
        same = (track[near, :, None] == track[far]) & mask[far] & (track[far] >= 0)
        own, other = np.nonzero(same)
        boxes[own] += abs(step) * (self.boxes[far, other] - boxes[own])
        return int(near), boxes

    def order(self, frame: int, slot: int) -> float:
        """People by their ids, and then objects."""
        return self.ids[frame, slot] if slot < self.people else np.inf

    def name(self, frame: int, slot: int) -> str:
        if slot >= self.people:
            return f"object {slot - self.people}"
        return str(self.ids[frame, slot]) if self.ids[frame, slot] >= 0 else "?"

    def _people(self, frame: int, boxes: Boxes, focus: set[int], named: bool) -> Iterator[Mark]:
        for slot in np.flatnonzero(self.row["mask"][frame, : self.people]):
            person = int(self.ids[frame, slot])
            if focus and person not in focus:
                continue
            color = color_of(person if person >= 0 else slot)
            yield Shape(_corners(boxes[slot]), color, 2)
            if person >= 0:
                label = self._labels.get(person, "") if named else ""
                yield Tag(*boxes[slot, :2], color, str(person), label)

    def _edges(self, edges: Edges, frame: int, boxes: Boxes) -> Iterator[Mark]:
        weights = np.asarray(edges.weights[frame], float)
        present = self.row["mask"][frame, : len(weights)]
        weights = np.triu(np.maximum(weights, weights.T), 1) * present * present[:, None]
        centres, linked = _centres(boxes), np.argwhere(weights > 0.01)
        for a, b in linked:
            weight, thin = min(weights[a, b], 1), 1 if b < self.people else 0.6
            yield Shape(centres[[a, b]], PLAIN, thin * (0.8 + 1.4 * weight), 0.3 + 0.6 * weight)
        for slot in np.unique(linked):
            if slot >= self.people:
                yield Shape(_corners(boxes[slot]), PLAIN, 1, 0.7)
            yield Shape(self._around(centres[[slot]], 0.005), PLAIN, 1, fill=1)

    def _weights(self, layer: Weights, frame: int, boxes: Boxes) -> Iterator[Mark]:
        weights = np.asarray(layer.weights[frame], float)
        weights = weights.clip(0, 1) * self.row["mask"][frame, : len(weights)]
        for slot in np.argsort(-weights, kind="stable")[:MOST_GLOWING][::-1]:
            if weight := weights[slot]:
                outline = _corners(boxes[slot])
                yield Shape(outline, GLOW, 1 + 2 * weight, 0.4 + 0.6 * weight, 0.3 * weight)
                yield Tag(boxes[slot, 0], boxes[slot, 3], GLOW, f"{weight:.2f}")

    def _groups(self, layer: Groups, frame: int, boxes: Boxes) -> Iterator[Mark]:
        slots = np.where(self.row["mask"][frame, : self.people], np.arange(self.people), -1)
        for n, group in enumerate(
            members(self.row["outputs"]["groups"][layer.title][frame], slots)
        ):
            if len(group) > 1:
                outline = self._around(_centres(boxes[group]), 0.018 + 0.004 * (n % 3))
                yield Shape(
                    outline, color_of(max(self.ids[frame, group[0]], 0) + n), 1.5, 0.9, 0.22
                )

    def _pairs(self, layer: Pairs, frame: int, boxes: Boxes) -> Iterator[Mark]:
        slots = {person: slot for slot, person in enumerate(self.ids[frame].tolist())}
        pairs = [own for own in layer.pairs if slots.keys() >= {*own["people"]}]
        for n, pair in enumerate(sorted(pairs, key=_doubt)[:MOST_PAIRS]):
            ends = _centres(boxes[[slots[person] for person in pair["people"]]])
            ends[:, 1] += 0.07 * ((n + 1) // 2) * (-1) ** n  # people in a row would share one line
            ends = ends.clip(0.03, 0.97)
            yield Shape(ends, PLAIN, 2, 0.9)
            for end, person in zip(ends, pair["people"], strict=True):
                yield Shape(self._around(end[None], 0.008), color_of(person), 1, fill=1)
            label, score = ranked(pair["scores"])[0]
            yield Tag(*ends.mean(0), PLAIN, f"{score:.0%}", label, "middle")

    def _around(self, points: np.ndarray, margin: float) -> np.ndarray:
        """The outline around some points. `margin` is a fraction of the frame's longer side."""
        turn = np.linspace(0, 2 * np.pi, 24, endpoint=False)
        directions = np.stack([np.cos(turn), np.sin(turn)], -1)
        outermost = points[(points * self.size @ directions.T).argmax(0)]
        return outermost + directions * margin * max(self.size) / self.size


def _one_pair(layer: Pairs) -> list[int]:
    return layer.pairs[0]["people"] if len(layer.pairs) == 1 else []


def _doubt(pair: dict[str, Any]) -> float:
    return -max(pair["scores"].values())


def _centres(boxes: Boxes) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def _corners(box: np.ndarray) -> np.ndarray:
    return box[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)
