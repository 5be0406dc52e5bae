"""Scores of each class, and the confusion between classes, from the scores that runs keep."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxsocial.data.records import LabelGroup
from jaxsocial.errors import UserError
from jaxsocial.metrics.classification import average_precision, predicted_classes
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.runs.run import SCORES, Run

Scored = tuple[np.ndarray | Ranked, np.ndarray]  # one run's scores and truth
MAX_MATRIX_CLASSES, MAX_MISTAKES = 40, 20
MAX_UNSEEN = 1000  # of more classes, those that are neither true nor predicted are left out
_COUNTED = {"clip": "Clips", "person": "People", "pair": "Pairs"}


@dataclass(frozen=True)
class ClassScores:
    """A label group in the runs of one row. Counts add up over folds and average over seeds."""

    group: str
    counted: str  # what the examples are
    multi: bool
    runs: int  # that have scores
    scores: list[dict[str, Any]]  # of each class; a score that is undefined is None
    # Where an example has one label: all confusions of few classes, or the commonest of many.
    confusion: Float[np.ndarray, "true predicted"] | None = None
    mistakes: Sequence[tuple[str, str, float]] = ()


def classes_of(sweep: Path, row: dict[str, Any]) -> list[ClassScores]:
    """Returns the scores of each label group's classes, for one row of a sweep's results."""
    members = [member for member in row["members"] if member["metrics"]]
    if not members:
        return []
    groups = Run(sweep / members[0]["run"]).spec.schema.labels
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
            return [(_scores(arrays, n), arrays[f"truth{n}"]) for n in range(groups)]
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{file} is missing or damaged. Delete result.json beside it and repeat the command "
            "that trained it, which then only tests it again."
        ) from error


def _scores(arrays: Mapping[str, np.ndarray], group: int) -> np.ndarray | Ranked:
    scores, classes = arrays[f"scores{group}"], arrays.get(f"classes{group}")
    return scores if classes is None else Ranked(classes, scores)


def _classes(
    name: str, group: LabelGroup, runs: Sequence[Scored], weights: list[float]
) -> ClassScores:
    weight = np.repeat(weights, [len(truth) for _, truth in runs])
    parts = zip(*(_decided(*run, group) for run in runs), strict=True)
    predicted, truth = (sparse.vstack(part, "csr", float) for part in parts)
    hits, guesses, trues = (weight @ x for x in (predicted * truth, predicted, truth))
    dense = [(s, t) for s, t in runs if not isinstance(s, Ranked)]
    scores = []
    for c in range(len(hits)) if len(hits) <= MAX_UNSEEN else np.flatnonzero(guesses + trues):
        tp, fp, fn = float(hits[c]), float(guesses[c] - hits[c]), float(trues[c] - hits[c])
        # A ranking says nothing unless the class has both true and false examples.
        ranked = [
            average_precision(s[:, c], t[:, c]) for s, t in dense if 0 < t[:, c].sum() < len(t)
        ]
        scores.append(
            {
                "class": group.names[c],
                "clips": round(tp + fn),
                "precision": tp / (tp + fp) if tp + fp else None,
                "recall": tp / (tp + fn) if tp + fn else None,
                "f1": 2 * tp / (2 * tp + fp + fn) if tp + fp + fn else None,
                "average_precision": fmean(ranked) if ranked else None,
                "average_precision_count": len(ranked),
                "true_positives": tp,
                "false_positives": fp,
                "false_negatives": fn,
            }
        )
    classes = ClassScores(name, _COUNTED[group.level], group.multi, len(runs), scores)
    if group.multi:
        return classes
    confusion = (truth * weight[:, None]).T @ predicted
    if len(hits) <= MAX_MATRIX_CLASSES:
        return replace(classes, confusion=confusion.toarray())
    cells = zip(*sparse.find(confusion), strict=True)
    wrong = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
    named = [(group.names[a], group.names[b], count) for a, b, count in wrong[:MAX_MISTAKES]]
    return replace(classes, mistakes=named)


def _decided(
    scores: np.ndarray | Ranked, truth: np.ndarray, group: LabelGroup
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Returns what was predicted and what is true, as sparse `[examples, classes]`."""
    if not isinstance(scores, Ranked):
        return sparse.csr_array(predicted_classes(scores, group.multi)), sparse.csr_array(truth)
    identity = sparse.eye_array(len(group.names) + 1, len(group.names), format="csr")
    return identity[scores.classes[:, 0]], identity[truth]  # class -1 gets the empty last row
