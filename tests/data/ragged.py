"""Synthetic clips with every irregularity that a loader meets."""

import ml_dtypes
import numpy as np

from jaxsocial.data.records import LabelGroup, Scene, Schema
from jaxsocial.data.store import Dataset, Entry, write_dataset

GROUPS = {"act": LabelGroup(("x", "y", "z"), False), "mood": LabelGroup(("a", "b"), True)}
SCHEMA = Schema(GROUPS, box_width=6, frame_width=4, feature_dtype="float32")


def scene(seed, frames=None, dtype="float32", most=(2, 2)):
    """1 to 7 frames, some empty. Every 7th clip has no boxes, and every 4th no `mood`."""
    rng = np.random.default_rng(seed)
    frames, act = frames or 1 + seed % 7, seed % 3
    counts = rng.integers(np.add(most, 1), size=(frames, 2)) * (seed % 7 != 3)
    kinds = [rng.permutation(np.arange(sum(pair)) < pair[0]) for pair in counts]
    frame, is_person = np.repeat(np.arange(frames), counts.sum(1)), np.concatenate(kinds)
    corner = 40 * rng.random((len(frame), 2), np.float32)
    dtype = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}[dtype]
    labels = {"act": np.arange(3) == act, "mood": rng.random(2) < 0.5}
    return Scene(
        size=(64 + seed, 60),
        source_frames=np.arange(frames, dtype=np.int32),
        frame=frame.astype(np.int32),
        boxes=np.hstack([corner, corner + rng.uniform(4, 20, corner.shape).astype(np.float32)]),
        is_person=is_person,
        category=np.zeros(len(frame), np.int32),
        track=rng.integers(-1, 3, len(frame), np.int32),
        score=rng.random(len(frame), np.float32),
        box_features=(rng.normal(1, 1, (len(frame), 6)) + 2 * np.eye(6)[act]).astype(dtype),
        frame_features=rng.normal(-2, 3, (frames, 4)).astype(dtype),
        labels=labels if seed % 4 else {"act": labels["act"]},
    )


def entries(count=60, **options):
    """Of ten groups, two are for validation and two for testing."""
    splits = ["train"] * 6 + ["validation"] * 2 + ["test"] * 2
    return [
        Entry(f"clip{i}", splits[i % 10], f"g{i % 10}", scene(i, **options)) for i in range(count)
    ]


def write(path, rows, schema=SCHEMA):
    write_dataset(path, schema, iter(rows), total=len(rows))
    return Dataset(path)
