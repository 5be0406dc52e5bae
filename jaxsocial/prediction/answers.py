"""Turns a model's arrays into predictions: named scores of clips, their people and pairs."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsocial.data.records import Level, Schema
from jaxsocial.data.spec import BatchSpec
from jaxsocial.metrics.ranked import Ranked

Json = dict[str, Any]
Ids = Int[np.ndarray, "frames people"]

MAX_LISTED_CLASSES = 256  # a label group with more lists only its TOP_CLASSES
TOP_CLASSES = 20


def predictions_of(inferred: Json, spec: BatchSpec, inputs: Sequence[str]) -> list[Json]:
    """Returns a prediction for each of the named `inputs`, from arrays with a row for each.

    People and pairs are listed if `inferred` also holds their `mask`, `boxes` and `pairs`.
    """
    rows = rows_of({key: inferred[key] for key in inferred.keys() - {"terms", "labels"}})
    return [{"input": name, **answer_of(row, spec)} for name, row in zip(inputs, rows, strict=True)]


def rows_of(inferred: Json) -> list[Json]:
    """Splits a tree of arrays along their first axis, into a tree for each example."""
    leaves, tree = jax.tree.flatten(inferred)
    return [jax.tree.unflatten(tree, row) for row in zip(*leaves, strict=True)]


def answer_of(row: Json, spec: BatchSpec, source_frames: np.ndarray | None = None) -> Json:
    """Returns an example's `scores` and, if the model has them, `people`, `pairs` and `groups`.

    `source_frames` gives the video's frame for each of the example's.
    """
    schema, groups = spec.schema, row.get("outputs", {}).get("groups", {})
    answer: Json = {"scores": _named(row["scores"], schema, "clip")}
    if row.get("mask") is None:
        return answer
    expects_people = schema.extraction or spec.labels_people  # users' features may have no boxes
    if expects_people and not row["mask"][:, : spec.people].any():
        answer["nobody"] = True
    if not (spec.labels_people or groups):
        return answer
    ids, key = identify(row, spec)
    answer["people"] = _people(row, schema, ids, key, source_frames)
    if schema.groups("pair"):
        answer["pairs"] = _pairs(row, schema, ids)
    if groups:
        answer["groups"] = {name: members(masks[key], ids[key]) for name, masks in groups.items()}
    return with_overall_scores(answer, schema)


def with_overall_scores(answer: Json, schema: Schema) -> Json:
    """Returns the answer with the mean of its pairs or people, if clips have no labels."""
    if schema.groups("clip"):
        return answer
    return answer | {"scores": mean_scores(answer["pairs" if "pairs" in answer else "people"])}


def mean_scores(scored: Sequence[Json]) -> dict[str, float]:
    """Returns the mean of the entries that have scores. A label that one lacks counts as 0."""
    all_scores = [entry["scores"] for entry in scored if entry["scores"]]
    totals: dict[str, float] = {}
    for scores in all_scores:
        for label, score in scores.items():
            totals[label] = totals.get(label, 0.0) + score
    return {label: total / len(all_scores) for label, total in totals.items()}


def prefixes(schema: Schema, level: Level) -> dict[str, str]:
    """Returns what precedes each group's labels: `GROUP/`, if the level has several groups."""
    groups = schema.groups(level)
    return {name: f"{name}/" if len(groups) > 1 else "" for name in groups}


def identify(row: Json, spec: BatchSpec) -> tuple[Ids, int]:
    """Returns the id of the person in each slot, or -1, and the key frame.

    The key frame has the most people and, of such frames, is nearest to the middle. A person is a
    track, and has its id. People without a track count in the key frame alone.
    """
    mask, track = row["mask"][:, : spec.people], row["track"][:, : spec.people]
    from_middle = abs(np.arange(len(mask)) - row["frame_mask"].sum() // 2)
    key = int(np.lexsort((from_middle, -mask.sum(1)))[0])
    ids = np.where(mask, np.maximum(track, -1), -1)
    untracked = np.flatnonzero(mask[key] & (ids[key] < 0))
    ids[key, untracked] = ids.max() + 1 + np.arange(len(untracked))
    return ids, key


def members(groups: Bool[np.ndarray, "groups slots"], ids: np.ndarray) -> list[list[int]]:
    """Returns the distinct groups of one frame, as lists of `ids`."""
    distinct = {tuple(sorted({*ids[mask[: len(ids)] & (ids >= 0)].tolist()})) for mask in groups}
    return [list(group) for group in sorted(distinct) if group]


def _people(
    row: Json, schema: Schema, ids: Ids, key: int, source_frames: np.ndarray | None
) -> list[Json]:
    people = []
    for person in np.unique(ids[ids >= 0]).tolist():
        frames, slots = np.nonzero(ids == person)
        nearest = abs(frames - key).argmin()
        box = [round(side, 1) for side in row["boxes"][frames[nearest], slots[nearest]].tolist()]
        entry: Json = {"id": person, "box": box}
        if source_frames is not None:
            entry["frame"] = int(source_frames[frames[nearest]])
        if schema.groups("person"):
            entry["scores"] = _mean_at(row, schema, "person", frames, slots)
        people.append(entry)
    return people


def _pairs(row: Json, schema: Schema, ids: Ids) -> list[Json]:
    frames, columns = np.nonzero((row["pairs"] >= 0).all(-1))
    people = np.sort(ids[frames[:, None], row["pairs"][frames, columns]], axis=-1)
    occurrences: dict[tuple[int, ...], list[int]] = {}
    for number, pair in enumerate(people.tolist()):
        occurrences.setdefault(tuple(pair), []).append(number)
    return [
        {"people": list(pair), "scores": _mean_at(row, schema, "pair", frames[n], columns[n])}
        for pair, n in sorted(occurrences.items())
        if pair[0] >= 0
    ]


def _mean_at(row: Json, schema: Schema, level: Level, *index: np.ndarray) -> dict[str, float]:
    means = {name: row["scores"][name][index].mean(0) for name in schema.groups(level)}
    return _named(means, schema, level)


def _named(scores: Json, schema: Schema, level: Level) -> dict[str, float]:
    named: dict[str, float] = {}
    for name, prefix in prefixes(schema, level).items():
        labels, scores_of_group = schema.labels[name].names, scores[name]
        if not isinstance(scores_of_group, Ranked) and len(labels) > MAX_LISTED_CLASSES:
            scores_of_group = _top_classes(scores_of_group)
        if isinstance(scores_of_group, Ranked):
            ranked = zip(*(column.tolist() for column in scores_of_group), strict=True)
            named |= {prefix + labels[number]: score for number, score in ranked if number >= 0}
        else:
            named |= zip(
                [prefix + label for label in labels], scores_of_group.tolist(), strict=True
            )
    return named


def _top_classes(scores: Float[np.ndarray, " classes"]) -> Ranked:
    top = np.argpartition(-scores, TOP_CLASSES)[:TOP_CLASSES]
    top = top[np.lexsort((top, -scores[top]))]
    return Ranked(top, scores[top])
