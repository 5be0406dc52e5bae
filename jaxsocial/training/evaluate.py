"""Scores a trained run on a dataset, without counting clips that it has seen as held out."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxsocial.data.copies import are_among
from jaxsocial.data.folds import Splits, fold_rows, groups_of, stored_splits
from jaxsocial.data.spec import BatchSpec
from jaxsocial.data.store import Dataset, is_dataset
from jaxsocial.errors import UserError, unknown
from jaxsocial.extract.retimed import at_rate_of
from jaxsocial.models import model_class
from jaxsocial.prediction.answers import predictions_of
from jaxsocial.runs.run import Run
from jaxsocial.runtime import distributed
from jaxsocial.runtime.progress import log
from jaxsocial.training.evaluation import metrics_of
from jaxsocial.training.faults import full_memory
from jaxsocial.training.trained import Trained


def evaluate_run(run: Run, data: str | Path | None, split: str | None) -> dict[str, Any]:
    """Returns the metrics and predictions of a run's best checkpoint on one split."""
    if data is None and not is_dataset(run.dataset_path):
        raise UserError(f"The run's dataset is no longer at {run.dataset_path}. Pass --data.")
    dataset = Dataset(data or run.dataset_path)
    is_own = dataset.fingerprint == run.fingerprint
    if data is None and not is_own:
        raise UserError(f"{dataset.path} has changed since training. Pass --data to use it anyway.")
    run.spec.check_dataset(dataset.path, dataset.schema)
    split, rows, counts = (
        _own_rows(run, dataset, split) if is_own else _new_rows(run, dataset, split)
    )

    spec = run.spec.widened(dataset.index.people.max(), dataset.index.frame_pairs.max())
    if not is_own:
        _warn_of_crowds(dataset, spec)
    records = at_rate_of(spec.schema, dataset)
    trained, groups = Trained(run, records, spec=spec), run.spec.schema.labels
    distributed.assert_equal(
        [trained.step, run.fingerprint, dataset.fingerprint, split], "what they evaluate"
    )
    result: dict[str, Any] = {
        "step": trained.step,
        "split": split,
        **counts,
        "metrics": {},
        "predictions": [],
    }
    if split is None:
        log.warning(
            "The run held out no clips, so there is no score. Pass --data with other clips, or "
            "--split train to see how well it fits its training clips."
        )
        return result
    if counts["trained_on"]:
        log.warning(f"The run trained on {counts['trained_on']:,} of these {len(rows):,} clips.")
    with full_memory(trained.program.task):
        inferred = trained.infer(rows, explain=spec.labels_people)
    return result | {
        "metrics": metrics_of(inferred, groups, model_class(run.config.model)),
        "predictions": predictions_of(inferred, spec, dataset.index.name[rows].tolist()),
    }


Chosen = tuple[str | None, np.ndarray, dict[str, int | None]]  # the split, its rows, their counts


def _own_rows(run: Run, dataset: Dataset, split: str | None) -> Chosen:
    """Chooses the rows of the dataset that the run was trained on."""
    splits = run.splits(dataset)
    trained = splits["train"]
    splits = _choices(splits, dataset, split)
    split = split or next((name for name in ("test", "validation") if name in splits), None)
    rows = splits[split] if split else trained[:0]
    is_trained = are_among(dataset.digests[rows], dataset.digests[trained])
    return split, rows, {"trained_on": int(is_trained.sum()), "left_out": 0}


def _new_rows(run: Run, dataset: Dataset, split: str | None) -> Chosen:
    """Chooses rows of another dataset, less those that trained the run or chose its checkpoint."""
    trained, validated = _seen_rows(run, dataset)
    fold = run.config.data.fold
    # Another dataset may use the fold's name for other clips.
    has_fold = fold in groups_of(dataset.index) and (trained is None or trained.any())
    splits = fold_rows(dataset.index, run.config.data) if has_fold else stored_splits(dataset.index)
    splits = _choices(splits, dataset, split)
    names = [split] if split else [name for name in ("test", "validation", "all") if name in splits]
    if trained is None or validated is None:
        if dataset.path == run.dataset_path and not has_fold:
            raise UserError(
                f"{run.path} does not record its training clips, and {dataset.path} was prepared "
                "again, so its test clips may be among them. Train again, or evaluate on new clips."
            )
        log.warning(
            f"{run.path} does not record its training clips, and its dataset is gone. Make sure "
            f"that {dataset.path} holds none of them."
        )
        return names[0], splits[names[0]], {"trained_on": None, "left_out": 0}
    if split == "train":
        return (
            split,
            splits[split],
            {"trained_on": int(trained[splits[split]].sum()), "left_out": 0},
        )
    for name in names:
        seen = trained if split == "validation" else trained | validated
        rows = splits[name][~seen[splits[name]]]
        if len(rows):
            if left_out := len(splits[name]) - len(rows):
                log.warning(
                    f"Leaving out {left_out:,} of the {len(splits[name]):,} clips in '{name}': the "
                    "run was trained or validated on them."
                )
            return name, rows, {"trained_on": 0, "left_out": left_out}
    raise UserError(
        f"The run was trained or validated on every clip in '{names[-1]}' of {dataset.path}. "
        "Evaluate it on other clips."
    )


def _seen_rows(
    run: Run, dataset: Dataset
) -> tuple[Bool[np.ndarray, " records"], Bool[np.ndarray, " records"]] | tuple[None, None]:
    """Returns which records the run trained on, and which it validated on, if it can tell."""
    if (seen := run.seen_digests()) is None:
        return None, None
    trained, validated = (are_among(dataset.digests, digests) for digests in seen)
    return trained, validated


def _choices(splits: Splits, dataset: Dataset, split: str | None) -> Splits:
    """Returns the splits that have clips, and `all`. Refuses a `split` that is none of them."""
    splits = {name: rows for name, rows in splits.items() if len(rows)}
    splits["all"] = np.arange(len(dataset))
    if split and split not in splits:
        raise unknown("split", split, splits, str(dataset.path))
    return splits


def _warn_of_crowds(dataset: Dataset, spec: BatchSpec) -> None:
    index = dataset.index
    if crowded := int(((index.people > spec.people) | (index.objects > spec.objects)).sum()):
        log.warning(
            f"{crowded} clips have more than the run's {spec.people} people or {spec.objects} "
            "objects in a frame, and keep the most confident."
        )
