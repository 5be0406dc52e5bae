"""Lays out the figures of one answer as cards, ready for the page's template."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsocial.models.figures import Bars, Edges, Figure, Graph, Matrix, Weights
from jaxsocial.prediction.render.marks import (
    GroupsLayer,
    Layer,
    NodesLayer,
    PairsLayer,
    PeopleLayer,
    Shape,
    Tag,
    marks_of,
)
from jaxsocial.prediction.render.scene_view import SceneView
from jaxsocial.prediction.scorer import Scored
from jaxsocial.prediction.text import clock

MAX_FRAMES, MAX_PAIRS, MAX_CELLS = 3, 6, 24


class Backdrop(NamedTuple):
    """A frame with nothing drawn on it."""

    image: str | None  # relative to the page; None: a plain background
    seconds: float | None


class Picture(NamedTuple):
    """A frame with shapes and tags, which the page draws over it."""

    backdrop: Backdrop
    size: tuple[int, int]
    window: tuple[float, float, float]  # the corner and side of the part shown, in fractions
    is_dim: bool
    shapes: list[Shape]
    tags: list[Tag]
    caption: str
    legend: list[str]  # a group's members, for each colour in turn


class Card(NamedTuple):
    """A titled figure on the page."""

    kind: str  # the template's macro
    title: str
    note: str
    content: Any


def cards_of(
    scored: Scored,
    figures: Sequence[Figure],
    view: SceneView | None,
    backdrop: Callable[[int], Backdrop],
) -> list[Card]:
    """Returns the cards of an answer. For a scene, the first is its key frame with the answer."""
    cards = list(_pictures(scored, figures, view, functools.cache(backdrop))) if view else []
    for figure in figures:
        if isinstance(figure, Matrix):
            cards.append(Card("matrix", figure.title, figure.note, _matrix(figure, view)))
        elif isinstance(figure, Bars):
            largest = max((abs(value or 0) for value in figure.values.values()), default=0)
            cards.append(
                Card("bars", figure.title, figure.note, (figure.values.items(), max(largest, 1)))
            )
        elif isinstance(figure, Graph):
            cards.append(Card("graph", figure.title, figure.note, _graph(figure)))
    return [card for card in cards if card.content]


def _pictures(
    scored: Scored, figures: Sequence[Figure], view: SceneView, backdrop: Callable[[int], Backdrop]
) -> Iterator[Card]:
    picture = functools.partial(_picture, view, backdrop)
    pairs = {tuple(pair["people"]): pair for pair in scored.answer.get("pairs", ())}
    yield Card(
        "answer", "", "", picture(view.key, PairsLayer([*pairs.values()]), PeopleLayer(named=True))
    )
    whole = (f for f in figures if isinstance(f, Edges | Weights) and _pair_of(f) is None)
    for layer in (*map(GroupsLayer, scored.answer.get("groups", ())), *whole):
        title = f"Groups: {layer.title}" if isinstance(layer, GroupsLayer) else layer.title
        people = PeopleLayer() if isinstance(layer, Weights) else NodesLayer()
        pictures = [picture(frame, layer, people) for frame in _frames_to_show(view, layer)]
        yield Card("pictures", title, layer.note, pictures)

    layers = {}  # by the ids of the pair that each is for
    for figure in figures:
        if (
            isinstance(figure, Weights)
            and figure.pair is not None
            and figure.weights[view.key].any()
        ):
            slots = view.row["pairs"][view.key, figure.pair]
            layers[tuple(sorted(view.ids[view.key, slots].tolist()))] = figure
    explained = view.largest_pairs(view.key, (pairs[two] for two in pairs if two in layers))
    if chosen := [tuple(pair["people"]) for pair in explained[:MAX_PAIRS]]:
        strip = [
            (
                pairs[two],
                picture(view.key, layers[two], PairsLayer([pairs[two]]), PeopleLayer(only=two)),
            )
            for two in chosen
        ]
        title, note = layers[chosen[0]].title, layers[chosen[0]].note
        if len(chosen) < len(pairs):
            note += f" Of {len(pairs)} pairs, these are the largest in view."
        yield Card("pairs", title, note, strip)


def _picture(
    view: SceneView, backdrop: Callable[[int], Backdrop], frame: int, *layers: Layer
) -> Picture:
    """Returns a frame with its layers. A diagram zooms in on its people, and dims the frame."""
    number, marks = int(view.source_frames[frame]), marks_of(view, frame, layers)
    shapes = [mark for mark in marks if isinstance(mark, Shape)]
    is_diagram, corner, side = isinstance(layers[-1], NodesLayer), np.zeros(2), 1.0
    if is_diagram and shapes:
        points = np.concatenate([shape.points for shape in shapes])
        side = float(np.clip(1.15 * np.ptp(points, axis=0).max(), 0.4, 1))
        corner = ((points.min(0) + points.max(0) - side) / 2).clip(0, 1 - side)
    behind, first = backdrop(number), layers[0]
    when = f"frame {number}" if behind.seconds is None else clock(behind.seconds)
    groups = view.groups_in(frame, first.title) if isinstance(first, GroupsLayer) else []
    return Picture(
        behind,
        view.size,
        (corner[0], corner[1], side),
        is_diagram,
        shapes,
        [mark for mark in marks if isinstance(mark, Tag)],
        when if len(view.frames) > 1 else "",
        [", ".join(view.name(frame, slot) for slot in group) for group in groups],
    )


def _pair_of(layer: Edges | Weights) -> int | None:
    return layer.pair if isinstance(layer, Weights) else None


def _frames_to_show(view: SceneView, layer: GroupsLayer | Edges | Weights) -> list[int]:
    """Returns the frame with the most to show from each third of the clip, if there is any."""
    mask = view.mask
    if isinstance(layer, GroupsLayer):
        people = mask[:, : view.people].sum(1)
        content = np.where(people > 1, people, 0)
    elif isinstance(layer, Edges):
        present = mask[:, : layer.weights.shape[1]]
        others = present[:, None] & present[..., None] & ~np.eye(present.shape[1], dtype=bool)
        content = np.where(others, layer.weights, 0).sum((1, 2))
    else:
        content = np.where(mask[:, : layer.weights.shape[1]], layer.weights, 0).max(1)
    frames = []
    for part in np.array_split(view.frames, min(MAX_FRAMES, len(view.frames))):
        from_middle = abs(np.arange(len(part)) - len(part) // 2)
        frames.append(int(part[np.lexsort((from_middle, -content[part]))[0]]))
    return [frame for frame in frames if content[frame] > 0]


def _matrix(matrix: Matrix, view: SceneView | None) -> dict[str, Any] | None:
    values, rows, columns = np.asarray(matrix.values, float), matrix.rows, matrix.columns
    if rows is None and view:
        objects = view.people + np.flatnonzero(view.mask[view.key, view.people : len(values[0])])
        slots = np.concatenate([view.people_in(view.key), objects])
        values = values[view.key][np.ix_(slots, slots)]
        rows = [view.name(view.key, slot) for slot in slots]
    if values.size < 2 or rows is None:
        return None
    values = np.nan_to_num(values[:MAX_CELLS, :MAX_CELLS])
    return {
        "rows": rows[:MAX_CELLS],
        "columns": (columns or rows)[:MAX_CELLS],
        "values": values.tolist(),
        "scale": abs(values).max() or 1,
        "left_out": max(len(rows) - MAX_CELLS, 0),
    }


def _graph(graph: Graph) -> dict[str, Any] | None:
    """Returns a graph with each node at an x and y in 0..1."""
    kinds = list(dict.fromkeys(node.kind for node in graph.nodes))
    points = []
    for n, node in enumerate(graph.nodes):
        if len(kinds) == 2:
            column = [m for m, other in enumerate(graph.nodes) if other.kind == node.kind]
            x, y = (0.4, 0.6)[kinds.index(node.kind)], (column.index(n) + 0.5) / len(column)
        else:  # even steps in height keep the names apart
            half = math.ceil(len(graph.nodes) / 2)
            y = (n % half + 0.5) / half
            x = 0.5 + (-1 if n < half else 1) * 0.36 * math.sqrt(y * (1 - y))
        points.append((x, y))
    lines = max(sum(x < 0.5 for x, _ in points), sum(x > 0.5 for x, _ in points))
    nodes = list(zip(graph.nodes, points, strict=True))
    edges = [(points[a], points[b], float(weight)) for a, b, weight in graph.edges if a != b]
    heads = kinds if len(kinds) == 2 else []
    return {"nodes": nodes, "edges": edges, "lines": lines, "kinds": heads} if nodes else None
