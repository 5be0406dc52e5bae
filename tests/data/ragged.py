"""Synthetic clips with every irregularity that a loader meets."""

import ml_dtypes
import numpy as np

from jaxsocial.data.loading.sampler import training_plans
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


def save_clips(path, scenes, **changes):
    """Padded to 7 frames of 4 slots, with NaN outside the masks."""
    count = len(scenes)
    arrays = {
        "mask": np.zeros((count, 7, 4), bool),
        "frame_mask": np.arange(7) < np.array([[scene.num_frames] for scene in scenes]),
        "frame_features": np.full((count, 7, 4), np.nan),
        "size": [scene.size for scene in scenes],
    }
    for i, scene in enumerate(scenes):
        at = i, scene.frame, np.arange(len(scene.frame)) - np.searchsorted(scene.frame, scene.frame)
        arrays["mask"][at] = True
        arrays["frame_features"][i, : scene.num_frames] = scene.frame_features
        for key in ("box_features", "boxes", "is_person", "track", "score"):
            values = getattr(scene, key)
            empty = np.zeros((count, 7, 4, *values.shape[1:]), values.dtype)
            arrays.setdefault(key, empty)[at] = values
    np.savez(path, **arrays | changes)
    return path


def training_plan(rows, seed, steps, batch_size):
    """Of a single run."""
    return training_plans([rows], [seed], steps[None], batch_size)[0]
