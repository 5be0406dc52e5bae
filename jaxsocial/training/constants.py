"""A member's `Constants`, on the host."""

import math

import numpy as np

from jaxsocial.config import Config, TrainConfig, traced_values
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.layers.standardized import Moments
from jaxsocial.models import MODELS
from jaxsocial.models.contract import LabelCounts
from jaxsocial.training.moments import sample_of
from jaxsocial.training.step import Constants, Task

RECORDS_FITTED = 4096


def steps_of(train: TrainConfig, examples: int) -> int:
    steps = train.steps or math.ceil((train.epochs or 0) * examples / train.batch_size)
    if steps > np.iinfo(np.int32).max:
        raise UserError(f"train.epochs={train.epochs} makes {steps:,} steps. Use fewer epochs.")
    return steps


def constants_of(
    config: Config,
    examples: int,
    moments: dict[str, Moments],
    fitted: dict[str, np.ndarray] | None = None,
    planned: int | None = None,
) -> Constants:
    """Returns the constants of a run that began with `planned` steps, or else with all.

    The last stage takes any added steps. A cosine stretches over them, since it would otherwise
    stay at its floor, which by default is a rate of 0.
    """
    values = {key: np.float32(value) for key, value in traced_values(config).items()}
    steps = steps_of(config.train, examples)
    shares = np.cumsum([0, *(s.share for s in MODELS[config.model.name].stages(config.model))])
    bounds = np.round(shares / shares[-1] * (planned or steps)).astype(np.int32)
    if config.train.schedule == "cosine":
        bounds[-1] = steps
    counts = np.uint32(config.seed), np.int32(examples), np.int32(steps), bounds
    return Constants._make([values, *counts, moments, fitted or {}])


def fitted_on(
    task: Task, config: Config, dataset: Dataset, rows: np.ndarray
) -> dict[str, np.ndarray]:
    """What the model fits on the training `rows` of the member with this `config`."""
    if task.model.fit is None:
        return {}
    records = (dataset[row] for row in sample_of(rows, RECORDS_FITTED).tolist())  # read if asked
    return task.model.fit(config.model, task.layout, _label_counts(task, dataset, rows), records)


def cumulative_weights(task: Task, dataset: Dataset, rows: np.ndarray) -> np.ndarray | None:
    """Of the model's sampler, ending at 1. None: each row comes once an epoch."""
    sampler = task.model.sampler
    weights = sampler(task.config.model, _label_counts(task, dataset, rows)) if sampler else None
    if weights is None:
        return None
    if not weights.any():
        raise UserError("No training example has a label to learn. Check data.labels.")
    total = np.cumsum(weights, dtype=np.float64)
    return total / total[-1]


def _label_counts(task: Task, dataset: Dataset, rows: np.ndarray) -> LabelCounts:
    return {name: dataset.label_counts[name][rows] for name in task.layout.schema.labels}
