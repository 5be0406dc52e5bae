"""Resamples a dataset of another frame rate than a run's, as the run would have sampled it."""

from typing import Any

import numpy as np
from jaxtyping import Float64

from jaxsocial.data.records import Record, Records, Scene, Schema
from jaxsocial.data.store import Dataset
from jaxsocial.extract.resample import resample
from jaxsocial.extract.sampling import frames_within, is_same_rate, sample


def at_rate_of(schema: Schema, dataset: Dataset) -> Records:
    """Returns the dataset's records, resampled if a run with this `schema` has another rate."""
    wanted, stored = schema.extraction or {}, dataset.schema.extraction or {}
    rate, other = wanted.get("sample_rate"), stored.get("sample_rate")
    if schema.is_views or rate is None or other is None or is_same_rate(rate, other):
        return dataset
    return _Retimed(dataset, stored, wanted)


class _Retimed:
    def __init__(self, dataset: Dataset, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
        self.schema = dataset.schema
        self._dataset, self._stored, self._wanted = dataset, stored, wanted

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, row: int) -> Record:
        scene, seconds = self._dataset[row], float(self._dataset.index.seconds[row])
        if not isinstance(scene, Scene) or not seconds:
            return scene
        times = _instants(seconds, self._stored)
        if len(times) != scene.num_frames:  # an annotated clip that has frames of its own
            times = np.arange(scene.num_frames) * seconds / scene.num_frames
        return resample(scene, times, _instants(seconds, self._wanted), self.schema.labels)


def _instants(seconds: float, extraction: dict[str, Any]) -> Float64[np.ndarray, " frames"]:
    rate = extraction["sample_rate"]
    total = frames_within(seconds, rate)
    return sample(total, extraction["frames"], extraction.get("offsets")) / rate
