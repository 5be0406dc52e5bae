"""The views as the decoders rebuild them: coded, centred, and together of length about 1.

A feature is standardised or, with `bins`, coded by its quantiles. Both are a clipped
(x - start) * slope, with one such ramp for each bin.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsocial.data.batch import ViewsBatch
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError, unknown
from jaxsocial.layers.pooling import masked_pool
from jaxsocial.models.subspace.config import SubspaceConfig

_SCALES = ("start", "slope", "mean", "gain")
_MAX_DEVIATIONS = 10.0  # one wild value must not decide h
_TAIL = 0.01  # of a feature's values, below the first bin and above the last


def view_widths(config: SubspaceConfig, spec: BatchSpec) -> dict[str, int]:
    """Returns the widths of the views that the run reads, in the dataset's order."""
    views = spec.schema.views
    for name in config.views or ():
        if name not in views:
            raise unknown("view", name, views, "model.views")
    if not views:
        raise UserError("The subspace model needs views, and this dataset has only lists of ids.")
    return {name: view.width for name, view in views.items() if name in (config.views or views)}


def fit_scales(
    config: SubspaceConfig, spec: BatchSpec, records: Sequence[Any]
) -> dict[str, np.ndarray]:
    """Fits the buffers that `targets` reads, and the views' `sparsity`, on training records."""
    widths = view_widths(config, spec)
    bins = min(config.bins, max(config.most_codes // sum(widths.values()), 1))
    buffers: dict[str, np.ndarray] = {}
    variance = zeros = 0.0
    for number, (name, width) in enumerate(widths.items()):
        rows = [r.vectors[name].astype(np.float32).mean(0) for r in records if name in r.vectors]
        x = np.array(rows or np.zeros((1, width)), np.float32)
        start, slope = _quantile_ramps(x, bins) if bins else _standardizing_ramp(x)
        codes = _encode(x, start, slope, bins)
        spread = codes.var(0).reshape(start.shape)
        variance, zeros = variance + spread.sum(), zeros + (x == 0).mean(0).sum()
        # A feature's outer bins vary less than its middle ones, and are to count as much.
        gain = np.sqrt(spread.mean(0) * _inverse(spread)).ravel()
        arrays = zip(_SCALES, (start, slope, codes.mean(0), gain), strict=True)
        buffers |= {f"{key}{number}": array for key, array in arrays}
    overall = {"length": np.sqrt(variance) or 1, "sparsity": zeros / sum(widths.values())}
    return buffers | {key: np.array(value, np.float32) for key, value in overall.items()}


def targets(
    config: SubspaceConfig, spec: BatchSpec, batch: ViewsBatch, buffers: Mapping[str, Array]
) -> tuple[list[Float[Array, "batch codes"]], list[Bool[Array, " batch"]]]:
    """Returns each view, and where it is present. A view of several vectors is their mean."""
    views, present = [], []
    for number, name in enumerate(view_widths(config, spec)):
        start, slope, mean, gain = (buffers[f"{key}{number}"] for key in _SCALES)
        x = masked_pool(batch.vectors[name], batch.present[name], (1,))
        views.append((_encode(x, start, slope, config.bins) - mean) * (gain / buffers["length"]))
        # A view that never varied in training, or never came, says nothing.
        present.append(batch.present[name].any(1) & jnp.any(slope > 0))
    return views, present


def _encode(x: Any, start: Any, slope: Any, bins: int) -> Any:
    """Returns `[examples, features]` as `[examples, bins * features]`, in NumPy or JAX."""
    low, high = (0, 1) if bins else (-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
    return ((x[:, None] - start) * slope).clip(low, high).reshape(len(x), -1)


def _standardizing_ramp(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean and the inverse deviation.

    The variance is divided by the fraction of non-zero values, so that a rare word stays small.
    """
    exact = x.astype(np.float64)
    spread = exact.std(0) / np.sqrt(np.maximum((x != 0).mean(0), 1e-9))
    return exact.mean(0)[None].astype(np.float32), _inverse(spread)[None]


def _quantile_ramps(x: np.ndarray, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns ramps from 0 to 1 between a feature's quantiles (Gorishniy et al., 2022).

    The quantiles are of distinct values, so that a sparse or binary feature fills all its bins.
    """
    levels = np.linspace(_TAIL, 1 - _TAIL, bins + 1)
    edges = np.array([np.quantile(np.unique(column), levels) for column in x.T], np.float32).T
    return edges[:-1], _inverse(np.diff(edges, axis=0))


def _inverse(spread: np.ndarray) -> np.ndarray:
    """Returns 1 / spread, or 0 for a feature that is constant in training."""
    return np.divide(1, spread, np.zeros_like(spread), where=spread > 1e-30).astype(np.float32)
