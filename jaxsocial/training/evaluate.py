"""Scores a trained run on a dataset, without counting clips that it has seen as held out."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxsocial.data.folds import Splits, are_among, fold_rows, groups_of, stored_splits
from jaxsocial.data.loading.loaders import StreamedLoader
from jaxsocial.data.records import Records
from jaxsocial.data.spec import BatchSpec
from jaxsocial.data.store import Dataset, is_dataset
from jaxsocial.errors import UserError, unknown
from jaxsocial.extract.retimed import at_rate_of
from jaxsocial.models import model_class
from jaxsocial.prediction.answers import predictions_of
from jaxsocial.runs.checkpoints import Checkpoints
from jaxsocial.runs.run import Run
from jaxsocial.runtime import devices, distributed
from jaxsocial.runtime.progress import log
from jaxsocial.training.commands import explain_full_memory
from jaxsocial.training.compile import CompiledSteps, MeshFns
from jaxsocial.training.constants import make_run_params
from jaxsocial.training.evaluation import Inferred, metrics_of
from jaxsocial.training.sharding import BatchFeed, RunSharding
from jaxsocial.training.step import StepFns


class Evaluator:
    """A run's best checkpoint, compiled to score records on all devices and hosts.

    Each record is read only once, so they are streamed, however few they are.
    """

    def __init__(
        self, run: Run, records: Records, spec: BatchSpec | None = None, explain: bool = False
    ) -> None:
        """`spec` may have more slots than the run's. `explain` is that of `compile_infer`."""
        config, checkpoints = run.config, Checkpoints(run)
        backend = devices.local_backend(config.train.precision, config.train.kernels)
        fns = StepFns(config, spec or run.spec, backend, run.sources())
        self.step = checkpoints.best
        params, stats, buffers = checkpoints.load_weights(self.step)
        run_params = make_run_params(config, 1, stats, buffers)
        sharding = RunSharding(devices.make_mesh(1), 1)
        mesh_fns = MeshFns(fns, BatchFeed(fns, StreamedLoader, records, sharding), run_params)
        checkpoints.check_fit(params, mesh_fns.state_shapes)
        self._compiled = CompiledSteps(mesh_fns, [], mesh_fns.compile_infer(explain), None, explain)
        self._arguments = sharding.stack([params]), sharding.stack([run_params])

    def infer(self, rows: np.ndarray) -> Inferred:
        """Returns the scores, labels and loss terms of these rows of the records."""
        return self._compiled.infer_rows(*self._arguments, [rows])[0]


class _Selection(NamedTuple):
    """The rows to score. `trained_on` is None if the run does not record its training clips."""

    split: str | None
    rows: np.ndarray
    trained_on: int | None = 0
    left_out: int = 0


def evaluate_run(run: Run, data: str | Path | None, split: str | None) -> dict[str, Any]:
    """Returns the metrics and predictions of a run's best checkpoint on one split."""
    if data is None and not is_dataset(run.dataset_path):
        raise UserError(f"The run's dataset is no longer at {run.dataset_path}. Pass --data.")
    dataset = Dataset(data or run.dataset_path)
    is_same = dataset.fingerprint == run.fingerprint
    if data is None and not is_same:
        raise UserError(f"{dataset.path} has changed since training. Pass --data to use it anyway.")
    run.spec.check_dataset(dataset.path, dataset.schema)
    select = _select_from_same if is_same else _select_from_other
    split, rows, trained_on, left_out = select(run, dataset, split)

    spec = run.spec.widened(dataset.index.people.max(), dataset.index.frame_pairs.max())
    if not is_same:
        _warn_of_crowds(dataset, spec)
    records = at_rate_of(spec.schema, dataset)
    evaluator = Evaluator(run, records, spec, explain=spec.labels_people)
    distributed.assert_equal(
        [evaluator.step, run.fingerprint, dataset.fingerprint, split], "what they evaluate"
    )
    result: dict[str, Any] = {
        "step": evaluator.step,
        "split": split,
        "trained_on": trained_on,
        "left_out": left_out,
        "metrics": {},
        "predictions": [],
    }
    if split is None:
        log.warning(
            "The run held out no clips, so there is no score. Pass --data with other clips, or "
            "--split train to see how well it fits its training clips."
        )
        return result
    if trained_on:
        log.warning(f"The run trained on {trained_on:,} of these {len(rows):,} clips.")
    with explain_full_memory(run.config):
        inferred = evaluator.infer(rows)
    return result | {
        "metrics": metrics_of(inferred, run.spec.schema.labels, model_class(run.config.model)),
        "predictions": predictions_of(inferred, spec, dataset.index.name[rows].tolist()),
    }


def _select_from_same(run: Run, dataset: Dataset, split: str | None) -> _Selection:
    """Chooses the rows of the dataset that the run was trained on."""
    splits = _choices(run.splits(dataset), dataset, split)
    split = split or next((name for name in ("test", "validation") if name in splits), None)
    rows = splits[split] if split else np.arange(0)
    # The run's record also holds the clips of the run that it started from.
    trained, _ = run.seen_digests() or (dataset.digests[splits["train"]], None)
    return _Selection(split, rows, int(are_among(dataset.digests[rows], trained).sum()))


def _select_from_other(run: Run, dataset: Dataset, split: str | None) -> _Selection:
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
        return _Selection(names[0], splits[names[0]], trained_on=None)
    if split == "train":
        return _Selection(split, splits[split], int(trained[splits[split]].sum()))
    for name in names:
        seen = trained if split == "validation" else trained | validated
        rows = splits[name][~seen[splits[name]]]
        if len(rows):
            if left_out := len(splits[name]) - len(rows):
                log.warning(
                    f"Leaving out {left_out:,} of the {len(splits[name]):,} clips in '{name}': the "
                    "run was trained or validated on them."
                )
            return _Selection(name, rows, left_out=left_out)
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
