"""The page's figures for one answer: what the model shows, laid out and ready for the template."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsocial.models.figures import Bars, Edges, Figure, Graph, Matrix, Weights
from jaxsocial.prediction.render.marks import (
    Groups,
    Layer,
    Nodes,
    Pairs,
    People,
    Shape,
    Tag,
    marks_of,
)
from jaxsocial.prediction.render.stage import Stage
from jaxsocial.prediction.scorer import Answered
from jaxsocial.prediction.text import clock

MAX_FRAMES, MAX_PAIRS, MAX_CELLS = 3, 6, 24


class Backdrop(NamedTuple):
    image: str | None  # relative to the page; None: a plain background
    seconds: float | None


class Picture(NamedTuple):
    backdrop: Backdrop
    size: tuple[int, int]
    window: tuple[float, float, float]  # the corner and side of the part shown, in fractions
    is_dim: bool
    shapes: list[Shape]
    tags: list[Tag]
    caption: str
    legend: list[str]  # a group's members, for each colour in turn


class Card(NamedTuple):
    kind: str  # the template's macro
    title: str
    note: str
    content: Any


def of(
    answered: Answered,
    shown: Sequence[Figure],
    stage: Stage | None,
    backdrop: Callable[[int], Backdrop],
) -> list[Card]:
    """The first, for a scene, is its key frame with the answer alone."""
    cards = list(_pictures(answered, shown, stage, functools.cache(backdrop))) if stage else []
    for own in shown:
        if isinstance(own, Matrix):
            cards.append(Card("matrix", own.title, own.note, _matrix(own, stage)))
        elif isinstance(own, Bars):
            most = max((abs(value or 0) for value in own.values.values()), default=0)
            cards.append(Card("bars", own.title, own.note, (own.values.items(), max(most, 1))))
        elif isinstance(own, Graph):
            cards.append(Card("graph", own.title, own.note, _placed(own)))
    return [card for card in cards if card.content]


def _pictures(
    answered: Answered, shown: Sequence[Figure], stage: Stage, backdrop: Callable[[int], Backdrop]
) -> Iterator[Card]:
    picture = functools.partial(_picture, stage, backdrop)
    pairs = {tuple(own["people"]): own for own in answered.answer.get("pairs", ())}
    yield Card("answer", "", "", picture(stage.key, Pairs([*pairs.values()]), People(named=True)))
    whole = (own for own in shown if isinstance(own, Edges | Weights) and _pair_of(own) is None)
    for layer in (*map(Groups, answered.answer.get("groups", ())), *whole):
        title = f"Groups: {layer.title}" if isinstance(layer, Groups) else layer.title
        people = People() if isinstance(layer, Weights) else Nodes()
        pictures = [picture(frame, layer, people) for frame in _telling_frames(stage, layer)]
        yield Card("pictures", title, layer.note, pictures)

    layers = {
        tuple(sorted(stage.ids[stage.key, stage.row["pairs"][stage.key, own.pair]].tolist())): own
        for own in shown
        if isinstance(own, Weights) and own.pair is not None and own.weights[stage.key].any()
    }
    explained = stage.foremost(stage.key, (pairs[two] for two in pairs if two in layers))
    if chosen := [tuple(pair["people"]) for pair in explained[:MAX_PAIRS]]:
        views = [
            (pairs[two], picture(stage.key, layers[two], Pairs([pairs[two]]), People(only=two)))
            for two in chosen
        ]
        more = f" Of {len(pairs)} pairs, these are the largest in view." * (
            len(chosen) < len(pairs)
        )
        yield Card("pairs", layers[chosen[0]].title, layers[chosen[0]].note + more, views)


def _picture(
    stage: Stage, backdrop: Callable[[int], Backdrop], frame: int, *layers: Layer
) -> Picture:
    """A diagram among small people comes closer, and dims the frame behind it."""
    number, marks = int(stage.source_frames[frame]), marks_of(stage, frame, layers)
    shapes = [mark for mark in marks if isinstance(mark, Shape)]
    is_diagram, corner, share = isinstance(layers[-1], Nodes), np.zeros(2), 1.0
    if is_diagram and shapes:
        points = np.concatenate([shape.points for shape in shapes])
        share = float(np.clip(1.15 * np.ptp(points, axis=0).max(), 0.4, 1))
        corner = ((points.min(0) + points.max(0) - share) / 2).clip(0, 1 - share)
    behind, first = backdrop(number), layers[0]
    when = f"frame {number}" if behind.seconds is None else clock(behind.seconds)
    groups = stage.groups_in(frame, first.title) if isinstance(first, Groups) else []
    return Picture(
        behind,
        stage.size,
        (corner[0], corner[1], share),
        is_diagram,
        shapes,
        [mark for mark in marks if isinstance(mark, Tag)],
        when if len(stage.frames) > 1 else "",
        [", ".join(stage.name(frame, slot) for slot in group) for group in groups],
    )


def _pair_of(layer: Edges | Weights) -> int | None:
    return layer.pair if isinstance(layer, Weights) else None


def _telling_frames(stage: Stage, layer: Groups | Edges | Weights) -> list[int]:
    """From each third of the clip, the frame with the most to show. None, if nothing is."""
    mask = stage.mask
    if isinstance(layer, Groups):
        content = mask[:, : stage.people].sum(1) * (mask[:, : stage.people].sum(1) > 1)
    elif isinstance(layer, Edges):
        present = mask[:, : layer.weights.shape[1]]
        others = present[:, None] & present[..., None] & ~np.eye(present.shape[1], dtype=bool)
        content = np.where(others, layer.weights, 0).sum((1, 2))
    else:
        content = np.where(mask[:, : layer.weights.shape[1]], layer.weights, 0).max(1)
    frames = []
    for part in np.array_split(stage.frames, min(MAX_FRAMES, len(stage.frames))):
        from_middle = abs(np.arange(len(part)) - len(part) // 2)
        frames.append(int(part[np.lexsort((from_middle, -content[part]))[0]]))
    return [frame for frame in frames if content[frame] > 0]


def _matrix(matrix: Matrix, stage: Stage | None) -> dict[str, Any] | None:
    values, rows, columns = np.asarray(matrix.values, float), matrix.rows, matrix.columns
    if rows is None and stage:
        objects = stage.people + np.flatnonzero(
            stage.mask[stage.key, stage.people : len(values[0])]
        )
        slots = np.concatenate([stage.people_in(stage.key), objects])
        values = values[stage.key][np.ix_(slots, slots)]
        rows = [stage.name(stage.key, slot) for slot in slots]
    if values.size < 2 or rows is None:
        return None
    values = np.nan_to_num(values[:MAX_CELLS, :MAX_CELLS])
    return {
        "rows": rows[:MAX_CELLS],
        "columns": (columns or rows)[:MAX_CELLS],
        "values": values.tolist(),
        "most": abs(values).max() or 1,
        "left_out": max(len(rows) - MAX_CELLS, 0),
    }


def _placed(graph: Graph) -> dict[str, Any] | None:
    """Each node's x and y in 0..1, and the side on which its name stands."""
    kinds = list(dict.fromkeys(node.kind for node in graph.nodes))
    places = []
    for n, node in enumerate(graph.nodes):
        if len(kinds) == 2:
            column = [m for m, other in enumerate(graph.nodes) if other.kind == node.kind]
            x, y = (0.4, 0.6)[kinds.index(node.kind)], (column.index(n) + 0.5) / len(column)
        else:  # even steps in height keep the names apart
            half = math.ceil(len(graph.nodes) / 2)
            y = (n % half + 0.5) / half
            x = 0.5 + (-1 if n < half else 1) * 0.36 * math.sqrt(y * (1 - y))
        places.append((x, y))
    lines = max(sum(x < 0.5 for x, _ in places), sum(x > 0.5 for x, _ in places))
    nodes = list(zip(graph.nodes, places, strict=True))
    edges = [(places[a], places[b], float(weight)) for a, b, weight in graph.edges if a != b]
    heads = kinds if len(kinds) == 2 else []
    return {"nodes": nodes, "edges": edges, "lines": lines, "kinds": heads} if nodes else None
