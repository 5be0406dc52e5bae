"""Scores and metrics of a grid's members, with each example counted once."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxsocial.data.records import LabelGroup
from jaxsocial.metrics import classification_metrics
from jaxsocial.training.program import Program
from jaxsocial.training.step import Constants

Result = TypeVar("Result")


def paced(results: Iterable[Result], ahead: int) -> Iterator[Result]:
    """Lets the host run a few calls ahead of the device: it never waits, nor piles up batches."""
    pending: deque[Result] = deque()
    for result in results:
        pending.append(result)
        if len(pending) > ahead:
            yield jax.block_until_ready(pending.popleft())
    yield from map(jax.block_until_ready, pending)


def infer_rows(
    program: Program, params: Any, constants: Constants, rows: Sequence[np.ndarray]
) -> list[dict[str, Any]]:
    """For each member, the `scores`, `labels`, `labelled` and loss `terms` of its own rows."""
    inputs = program.evaluation_inputs(rows)
    calls = (program.infer(params, constants, program.resident, batch) for batch in inputs)
    batches = jax.device_get(list(paced(calls, program.calls_ahead)))
    joined = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *batches)
    return [jax.tree.map(lambda x, m=m: x[m, : len(rows[m])], joined) for m in range(len(rows))]


def metrics_of(inferred: dict[str, Any], groups: dict[str, LabelGroup]) -> dict[str, float]:
    """With several label groups, `GROUP/metric` for each, and `metric` as their mean."""
    by_group = {}
    for name, group in groups.items():
        known = inferred["labelled"][name]
        if known.any():
            scores, truth = inferred["scores"][name][known], inferred["labels"][name][known]
            by_group[name] = classification_metrics(scores, truth, group.multi)
    if not by_group:
        return {}
    shared = [
        key for key in next(iter(by_group.values())) if all(key in m for m in by_group.values())
    ]
    metrics = {key: float(np.mean([m[key] for m in by_group.values()])) for key in shared}
    terms = [term for term in inferred["terms"].values() if term.weights.any()]
    metrics["loss"] = float(sum(np.average(values, weights=weights) for values, weights in terms))
    if len(groups) > 1:
        metrics |= {f"{name}/{key}": v for name, own in by_group.items() for key, v in own.items()}
    return metrics


def named_scores(
    inferred: dict[str, Any], groups: dict[str, LabelGroup], inputs: Sequence[str]
) -> list[dict[str, Any]]:
    """`input` and `scores` of each example. With several groups, a label is `GROUP/label`."""
    labels = [
        f"{name}/{label}" if len(groups) > 1 else label
        for name, group in groups.items()
        for label in group.names
    ]
    scores = np.concatenate([inferred["scores"][name] for name in groups], axis=1).tolist()
    return [
        {"input": name, "scores": dict(zip(labels, row, strict=True))}
        for name, row in zip(inputs, scores, strict=True)
    ]
