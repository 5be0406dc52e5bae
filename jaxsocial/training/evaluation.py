"""Scores and metrics of a grid's members, with each example counted once."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxsocial.data.records import LabelGroup
from jaxsocial.metrics import MAX_LISTED_CLASSES, Metrics
from jaxsocial.metrics.classification import mean
from jaxsocial.models.base import Model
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
    results = [jax.tree.map(lambda x, m=m: x[m, : len(rows[m])], joined) for m in range(len(rows))]
    scores = jax.tree.leaves([result["scores"] for result in results])
    if program.task.backend.kernels and any(np.isnan(x).any() for x in scores):
        return infer_rows(program.without_kernels(), params, constants, rows, explain)
    return results


def labelled_scores(inferred: dict[str, Any], group: str) -> tuple[Any, np.ndarray]:
    """The scores and truth of each clip, person or pair that has a label of this group."""
    known = inferred["labelled"][group]
    return jax.tree.map(lambda x: x[known], (inferred["scores"][group], inferred["labels"][group]))


def metrics_of(
    inferred: dict[str, Any], groups: dict[str, LabelGroup], model: type[Model]
) -> Metrics:
    """Returns the metrics of a split. One that is undefined on it is None.

    With several label groups there is `GROUP/metric` for each, and `metric` is the mean of those
    that are defined. Where clips have labels, that mean leaves out the groups of people and pairs.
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
    metrics = {
        key: mean([value for of_group in leading if (value := of_group[key]) is not None])
        for key in shared
    }
    terms = [term for term in inferred["terms"].values() if term.weights.any()]
    means = (
        np.average(values[weights > 0], weights=weights[weights > 0]) for values, weights in terms
    )
    metrics["loss"] = float(sum(means))
    if len(groups) > 1:
        metrics |= {f"{name}/{key}": v for name, own in by_group.items() for key, v in own.items()}
    return {**metrics, **model.extra_metrics(inferred)} if "measured" in inferred else metrics


def metric_names(groups: dict[str, LabelGroup], model: type[Model]) -> list[str]:
    """Returns the metrics that can choose a checkpoint: those of a split with every class."""
    sizes = {name: len(group.names) for name, group in groups.items()}
    truth = {
        name: np.eye(size if size <= MAX_LISTED_CLASSES else 2, size, dtype=bool)
        for name, size in sizes.items()
    }
    example = {
        "scores": {name: hot.astype(np.float32) for name, hot in truth.items()},
        "labels": truth,
        "labelled": {name: np.ones(len(hot), bool) for name, hot in truth.items()},
        "terms": {},
    }
    return list(metrics_of(example, groups, model))
