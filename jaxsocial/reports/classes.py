"""Scores of each class, and the confusion between classes, from the scores that runs keep."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxsocial.data.records import LabelGroup
from jaxsocial.errors import UserError
from jaxsocial.metrics.classification import average_precision, predicted_classes
from jaxsocial.training.run import SCORES, Run

Scored = tuple[np.ndarray, np.ndarray]  # one run's scores and truth, both [clips, classes]


@dataclass(frozen=True)
class Classes:
    """A label group in the runs of one row. Counts add up over folds and average over seeds."""

    group: str
    scores: list[dict[str, Any]]  # of each class; a score that is undefined is None
    confusion: Float[np.ndarray, "true predicted"] | None  # where a clip has one label


def classes_of(sweep: Path, row: dict[str, Any]) -> list[Classes]:
    members = [member for member in row["members"] if member["metrics"]]
    if not members:
        return []
    groups = Run(sweep / members[0]["run"]).layout.schema.labels
    runs = [_read(sweep / member["run"] / SCORES, len(groups)) for member in members]
    folds = [member["fold"] for member in members]
    weights = [1 / folds.count(fold) for fold in folds]
    return [
        _classes(name, group, scored, weights)
        for (name, group), scored in zip(groups.items(), zip(*runs, strict=True), strict=True)
    ]


def _read(file: Path, groups: int) -> list[Scored]:
    try:
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
            return [(arrays[f"scores{n}"], arrays[f"truth{n}"]) for n in range(groups)]
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{file} is missing or damaged. Delete result.json beside it and repeat the command "
            "that trained it, which then only tests it again."
        ) from error


def _classes(name: str, group: LabelGroup, runs: Sequence[Scored], weights: list[float]) -> Classes:
    weight = np.repeat(weights, [len(truth) for _, truth in runs])
    truth = np.concatenate([truth for _, truth in runs])
    predicted = predicted_classes(np.concatenate([scores for scores, _ in runs]), group.multi)
    hits, alarms, misses = (
        (weight @ which).tolist()
        for which in (predicted & truth, predicted & ~truth, ~predicted & truth)
    )
    scores = []
    for c, (label, tp, fp, fn) in enumerate(zip(group.names, hits, alarms, misses, strict=True)):
        ranked = [average_precision(s[:, c], t[:, c]) for s, t in runs if t[:, c].any()]
        scores.append(
            {
                "class": label,
                "clips": round(tp + fn),
                "precision": tp / (tp + fp) if tp + fp else None,
                "recall": tp / (tp + fn) if tp + fn else None,
                "f1": 2 * tp / (2 * tp + fp + fn) if tp + fp + fn else None,
                "average_precision": fmean(ranked) if ranked else None,
                "true_positives": tp,
                "false_positives": fp,
                "false_negatives": fn,
            }
        )
    return Classes(name, scores, None if group.multi else (truth.T * weight) @ predicted)
