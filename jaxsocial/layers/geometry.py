"""Where boxes are and how they move, in units of a person's height.

Neither the frame's size nor its shape enters, so neither can give a label away.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int

from jaxsocial.graph.band import shift
from jaxsocial.layers.pooling import masked_pool
from jaxsocial.layers.tracks import from_track_mean

Boxes = Float32[Array, "batch frames slots 4"]
MIN_SIDE = 1e-2


def box_geometry(
    boxes: Boxes,
    track: Int[Array, "batch frames slots"],
    mask: Bool[Array, "batch frames slots"],
    people: int,
) -> Float32[Array, "batch frames slots features"]:
    """Returns features of each box that need no pixels, and zeros for an empty slot.

    They are its kind, position and size, its offset from its frame's people, and the motion of its
    corners. The first `people` slots hold people.
    """
    boxes = jnp.where(mask[..., None], boxes, 0)
    is_person = mask & (np.arange(mask.shape[-1]) < people)
    # A clip without people is measured by its objects.
    anchors = jnp.where(is_person.any((1, 2), keepdims=True), is_person, mask)
    mean_box = masked_pool(boxes, anchors, (1, 2))[:, None, None]
    height = mean_box[..., 3:] - mean_box[..., 1:2]
    origin = jnp.tile((mean_box[..., :2] + mean_box[..., 2:]) / 2, 2)
    boxes = (boxes - origin) / jnp.where(height > 0, height, 1)

    centre, sides = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    offset = centre - masked_pool(centre, is_person, (2,))[:, :, None]
    ids = jnp.where(mask, track + 1, 0)
    moves = [_motion(boxes, ids, -1), _motion(boxes, ids, 1), from_track_mean(boxes, track, mask)]
    # Mirrored so that the others stand to the right: a step towards them looks one way only.
    on_the_right = offset[..., :1] > MIN_SIDE
    features = [
        is_person[..., None],
        centre,
        jnp.log(jnp.maximum(sides, MIN_SIDE)),
        offset,
        jnp.abs(offset),
        *(jnp.where(on_the_right, _mirrored(move), move) for move in moves),
    ]
    return jnp.where(mask[..., None], jnp.concatenate(features, axis=-1, dtype=jnp.float32), 0)


def _motion(boxes: Boxes, ids: Int[Array, "batch frames slots"], gap: int) -> Boxes:
    """Returns the displacement to the same track's box `gap` frames later, or zero without one.

    An id of 0 means no track.
    """
    same = (ids[..., :, None] == shift(ids, gap, axis=1)[..., None, :]) & (ids[..., :, None] > 0)
    return masked_pool(shift(boxes, gap, axis=1)[:, :, None] - boxes[:, :, :, None], same, (3,))


def _mirrored(move: Boxes) -> Boxes:
    left, top, right, bottom = jnp.unstack(move, axis=-1)
    return jnp.stack([-right, top, -left, bottom], axis=-1)
