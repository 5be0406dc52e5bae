"""The page's figures for one answer: what the model shows, laid out and ready for the template."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsocial.models.shown import Bars, Edges, Graph, Matrix, Shown, Weights
from jaxsocial.prediction.scorer import Answered
from jaxsocial.prediction.text import clock
from jaxsocial.render.marks import Groups, Layer, Pairs, Shape, Stage, Tag

MOST_FRAMES, MOST_PAIRS, MOST_CELLS = 3, 12, 24


class Backdrop(NamedTuple):
    image: str | None  # relative to the page; None: a plain background
    seconds: float | None


class Picture(NamedTuple):
    backdrop: Backdrop
    size: tuple[int, int]
    shapes: list[Shape]
    tags: list[Tag]
    caption: str


class Card(NamedTuple):
    kind: str  # the template's macro
    title: str
    note: str
    content: Any


def of(
    answered: Answered,
    shown: Sequence[Shown],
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
    answered: Answered, shown: Sequence[Shown], stage: Stage, backdrop: Callable[[int], Backdrop]
) -> Iterator[Card]:
    def picture(frame: int, *layers: Layer, named: bool = False) -> Picture:
        number, marks = int(stage.source_frames[frame]), stage.marks(frame, layers, named=named)
        behind = backdrop(number)
        when = f"frame {number}" if behind.seconds is None else clock(behind.seconds)
        shapes = [mark for mark in marks if isinstance(mark, Shape)]
        tags = [mark for mark in marks if isinstance(mark, Tag)]
        return Picture(behind, stage.size, shapes, tags, when if len(stage.frames) > 1 else "")

    answer = answered.answer
    pairs = {tuple(own["people"]): own for own in answer.get("pairs", ())}
    yield Card("answer", "", "", picture(stage.key, Pairs([*pairs.values()]), named=True))
    whole = (own for own in shown if isinstance(own, Edges | Weights) and _pair_of(own) is None)
    for layer in (*map(Groups, answer.get("groups", ())), *whole):
        title = f"Groups: {layer.title}" if isinstance(layer, Groups) else layer.title
        frames = _telling_frames(stage, layer)
        yield Card("pictures", title, layer.note, [picture(frame, layer) for frame in frames])

    own_layers = {}
    for layer in (own for own in shown if isinstance(own, Weights) and own.pair is not None):
        slots = stage.row["pairs"][stage.key, layer.pair]
        own_layers[tuple(sorted(stage.ids[stage.key, slots].tolist()))] = layer
    surest = sorted(pairs.keys() & own_layers, key=lambda two: -max(pairs[two]["scores"].values()))
    if chosen := sorted(surest[:MOST_PAIRS]):
        views = [
            (pairs[two], picture(stage.key, own_layers[two], Pairs([pairs[two]]))) for two in chosen
        ]
        first = own_layers[chosen[0]]
        more = (
            f" These are {len(chosen)} of {len(pairs)} pairs." if len(chosen) < len(pairs) else ""
        )
        yield Card("pairs", first.title, first.note + more, views)


def _pair_of(layer: Edges | Weights) -> int | None:
    return layer.pair if isinstance(layer, Weights) else None


def _telling_frames(stage: Stage, layer: Groups | Edges | Weights) -> list[int]:
    """From each third of the clip, the frame with the most to show. None, if nothing is."""
    mask = stage.row["mask"]
    if isinstance(layer, Groups):
        content = mask[:, : stage.people].sum(1) * (mask[:, : stage.people].sum(1) > 1)
    elif isinstance(layer, Edges):
        present = mask[:, : layer.weights.shape[1]]
        others = present[:, None] & present[..., None] & ~np.eye(present.shape[1], dtype=bool)
        content = np.where(others, layer.weights, 0).sum((1, 2))
    else:
        content = np.where(mask[:, : layer.weights.shape[1]], layer.weights, 0).max(1)
    frames = []
    for part in np.array_split(stage.frames, min(MOST_FRAMES, len(stage.frames))):
        from_middle = abs(np.arange(len(part)) - len(part) // 2)
        frames.append(int(part[np.lexsort((from_middle, -content[part]))[0]]))
    return [frame for frame in frames if content[frame] > 0]


def _matrix(matrix: Matrix, stage: Stage | None) -> dict[str, Any] | None:
    values, rows, columns = np.asarray(matrix.values, float), matrix.rows, matrix.columns
    if rows is None and stage:
        slots = np.flatnonzero(stage.row["mask"][stage.key, : values.shape[-1]])
        slots = slots[np.argsort([stage.order(stage.key, slot) for slot in slots], kind="stable")]
        values, rows = (
            values[stage.key][np.ix_(slots, slots)],
            [stage.name(stage.key, s) for s in slots],
        )
    if not values.size or rows is None:
        return None
    values = np.nan_to_num(values[:MOST_CELLS, :MOST_CELLS])
    return {
        "rows": rows[:MOST_CELLS],
        "columns": (columns or rows)[:MOST_CELLS],
        "values": values.tolist(),
        "most": abs(values).max() or 1,
        "left_out": max(len(rows) - MOST_CELLS, 0),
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
