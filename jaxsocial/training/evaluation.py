"""Scores and metrics of a grid's members, with each example counted once."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from jaxsocial.data.records import LabelGroup
from jaxsocial.models.contract import Model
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
    program: Program,
    params: Any,
    constants: Constants,
    rows: Sequence[np.ndarray],
    explain: bool = False,
) -> list[dict[str, Any]]:
    """For each member, the `scores`, `labels`, `labelled` and loss `terms` of its own rows."""
    infer, inputs = program.explain if explain else program.infer, program.evaluation_inputs(rows)
    calls = (infer(params, constants, program.resident, batch) for batch in inputs)
    batches = jax.device_get(list(paced(calls, program.calls_ahead)))
    joined = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *batches)
    return [jax.tree.map(lambda x, m=m: x[m, : len(rows[m])], joined) for m in range(len(rows))]


def labelled_scores(inferred: dict[str, Any], group: str) -> tuple[Any, np.ndarray]:
    """The scores and truth of each clip, person or pair that has a label of this group."""
    known = inferred["labelled"][group]
    return jax.tree.map(lambda x: x[known], (inferred["scores"][group], inferred["labels"][group]))


def metrics_of(
    inferred: dict[str, Any], groups: dict[str, LabelGroup], model: Model
) -> dict[str, float]:
    """With several label groups, `GROUP/metric` for each, and `metric` as their mean.

    Where clips have labels, that mean leaves out the groups of people and pairs.
    """
    by_group = {
        name: model.metrics(*labelled_scores(inferred, name), group)
        for name, group in groups.items()
        if inferred["labelled"][name].any()
    }
    if not by_group:
        return {}
    leading = [own for name, own in by_group.items() if groups[name].level == "clip"]
    leading = leading or list(by_group.values())
    shared = [key for key in leading[0] if all(key in own for own in leading)]
    metrics = {key: float(np.mean([own[key] for own in leading])) for key in shared}
    terms = [term for term in inferred["terms"].values() if term.weights.any()]
    means = (
        np.average(values[weights > 0], weights=weights[weights > 0]) for values, weights in terms
    )
    metrics["loss"] = float(sum(means))
    if len(groups) > 1:
        metrics |= {f"{name}/{key}": v for name, own in by_group.items() for key, v in own.items()}
    return metrics | model.measures(inferred)


def metric_names(groups: dict[str, LabelGroup], model: Model) -> list[str]:
    """Those that can choose a checkpoint: higher is better, but for the loss."""
    hot = np.eye(2, dtype=bool)
    example = {
        "scores": dict.fromkeys(groups, hot * 1.0),
        "labels": dict.fromkeys(groups, hot),
        "labelled": dict.fromkeys(groups, np.ones(2, bool)),
        "terms": {},
    }
    return list(metrics_of(example, groups, replace(model, measures=lambda inferred: {})))
