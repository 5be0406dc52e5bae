"""Training and evaluating one run, from paths and a config."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxsocial import hosts
from jaxsocial.caches import cache_compilations
from jaxsocial.config import Config
from jaxsocial.data.layout import Layout
from jaxsocial.data.splits import split_rows, stored_splits
from jaxsocial.data.store import Dataset, is_dataset
from jaxsocial.errors import UserError, unknown
from jaxsocial.models import MODELS
from jaxsocial.paths import resolved, to_path
from jaxsocial.progress import log
from jaxsocial.training import devices
from jaxsocial.training.answers import predictions_of
from jaxsocial.training.changes import extends
from jaxsocial.training.checkpoints import Checkpoints
from jaxsocial.training.claim import begin_runs, claimed
from jaxsocial.training.constants import steps_of
from jaxsocial.training.evaluation import metric_names, metrics_of
from jaxsocial.training.faults import full_memory
from jaxsocial.training.grid import Member
from jaxsocial.training.loop import fit
from jaxsocial.training.placement import placements, training_program
from jaxsocial.training.run import KEPT, SWEEP_MANIFEST, Run, check_destination, is_run
from jaxsocial.training.step import Task
from jaxsocial.training.trained import Trained


def task_for(config: Config, dataset: Dataset) -> Task:
    """Refuses a config that does not fit the dataset."""
    cache_compilations()
    model = MODELS[config.model.name]
    if model.reads_views != dataset.schema.is_views:
        kinds = ("scenes of boxes", "vectors (views)")
        raise UserError(
            f"The model '{config.model.name}' reads {kinds[model.reads_views]}, and {dataset.path} "
            f"holds {kinds[dataset.schema.is_views]}. Choose another config or dataset."
        )
    reads = model.reads_pixels(config.model), model.reads_features(config.model)
    layout = Layout.of(config.data, dataset.schema, dataset.index, model.levels, *reads)
    if config.train.best_by not in (names := metric_names(layout.schema.labels, model)):
        raise unknown("metric", config.train.best_by, names, "train.best_by")
    task = Task(config, layout, devices.local_target(config.train))
    task.network()
    placements(task, 1)
    return task


def train_run(config: Config, dataset: Dataset, out: str | Path, overwrite: bool) -> dict[str, Any]:
    task, splits = task_for(config, dataset), split_rows(dataset.index, config.data)
    steps_of(config.train, len(splits["train"]))  # every refusal comes before anything is written
    out = to_path(out)
    owner = to_path(hosts.on_first(lambda: str(_owner(out, config, dataset))))
    with claimed(owner), full_memory(task):
        [run] = begin_runs(task, dataset, [(out, config)], overwrite)
        if result := hosts.on_first(lambda: _standing_result(run)):
            log.info(f"{out} is already trained.")
        else:
            _tell_of_schedule(run, len(splits["train"]))
            [result] = fit(training_program(task, dataset, 1), [Member(run, splits)])
    if result["diverged"]:
        raise UserError(
            f"{out} diverged: its loss was not finite after step {result['step']}. Lower "
            "train.learning_rate, and pass --overwrite."
        )
    return result


def _owner(out: Path, config: Config, dataset: Dataset) -> Path:
    """The folder to lock, which for a member of a sweep is the sweep."""
    check_destination(out)
    sweep = resolved(out).parent.parent
    if not is_run(out) or not (sweep / SWEEP_MANIFEST).is_file():
        return out
    if (out / KEPT).exists() and extends(Run(out).config, config, dataset):
        raise UserError(
            f"{out} belongs to the sweep {sweep}, whose table counts on its length. Copy it "
            "elsewhere, and extend the copy."
        )
    return sweep


def _standing_result(run: Run) -> dict[str, Any] | None:
    """That of a finished run, unless its last or its best checkpoint is damaged."""
    result = run.result
    if result and not result["diverged"]:
        checkpoints = Checkpoints(run)
        if checkpoints.resume() < result["step"] or checkpoints.best != result["checkpoint"]:
            run.reopen()
    return run.result


def _tell_of_schedule(run: Run, examples: int) -> None:
    train, planned = run.config.train, steps_of(run.planned.train, examples)
    if (steps := steps_of(train, examples)) == planned:
        return
    log.info(f"Extending the run to {steps} steps, on the schedule of its first {planned}.")
    if train.schedule == "cosine":
        effect = f"{train.floor:g} of the full one" if train.floor else "0, and the weights stay"
        log.warning(
            f"Its cosine ends at step {planned}. After that the rate is {effect}. For a cosine "
            f"over {steps} steps, train a new run."
        )


def evaluate_run(run: Run, data: str | Path | None, split: str | None) -> dict[str, Any]:
    if data is None and not is_dataset(run.dataset_path):
        raise UserError(f"The run's dataset is no longer at {run.dataset_path}. Pass --data.")
    dataset = Dataset(data or run.dataset_path)
    is_own = dataset.fingerprint == run.fingerprint
    if data is None and not is_own:
        raise UserError(f"{dataset.path} has changed since training. Pass --data to use it anyway.")
    run.layout.check_dataset(dataset.path, dataset.schema)

    # A fold and a carved validation split belong to the dataset that the run was trained on.
    splits = split_rows(dataset.index, run.config.data) if is_own else stored_splits(dataset.index)
    splits = {name: rows for name, rows in splits.items() if len(rows)}
    splits["all"] = np.arange(len(dataset))
    split = split or next(name for name in ("test", "validation", "train") if name in splits)
    if split not in splits:
        raise unknown("split", split, splits, str(dataset.path))

    layout = run.layout.widened(dataset.index.people.max(), dataset.index.frame_pairs.max())
    if not is_own:
        _warn_of_crowds(dataset, layout)
    trained, groups = Trained(run, dataset, layout=layout), run.layout.schema.labels
    hosts.same([trained.step, run.fingerprint, dataset.fingerprint, split], "what they evaluate")
    with full_memory(trained.program.task):
        inferred = trained.infer(splits[split], explain=layout.labels_people)
    names = dataset.index.name[splits[split]].tolist()
    return {
        "step": trained.step,
        "split": split,
        "metrics": metrics_of(inferred, groups, MODELS[run.config.model.name]),
        "predictions": predictions_of(inferred, layout, names),
    }


def _warn_of_crowds(dataset: Dataset, layout: Layout) -> None:
    index = dataset.index
    if crowded := int(((index.people > layout.people) | (index.objects > layout.objects)).sum()):
        log.warning(
            f"{crowded} clips have more than the run's {layout.people} people or {layout.objects} "
            "objects in a frame, and keep the most confident."
        )
