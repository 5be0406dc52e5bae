"""Trains one run, from a config and a dataset."""

from pathlib import Path
from typing import Any

from jaxsocial import hosts
from jaxsocial.config import Config
from jaxsocial.data.folds import split_rows
from jaxsocial.data.layout import Layout
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError, unknown
from jaxsocial.models import MODELS
from jaxsocial.paths import resolved, to_path
from jaxsocial.progress import log
from jaxsocial.training import devices
from jaxsocial.training.changes import extends
from jaxsocial.training.checkpoints import Checkpoints
from jaxsocial.training.claim import NewRun, begin_runs, claimed
from jaxsocial.training.constants import steps_of
from jaxsocial.training.evaluation import find_metric, metric_names
from jaxsocial.training.faults import full_memory
from jaxsocial.training.grid import Member
from jaxsocial.training.loop import fit
from jaxsocial.training.placement import placements, training_program
from jaxsocial.training.run import SWEEP_MANIFEST, Run, check_destination, has_trained, is_run
from jaxsocial.training.step import Task


def task_for(config: Config, dataset: Dataset) -> Task:
    """Refuses a config that does not fit the dataset."""
    model = MODELS[config.model.name]
    if model.reads_views != dataset.schema.is_views:
        kinds = ("scenes of boxes", "vectors (views)")
        raise UserError(
            f"The model '{config.model.name}' reads {kinds[model.reads_views]}, and {dataset.path} "
            f"holds {kinds[dataset.schema.is_views]}. Choose another config or dataset."
        )
    reads = model.reads_pixels(config.model), model.reads_features(config.model)
    layout = Layout.of(config.data, dataset.schema, dataset.index, model.levels, *reads)
    names = metric_names(layout.schema.labels, model)
    if find_metric(config.train.best_by, names) is None:
        raise unknown("metric", config.train.best_by, names, "train.best_by")
    task = Task(config, layout, devices.local_target(config.train))
    task.network()
    placements(task, 1)
    return task


def train_run(config: Config, dataset: Dataset, out: str | Path, overwrite: bool) -> dict[str, Any]:
    """Trains or resumes the run in `out`, and returns its result."""
    task, splits = task_for(config, dataset), split_rows(dataset, config.data)
    steps_of(config.train, len(splits["train"]))  # every refusal comes before anything is written
    out = to_path(out)
    owner = to_path(hosts.on_first(lambda: str(_owner(out, config, len(splits["train"])))))
    with claimed(owner), full_memory(task):
        [run] = begin_runs(task, dataset, [NewRun(out, config, splits)], overwrite)
        if result := hosts.on_first(lambda: _standing_result(run)):
            log.info(f"{out} is already trained.")
        else:
            splits = run.splits(dataset)
            _tell_of_schedule(run, len(splits["train"]))
            [result] = fit(training_program(task, dataset, 1), [Member(run, splits)])
    if result["diverged"]:
        raise UserError(
            f"{out} diverged: its loss was not finite after step {result['step']}. Lower "
            "train.learning_rate, and pass --overwrite."
        )
    if result["split"] is None:
        log.warning(
            "No labelled clips were held out, so there is no score. Prepare a test split, or score "
            "other clips with 'jaxsocial evaluate --data'."
        )
    return result


def _owner(out: Path, config: Config, examples: int) -> Path:
    """Returns the folder to lock, which for a member of a sweep is the sweep."""
    check_destination(out)
    sweep = resolved(out).parent.parent
    if not is_run(out) or not (sweep / SWEEP_MANIFEST).is_file():
        return out
    if has_trained(out) and extends(Run(out).config, config, examples):
        raise UserError(
            f"{out} belongs to the sweep {sweep}, whose table counts on its length. Copy it "
            "elsewhere, and extend the copy."
        )
    return sweep


def _standing_result(run: Run) -> dict[str, Any] | None:
    """Returns a finished run's result, unless a damaged checkpoint has to be trained again."""
    result = run.result
    if result and not result["diverged"]:
        checkpoints = Checkpoints(run)
        if checkpoints.resume() < result["step"] or checkpoints.best != result["checkpoint"]:
            return None  # the stored one stays until the new one replaces it
    return result


def _tell_of_schedule(run: Run, examples: int) -> None:
    steps, planned = (steps_of(config.train, examples) for config in (run.config, run.planned))
    if steps != planned:
        is_cosine = run.config.train.schedule == "cosine"
        schedule = (
            "a cosine that ends there" if is_cosine else f"the schedule of its first {planned}"
        )
        log.info(f"Extending the run to {steps} steps, on {schedule}.")
