"""What is drawn on a frame, as shapes and tags that a page or a video can then paint."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsocial.models.figures import Edges, Weights
from jaxsocial.prediction.render.scene_view import Boxes, Pair, SceneView
from jaxsocial.prediction.text import ranked

COLORS = ("#38bdf8", "#f472b6", "#4ade80", "#a78bfa", "#fb923c", "#5eead4", "#d9f99d", "#f87171")
PLAIN, GLOW = "#f1f5f9", "#fbbf24"
MAX_EDGES, MAX_GLOWING, MAX_PAIRS = 24, 4, 4
TAG_SIZE = (0.25, 0.04)  # roughly, in fractions of the frame
MAX_NAMED = 16  # in a larger crowd, tags hold numbers alone


class Shape(NamedTuple):
    """A line or a polygon, in fractions of the frame."""

    points: Float[np.ndarray, "points 2"]
    color: str
    width: float  # in pixels of a picture 640 wide
    opacity: float = 1.0
    fill: float = 0.0


class Tag(NamedTuple):
    """A number and a label on a coloured plate, at a point in fractions of the frame."""

    x: float
    y: float
    color: str
    number: str
    label: str = ""  # in any script
    anchor: str = "above"  # where it stands to the point: above, below or middle


class PeopleLayer(NamedTuple):
    """A layer of people's boxes and ids."""

    named: bool = False  # with each one's best label
    only: Sequence[int] | None = None


class NodesLayer(NamedTuple):
    """A layer of people's ids at their centres, where edges end."""


class GroupsLayer(NamedTuple):
    """A layer of outlines around one kind of an answer's `groups`."""

    title: str
    note: str = "An outline runs through the members of a group."


class PairsLayer(NamedTuple):
    """A layer of lines between some of an answer's `pairs`."""

    pairs: Sequence[Pair]


Layer = PeopleLayer | NodesLayer | Edges | Weights | GroupsLayer | PairsLayer
Mark = Shape | Tag


def color_of(number: int) -> str:
    """Returns the colour of a person or group."""
    return COLORS[number % len(COLORS)]


def marks_of(
    view: SceneView, frame: int, layers: Sequence[Layer], boxes: Boxes | None = None
) -> list[Mark]:
    """Returns the marks of the layers on one frame. `boxes` replace the frame's own."""
    boxes = (view.boxes[frame] if boxes is None else boxes).clip(0, 1)
    return [mark for layer in layers for mark in _DRAW[type(layer)](view, layer, frame, boxes)]


def _people(view: SceneView, layer: PeopleLayer, frame: int, boxes: Boxes) -> Iterator[Mark]:
    slots = view.people_in(frame)
    labels = view.labels if layer.named and len(slots) <= MAX_NAMED else {}
    width = 1.5 if len(slots) > 8 else 2
    for slot, person in zip(slots, view.ids[frame, slots].tolist(), strict=True):
        if layer.only is None or person in layer.only:
            color = color_of(person if person >= 0 else slot)
            yield Shape(_corners(boxes[slot]), color, 3 if layer.only else width)
            if person >= 0:
                yield Tag(
                    boxes[slot, 0], boxes[slot, 1], color, str(person), labels.get(person, "")
                )


def _nodes(view: SceneView, layer: NodesLayer, frame: int, boxes: Boxes) -> Iterator[Mark]:
    for slot in view.people_in(frame):
        color, (x, y) = color_of(view.ids[frame, slot]), _centres(boxes)[slot]
        yield Shape(_corners(boxes[slot]), color, 1, 0.4)
        yield Tag(x, y, color, view.name(frame, slot), anchor="middle")


def _edges(view: SceneView, layer: Edges, frame: int, boxes: Boxes) -> Iterator[Mark]:
    weights = np.asarray(layer.weights[frame], float)
    present = view.mask[frame, : len(weights)]
    weights = np.where(present & present[:, None], np.triu(np.maximum(weights, weights.T), 1), 0)
    centres, linked = _centres(boxes), np.argwhere(weights > 0.01)
    linked = linked[np.argsort(-weights[*linked.T], kind="stable")[:MAX_EDGES]]
    for a, b in linked:
        weight, thin = min(weights[a, b], 1), 1 if b < view.people else 0.6
        yield Shape(centres[[a, b]], PLAIN, thin * (0.5 + 1.7 * weight), 0.25 + 0.65 * weight)
    for slot in np.unique(linked):
        if slot >= view.people:
            yield Shape(_corners(boxes[slot]), PLAIN, 1, 0.6)
        yield Shape(_around(centres[[slot]], 0.005, view), PLAIN, 1, fill=1)


def _weights(view: SceneView, layer: Weights, frame: int, boxes: Boxes) -> Iterator[Mark]:
    weights = np.asarray(layer.weights[frame], float)
    weights = np.where(view.mask[frame, : len(weights)], weights.clip(0, 1), 0)
    for slot in np.argsort(-weights, kind="stable")[:MAX_GLOWING][::-1]:
        if weight := weights[slot]:
            outline, area = _corners(boxes[slot]), (boxes[slot, 2:] - boxes[slot, :2]).prod()
            fill = weight * (0.25 if area < 0.1 else 0.08)  # a large one would tint the picture
            yield Shape(outline, GLOW, 0.5 + 1.5 * weight, 0.4 + 0.6 * weight, fill)
            yield Tag(boxes[slot, 0], boxes[slot, 3], GLOW, f"{weight:.2f}")


def _groups(view: SceneView, layer: GroupsLayer, frame: int, boxes: Boxes) -> Iterator[Mark]:
    for number, slots in enumerate(view.groups_in(frame, layer.title)):
        outline = _around(_centres(boxes[slots]), 0.016 + 0.003 * (number % 4), view)
        yield Shape(outline, color_of(number), 1.5, 1, 0.5 / len(slots))


def _pairs(view: SceneView, layer: PairsLayer, frame: int, boxes: Boxes) -> Iterator[Mark]:
    slots = {person: slot for slot, person in enumerate(view.ids[frame].tolist())}
    pairs = view.largest_pairs(frame, layer.pairs)[:MAX_PAIRS]
    taken = np.zeros((0, 2))
    for number, pair in enumerate(pairs):
        two = boxes[[slots[person] for person in pair["people"]]]
        # Each line has its own height, as people in a row would otherwise share one.
        down = 0.3 + 0.7 * (number + 0.5) / len(pairs)
        ends = two[:, :2] + (two[:, 2:] - two[:, :2]) * (0.5, down)
        yield Shape(ends, PLAIN, 2, 0.9)
        for end, person in zip(ends, pair["people"], strict=True):
            yield Shape(_around(end[None], 0.008, view), color_of(person), 1, fill=1)
        spots = ends[0] + np.array([[0.5], [0.3], [0.7], [0.15]]) * (ends[1] - ends[0])
        is_free = (abs(spots[:, None] - taken) > TAG_SIZE).any(-1).all(-1)
        (label, score), (x, y) = ranked(pair["scores"])[0], spots[is_free.argmax()]
        taken = np.append(taken, [(x, y)], axis=0)
        yield Tag(x, y, PLAIN, f"{score:.0%}", label, "middle")


_DRAW: dict[type, Callable[..., Iterator[Mark]]] = {
    PeopleLayer: _people,
    NodesLayer: _nodes,
    Edges: _edges,
    Weights: _weights,
    GroupsLayer: _groups,
    PairsLayer: _pairs,
}
_TURN = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_DIRECTIONS = np.stack([np.cos(_TURN), np.sin(_TURN)], -1)


def _around(points: np.ndarray, margin: float, view: SceneView) -> np.ndarray:
    """Returns the outline around points. `margin` is a fraction of the frame's longer side."""
    outermost = points[(points * view.size @ _DIRECTIONS.T).argmax(0)]
    return outermost + _DIRECTIONS * margin * max(view.size) / view.size


def _centres(boxes: Boxes) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def _corners(box: np.ndarray) -> np.ndarray:
    return box[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)
