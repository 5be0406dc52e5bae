"""What runs of format versions 1 and 2 did otherwise than today's."""

import hashlib
from typing import Any

import numpy as np

from jaxsocial.data.config import DataConfig
from jaxsocial.data.folds import Splits, fold_rows, units_of, without_copies
from jaxsocial.data.records import LabelGroup
from jaxsocial.data.store import Dataset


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


def upgrade_result(result: dict[str, Any], groups: dict[str, LabelGroup]) -> dict[str, Any]:
    """Returns a stored result with today's meanings.

    Scores on training clips were given as the result where nothing was held out, and
    `balanced_accuracy` of a single-label group had the multi-label formula.
    """
    single = [name for name, group in groups.items() if not group.multi]
    outdated = [f"{name}/balanced_accuracy" for name in single]
    if single:
        outdated.append("balanced_accuracy")
    upgraded = dict(result)
    for key in ("metrics", "validation"):
        upgraded[key] = {
            f"{name}_one_vs_rest" if name in outdated else name: value
            for name, value in result.get(key, {}).items()
        }
    if result.get("split") == "train":
        upgraded |= {"split": None, "metrics": {}, "training": upgraded["metrics"]}
    return upgraded
