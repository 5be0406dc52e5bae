"""Reads runs of format versions 1 and 2, where they differ from today's."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsocial.config.schema import DataConfig
from jaxsocial.data.folds import Splits, fold_rows, units_of, without_copies
from jaxsocial.data.records import LabelGroup
from jaxsocial.data.store import Dataset
from jaxsocial.metrics.classification import classification_metrics, mean

_BALANCED = "balanced_accuracy"


def version2_splits(dataset: Dataset, config: DataConfig) -> Splits:
    """Returns the rows that such a run trained on, which it did not store."""
    splits = fold_rows(dataset.index, config)
    if not len(splits["validation"]) and not config.train_on_validation:
        train = splits["train"]
        units = units_of(dataset.index)[train]
        order = sorted(set(units.tolist()), key=lambda unit: hashlib.sha256(unit.encode()).digest())
        carved = np.isin(units, order[: min(round(config.validation * len(order)), len(order) - 1)])
        splits |= {"train": train[~carved], "validation": train[carved]}
    return without_copies(dataset, splits)


def upgrade_result(
    result: dict[str, Any], groups: dict[str, LabelGroup], scores: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """Returns a stored result with today's meanings, given the arrays of the run's scores.npz.

    Scores on training clips were given as the result where nothing was held out. And
    `balanced_accuracy` had the multi-label formula for every group: it is computed again where the
    scores are stored, and is None elsewhere.
    """
    metrics, validation = dict(result["metrics"]), dict(result["validation"])
    if not all(group.multi for group in groups.values()) and _BALANCED in metrics:
        by_group = {
            name: classification_metrics(scores[f"scores{n}"], truth, group.multi)[_BALANCED]
            for n, (name, group) in enumerate(groups.items())
            if len(truth := scores.get(f"truth{n}", np.zeros(0)))
        }
        of_clips = [name for name in by_group if groups[name].level == "clip"]
        recomputed = {f"{name}/{_BALANCED}": value for name, value in by_group.items()}
        recomputed[_BALANCED] = mean([by_group[name] or 0.0 for name in of_clips or by_group])
        metrics |= {key: recomputed.get(key) for key in metrics if key.endswith(_BALANCED)}
        on_validation = recomputed if result["split"] == "validation" else {}
        validation |= {key: on_validation.get(key) for key in validation if key.endswith(_BALANCED)}
    if result["split"] == "train":
        return result | {"split": None, "metrics": {}, "training": metrics}
    return result | {"metrics": metrics, "validation": validation}
