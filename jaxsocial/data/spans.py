"""How much of their videos a dataset's clips cover."""

import numpy as np
from jaxtyping import Real

from jaxsocial.data.records import Record, Scene
from jaxsocial.data.store import Dataset

CLIPS_READ = 25
OUTLIER = 4  # times the usual length


def clip_seconds(dataset: Dataset) -> tuple[float, float] | None:
    """Returns the lengths of a usual and of a long clip.

    It returns None for photos, and for a dataset that records no lengths.
    """
    index = dataset.index
    is_known = (index.seconds > 0) & (index.frames > 1)
    if 2 * is_known.sum() < len(is_known):
        return None
    usual, long = _usual_and_long(index.seconds[is_known])
    return round(usual, 5), round(long, 5)  # the index holds float32


def clip_frames(dataset: Dataset) -> tuple[int, int] | None:
    """Returns the same in source frames, among clips spread over the dataset."""
    if dataset.schema.is_views:
        return None
    rows = np.unique(np.linspace(0, len(dataset) - 1, CLIPS_READ).astype(int))
    usual, long = _usual_and_long(np.array([_span(dataset[row]) for row in rows.tolist()]))
    return round(usual), round(long)


def _usual_and_long(lengths: Real[np.ndarray, " clips"]) -> tuple[float, float]:
    """Returns the median and the 90th percentile, which a few very long clips do not move."""
    usual = np.quantile(lengths, 0.5, method="lower")
    long = np.quantile(lengths[lengths <= OUTLIER * usual], 0.9, method="lower")
    return float(usual), float(long)


def _span(scene: Record) -> int:
    """Returns a clip's length in frames. Each stored frame is the middle of an equal part."""
    if not isinstance(scene, Scene) or scene.num_frames < 2:
        return 1
    return max(round(int(np.ptp(scene.source_frames)) * (1 + 1 / (scene.num_frames - 1))), 1)
