"""Training and evaluating one run, from paths and a config."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxsocial.config import Config
from jaxsocial.data.layout import Layout
from jaxsocial.data.splits import split_rows, stored_splits
from jaxsocial.data.store import Dataset, is_dataset
from jaxsocial.errors import UserError, unknown
from jaxsocial.models import MODELS
from jaxsocial.progress import log
from jaxsocial.training import devices
from jaxsocial.training.constants import steps_of
from jaxsocial.training.evaluation import metric_names, metrics_of, named_scores
from jaxsocial.training.loop import Member, fit
from jaxsocial.training.placement import placements, training_program
from jaxsocial.training.run import Run
from jaxsocial.training.step import Task
from jaxsocial.training.trained import Trained


def task_for(config: Config, dataset: Dataset) -> Task:
    """Refuses a config that does not fit the dataset."""
    devices.cache_compilations()
    model = MODELS[config.model.name]
    if model.reads_views != dataset.schema.is_views:
        kinds = ("scenes of boxes", "vectors (views)")
        raise UserError(
            f"The model '{config.model.name}' reads {kinds[model.reads_views]}, and {dataset.path} "
            f"holds {kinds[dataset.schema.is_views]}. Choose another config or dataset."
        )
    pixels = model.reads_pixels(config.model)
    layout = Layout.of(config.data, dataset.schema, dataset.index, model.levels, pixels)
    if config.train.best_by not in (names := metric_names(layout.schema.labels, model)):
        raise unknown("metric", config.train.best_by, names, "train.best_by")
    task = Task(config, layout, devices.local_target(config.train))
    task.network()
    placements(task, 1)
    return task


def train_run(config: Config, dataset: Dataset, out: str | Path, overwrite: bool) -> dict[str, Any]:
    task, splits = task_for(config, dataset), split_rows(dataset.index, config.data)
    steps_of(config.train, len(splits["train"]))  # every refusal comes before anything is written
    run = Run.begin(out, config, dataset, task.layout, overwrite, task.sources)
    if result := run.result:
        log.info(f"{out} is already trained.")
    else:
        [result] = fit(training_program(task, dataset, 1), [Member(run, splits)])
    if result["diverged"]:
        raise UserError(
            f"{out} diverged: its loss was not finite after step {result['step']}. Lower "
            "train.learning_rate, and pass --overwrite."
        )
    return result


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
    inferred = trained.infer(splits[split])
    names = dataset.index.name[splits[split]].tolist()
    return {
        "step": trained.step,
        "split": split,
        "metrics": metrics_of(inferred, groups, MODELS[run.config.model.name]),
        "predictions": named_scores(inferred, groups, names),
    }


def _warn_of_crowds(dataset: Dataset, layout: Layout) -> None:
    index = dataset.index
    if crowded := int(((index.people > layout.people) | (index.objects > layout.objects)).sum()):
        log.warning(
            f"{crowded} clips have more than the run's {layout.people} people or {layout.objects} "
            "objects in a frame, and keep the most confident."
        )
