"""A member's `Constants`, on the host."""

import numpy as np

from jaxsocial.config.schema import Config, steps_of, traced_values
from jaxsocial.data.spec import BatchSpec
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.layers.standardized import FeatureStats
from jaxsocial.models import model_class
from jaxsocial.models.base import LabelCounts
from jaxsocial.training.stats import sample_of
from jaxsocial.training.step import Constants

RECORDS_FITTED = 4096


def constants_of(
    config: Config,
    examples: int,
    stats: dict[str, FeatureStats],
    buffers: dict[str, np.ndarray] | None = None,
    planned: int | None = None,
) -> Constants:
    """Returns the constants of a run that began with `planned` steps, or else with all.

    The last stage takes any added steps. A cosine stretches over them, since it would otherwise
    stay at its floor, which by default is a rate of 0.
    """
    values = {key: np.float32(value) for key, value in traced_values(config).items()}
    steps = steps_of(config.train, examples)
    shares = np.cumsum([0, *(s.fraction for s in model_class(config.model).stages(config.model))])
    bounds = np.round(shares / shares[-1] * (planned or steps)).astype(np.int32)
    if config.train.schedule == "cosine":
        bounds[-1] = steps
    counts = np.uint32(config.seed), np.int32(examples), np.int32(steps), bounds
    return Constants._make([values, *counts, stats, buffers or {}])


def batch_spec(config: Config, dataset: Dataset) -> BatchSpec:
    """Returns the shape of a run's batches. Refuses a model that cannot read the dataset."""
    model = model_class(config.model)
    if model.reads_views != dataset.schema.is_views:
        kinds = ("scenes of boxes", "vectors (views)")
        raise UserError(
            f"The model '{config.model.name}' reads {kinds[model.reads_views]}, and {dataset.path} "
            f"holds {kinds[dataset.schema.is_views]}. Choose another config or dataset."
        )
    reads = model.reads_pixels(config.model), model.reads_features(config.model)
    return BatchSpec.of(config.data, dataset.schema, dataset.index, model.levels, *reads)


def fit_buffers(
    config: Config, spec: BatchSpec, dataset: Dataset, rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns what the model fits on the training `rows`."""
    records = (dataset[row] for row in sample_of(rows, RECORDS_FITTED).tolist())  # read if asked
    labels = _label_counts(spec, dataset, rows)
    return model_class(config.model).fit(config.model, spec, labels, records)


def cumulative_weights(
    config: Config, spec: BatchSpec, dataset: Dataset, rows: np.ndarray
) -> np.ndarray | None:
    """Returns the model's sample weights, summed up to 1, or None to draw each row once."""
    labels = _label_counts(spec, dataset, rows)
    weights = model_class(config.model).sample_weights(config.model, labels)
    if weights is None:
        return None
    if not weights.any():
        raise UserError("No training example has a label to learn. Check data.labels.")
    total = np.cumsum(weights, dtype=np.float64)
    return total / total[-1]


def _label_counts(spec: BatchSpec, dataset: Dataset, rows: np.ndarray) -> LabelCounts:
    return {name: dataset.label_counts[name][rows] for name in spec.schema.labels}
