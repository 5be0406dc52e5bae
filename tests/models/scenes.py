"""A batch of awkward clips, with garbage wherever a mask is false."""

import numpy as np

from jaxsocial.core.rows import Rows
from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.records import LabelGroup, Schema
from jaxsocial.data.spec import BatchSpec

LABELS = {"one": LabelGroup(("a", "b", "c"), False), "many": LabelGroup(("d", "e"), True)}


def random_batch(frames=5, people=2, objects=2, box_width=3, frame_width=2):
    """Clips: full length, short with an empty frame, no objects, no people, and empty."""
    rng, clips = np.random.default_rng(0), 5
    shape = (clips, frames, people + objects)
    frame_mask = np.arange(frames) < np.array([frames, 3, frames, frames, 0])[:, None]
    mask = (rng.random(shape) < 0.85) & frame_mask[..., None]
    mask[1, 1:2] = mask[2, :, people:] = mask[3, :, :people] = False

    def spoiled(values, mask):
        return np.where(mask[..., None], values, np.nan).astype("f4")

    corner = rng.uniform(0, 100, (*shape, 2))
    boxes = np.concatenate([corner, corner + rng.uniform(10, 50, corner.shape)], -1)
    table = spoiled(rng.normal(size=(mask.size, box_width)), mask.ravel())
    frame_features = spoiled(rng.normal(size=(clips, frames, frame_width)), frame_mask)
    batch = SceneBatch(
        frame_mask=frame_mask,
        mask=mask,
        boxes=spoiled(boxes, mask),
        track=rng.permuted(np.broadcast_to(np.arange(shape[-1]) - 1, shape), axis=-1),
        size=np.full((clips, 2), 150, "f4"),
        box_features=Rows(table, np.arange(mask.size).reshape(shape)) if box_width else None,
        frame_features=frame_features if frame_width else None,
        labels={
            "one": np.eye(3, dtype=bool)[rng.integers(3, size=clips)],
            "many": rng.random((clips, 2)) < 0.5,
        },
        labelled={"one": np.ones(clips, bool), "many": np.arange(clips) != 1},
        seed=np.zeros(clips, "u4"),
    )
    return batch, BatchSpec(
        frames, people, objects, Schema(LABELS, box_width, frame_width, "float32")
    )
