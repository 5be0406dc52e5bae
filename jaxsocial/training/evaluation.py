"""Turns a split's scores into metrics."""

from typing import Any

import jax
import numpy as np

from jaxsocial.data.records import LabelGroup
from jaxsocial.metrics import MAX_LISTED_CLASSES, Metrics
from jaxsocial.metrics.classification import mean
from jaxsocial.models.base import Model

# The `scores`, `labels`, `labelled` and loss `terms` of a split, with a row for each example.
Inferred = dict[str, Any]


def labelled_scores(inferred: Inferred, group: str) -> tuple[Any, np.ndarray]:
    """Returns the scores and truth of each clip, person or pair that has a label of this group."""
    labelled = inferred["labelled"][group]
    return jax.tree.map(
        lambda x: x[labelled], (inferred["scores"][group], inferred["labels"][group])
    )


def metrics_of(inferred: Inferred, groups: dict[str, LabelGroup], model: type[Model]) -> Metrics:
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
    leading = [of_group for name, of_group in by_group.items() if groups[name].level == "clip"]
    leading = leading or list(by_group.values())
    shared = [key for key in leading[0] if all(key in of_group for of_group in leading)]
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
        metrics |= {
            f"{name}/{key}": v for name, of_group in by_group.items() for key, v in of_group.items()
        }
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
