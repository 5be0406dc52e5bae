"""Measures the mean and standard deviation of a model's inputs, on training data alone."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsocial.layers.dense import FeatureStats
from jaxsocial.runtime.devices import DATA

MAX_EXAMPLES = 512  # so that the cost does not grow with the dataset


class BatchMoments(NamedTuple):
    """The count, mean and summed squared deviations of one input in one batch."""

    size: Float[Array, ""]
    mean: Float[Array, " features"]
    squares: Float[Array, " features"]


def sample_of(rows: np.ndarray, max_rows: int = MAX_EXAMPLES) -> np.ndarray:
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


def combine(batches: Sequence[dict[str, BatchMoments]]) -> dict[str, FeatureStats]:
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
