"""How much of their videos a dataset's clips cover."""

import numpy as np

from jaxsocial.data.records import Scene
from jaxsocial.data.store import Dataset

CLIPS_READ = 25


def clip_frames(dataset: Dataset) -> tuple[int, int] | None:
    """The usual and the longest length in source frames, among clips spread over the dataset."""
    if dataset.schema.is_views:
        return None
    rows = np.unique(np.linspace(0, len(dataset) - 1, CLIPS_READ).astype(int))
    spans = [_span(dataset[row]) for row in rows.tolist()]  # type: ignore[arg-type]
    return round(float(np.median(spans))), max(spans)


def _span(scene: Scene) -> int:
    """Each stored frame is the middle of an equal part of the clip."""
    if scene.num_frames < 2:
        return 1
    return max(round(int(np.ptp(scene.source_frames)) * (1 + 1 / (scene.num_frames - 1))), 1)


def clip_seconds(dataset: Dataset) -> float | None:
    """Returns the median length of the clips whose length is known, or None without any."""
    known = dataset.index.seconds[dataset.index.seconds > 0]
    return float(np.median(known)) if len(known) else None
