"""A synthetic dataset for timing the subspace model."""

from pathlib import Path

import numpy as np

from jaxsocial.data.records import FEATURE_DTYPES, LabelGroup, Schema, View, Views
from jaxsocial.data.store import Entry, write_dataset

VIEWS = ("visual", "audio", "motion")


def write_clips(path: Path, clips: int, width: int = 2048, labels: int = 63) -> None:
    """Synthetic clips of the paper's shape: one to three labels, which shift three noisy views."""
    rng = np.random.default_rng(0)
    shifts = 0.3 * rng.standard_normal((labels, len(VIEWS), 1, width), np.float32)
    noise = rng.standard_normal(1 << 22, np.float32)

    def entry(number: int) -> Entry:
        own = np.unique((rng.integers(labels) + np.arange(rng.integers(1, 4))) % labels)
        x = noise[rng.integers(len(noise) - shifts[0].size) :][: shifts[0].size]
        x = (shifts[own].sum(0) + x.reshape(shifts[0].shape)).astype(FEATURE_DTYPES["bfloat16"])
        record = Views(dict(zip(VIEWS, x, strict=True)), labels={"label": own})
        return Entry(str(number), "train", "", record)

    group = LabelGroup(tuple(map(str, range(labels))), multi=True)
    schema = Schema({"label": group}, 0, 0, "bfloat16", views=dict.fromkeys(VIEWS, View(width)))
    write_dataset(path, schema, map(entry, range(clips)), total=clips)
