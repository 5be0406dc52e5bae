"""What a scene model is given, and the augmentation that the step applies to it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int32, UInt32

from jaxsocial.data.order import mix
from jaxsocial.graph.rows import Rows

_MIRROR_STREAM = np.uint32(0xFFFF_FFFF)  # no frame has this number


class SceneBatch(NamedTuple):
    """Padded scenes. Whatever lies outside the masks means nothing."""

    frame_mask: Bool[Array, "batch frames"]
    mask: Bool[Array, "batch frames slots"]
    boxes: Float32[Array, "batch frames slots 4"]  # corners in pixels
    track: Int32[Array, "batch frames slots"]
    size: Float32[Array, "batch 2"]  # the frames' width and height
    box_features: Rows | None  # [batch, frames, slots, features]
    frame_features: Float[Array, "batch frames features"] | None
    labels: dict[str, Bool[Array, "batch classes"]]
    labelled: dict[str, Bool[Array, " batch"]]  # false for padding too
    seed: UInt32[Array, " batch"]  # 0 outside training
    invariants: Any = None  # see `Model.invariants`


def mirror_some(batch: SceneBatch) -> SceneBatch:
    """Mirrors the boxes of about half of the training examples."""
    chosen = (batch.seed != 0) & (mix(batch.seed, _MIRROR_STREAM) & 1 == 1)
    left, top, right, bottom = jnp.unstack(batch.boxes, axis=-1)
    width = batch.size[:, 0, None, None]
    mirrored = jnp.stack([width - right, top, width - left, bottom], axis=-1)
    return batch._replace(boxes=jnp.where(chosen[:, None, None, None], mirrored, batch.boxes))
