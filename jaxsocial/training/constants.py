"""Computes what stays constant while a run trains, from its config and its training data alone.

That is its length and stages, the model's buffers, the weights of classes and examples, and the
statistics of its features.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32, UInt32

from jaxsocial.config.schema import Config, steps_of, traced_values
from jaxsocial.data.records import Level
from jaxsocial.data.spec import BatchSpec
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError, unknown
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.models import model_class
from jaxsocial.models.base import LabelCounts
from jaxsocial.runtime.devices import DATA

# The sizes of two samples, so that the cost does not grow with the dataset.
RECORDS_FITTED = 4096  # which `Model.fit` may read
RECORDS_MEASURED = 512  # for the statistics of features


class RunParams(NamedTuple):
    """The arguments of the step that it never changes, and that may differ between runs."""

    settings: dict[str, Float[Array, ""]]  # the config's traced values, by dotted key
    seed: UInt32[Array, ""]
    examples: Int32[Array, ""]  # in the training split
    steps: Int32[Array, ""]  # at which the run is done, and its state freezes
    # Where each stage's schedule begins, and the last one ends. An extended run may pass that.
    bounds: Int32[Array, " stages_and_1"]
    stats: dict[str, FeatureStats]
    buffers: dict[str, Array]  # from `Model.fit`
    class_weights: dict[str, Float[Array, " classes"]]  # of the label groups that have any


def make_run_params(
    config: Config,
    examples: int,
    stats: dict[str, FeatureStats],
    buffers: dict[str, np.ndarray] | None = None,
    planned: int | None = None,
    class_weights: dict[str, np.ndarray] | None = None,
) -> RunParams:
    """Returns the `RunParams` of a run that began with `planned` steps, by default with all.

    The last stage takes any added steps. A cosine stretches over them, since it would otherwise
    stay at its floor, which by default is a rate of 0.
    """
    settings = {key: np.float32(value) for key, value in traced_values(config).items()}
    steps, bounds = steps_of(config.train, examples), stage_bounds(config, examples, planned)
    counts = np.uint32(config.seed), np.int32(examples), np.int32(steps), bounds
    return RunParams._make([settings, *counts, stats, buffers or {}, class_weights or {}])


def stage_bounds(config: Config, examples: int, planned: int | None = None) -> np.ndarray:
    """Returns `RunParams.bounds`."""
    steps, stages = steps_of(config.train, examples), model_class(config.model).stages(config.model)
    fractions = np.cumsum([0, *(stage.fraction for stage in stages)])
    bounds = np.round(fractions / fractions[-1] * (planned or steps)).astype(np.int32)
    if config.train.schedule == "cosine":
        bounds[-1] = steps
    return bounds


def batch_spec(
    config: Config, dataset: Dataset, levels: tuple[Level, ...] | None = None
) -> BatchSpec:
    """Returns the shape of a run's batches. Refuses a model that cannot read the dataset.

    `levels` are those of the labels to learn, by default all that the model can.
    """
    model = model_class(config.model)
    if model.reads_views != dataset.schema.is_views:
        kinds = ("scenes of boxes", "vectors (views)")
        raise UserError(
            f"The model '{config.model.name}' reads {kinds[model.reads_views]}, and {dataset.path} "
            f"holds {kinds[dataset.schema.is_views]}. Choose another config or dataset."
        )
    reads = model.reads_pixels(config.model), model.reads_features(config.model)
    return BatchSpec.of(config.data, dataset.schema, dataset.index, levels or model.levels, *reads)


def fit_buffers(
    config: Config,
    spec: BatchSpec,
    dataset: Dataset,
    rows: np.ndarray,
    max_records: int = RECORDS_FITTED,
) -> dict[str, np.ndarray]:
    """Returns what the model fits on the labels of the training `rows`, and on a sample of them."""
    records = (dataset[row] for row in sample_of(rows, max_records).tolist())  # read if asked
    labels = _label_counts(spec, dataset, rows)
    return model_class(config.model).fit(config.model, spec, labels, records)


def cumulative_weights(
    config: Config, spec: BatchSpec, dataset: Dataset, rows: np.ndarray
) -> np.ndarray | None:
    """Returns the running sum of the rows' sampling weights, or None to draw each once an epoch."""
    labels = _label_counts(spec, dataset, rows)
    weights = model_class(config.model).sample_weights(config.model, labels)
    if weights is None:
        return None
    if not weights.any():
        raise UserError("No training example has a label to learn. Check data.labels.")
    total = np.cumsum(weights, dtype=np.float64)
    return total / total[-1]


def fit_class_weights(
    config: Config, spec: BatchSpec, dataset: Dataset, rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns `train.class_weights` as an array `[classes]` for each label group that it weights.

    `balanced` is scikit-learn's `labels / (classes * count)`, over the classes that the training
    `rows` have. A multi-label group's positives are weighted alike: a dataset does not count its
    negatives, since it does not list which clips, people or pairs are labelled.
    """
    if not isinstance(config.train.class_weights, str):
        return _named_weights(config.train.class_weights or {}, spec)
    weights = {}
    for name, labels in _label_counts(spec, dataset, rows).items():
        counts = np.asarray(labels.sum(0), np.float64)
        target = counts.sum() / max(np.count_nonzero(counts), 1)
        weights[name] = np.where(counts > 0, target / np.maximum(counts, 1), 1).astype(np.float32)
    return weights


def _named_weights(by_name: dict[str, float], spec: BatchSpec) -> dict[str, np.ndarray]:
    groups = spec.schema.labels
    weights: dict[str, np.ndarray] = {}
    # A weight for GROUP/CLASS comes last, so that it wins over one for CLASS.
    for key, weight in sorted(by_name.items(), key=lambda item: len(item[0])):
        matches = [
            (name, group.names.index(label))
            for name, group in groups.items()
            if (label := key if key in group.names else key.removeprefix(f"{name}/")) in group.names
        ]
        if not matches:
            known = [label for group in groups.values() for label in group.names]
            raise unknown("class", key, known, "train.class_weights")
        for name, index in matches:
            weights.setdefault(name, np.ones(len(groups[name].names), np.float32))[index] = weight
    return weights


def _label_counts(spec: BatchSpec, dataset: Dataset, rows: np.ndarray) -> LabelCounts:
    return {name: dataset.label_counts[name][rows] for name in spec.schema.labels}


class BatchMoments(NamedTuple):
    """The count, mean and summed squared deviations of one input in one batch."""

    size: Float[Array, ""]
    mean: Float[Array, " features"]
    squares: Float[Array, " features"]


def sample_of(rows: np.ndarray, max_rows: int = RECORDS_MEASURED) -> np.ndarray:
    """Returns at most `max_rows` of `rows`, evenly spaced."""
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), max_rows)).astype(int)]


def batch_moments(values: dict[str, tuple[Array, Array]]) -> dict[str, BatchMoments]:
    """Returns the moments of named `(values [..., features], mask [...])`, over the axis `DATA`."""
    parts = {}
    for name, (x, mask) in values.items():
        x, mask = x.reshape(-1, x.shape[-1]).astype(jnp.float32), mask.reshape(-1, 1)
        count, total = lax.psum((mask.sum(dtype=jnp.float32), x.sum(0, where=mask)), DATA)
        mean = total / jnp.maximum(count, 1)
        parts[name] = BatchMoments(
            count, mean, lax.psum(jnp.square(x - mean).sum(0, where=mask), DATA)
        )
    return parts


def combine_moments(batches: Sequence[dict[str, BatchMoments]]) -> dict[str, FeatureStats]:
    """Returns each input's statistics, from its moments in several batches."""
    return {name: _combine([batch[name] for batch in batches]) for name in batches[0]}


def _combine(parts: Sequence[BatchMoments]) -> FeatureStats:
    counts, means, squares = (np.array(column, np.float64) for column in zip(*parts, strict=True))
    total = max(counts.sum(), 1)
    mean = counts @ means / total
    variance = (squares.sum(0) + counts @ (means - mean) ** 2) / total
    # A floor, so that a feature that is all but constant in training is not blown up later.
    variance += 1e-2 * np.median(variance) + 1e-4 * mean**2
    std = np.sqrt(np.where(variance > 1e-20, variance, 1))
    return FeatureStats._make(values.astype(np.float32) for values in (mean, std))
