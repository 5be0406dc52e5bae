"""Where boxes are and how they move, in units of a person's height.

Neither the frame's size nor its shape enters, so neither can give a label away.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int

from jaxsocial.graph.edge_features import track_motion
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
    moves = _moves(boxes, track, mask)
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


def solitary_geometry(
    boxes: Boxes,
    track: Int[Array, "batch frames slots"],
    mask: Bool[Array, "batch frames slots"],
    people: int,
) -> Float32[Array, "batch frames slots features"]:
    """Returns features of each box that follow from its own track alone.

    They are its kind and aspect, and the motion of its corners in units of its track's mean height.
    """
    boxes = jnp.where(mask[..., None], boxes, 0)
    moves = _moves(boxes, track, mask)
    mean_box = boxes - moves[-1]
    height = mean_box[..., 3:] - mean_box[..., 1:2]
    unit = jnp.where(height > 0, height, 1)
    features = [
        jnp.broadcast_to(np.arange(mask.shape[-1]) < people, mask.shape)[..., None],
        jnp.log(jnp.maximum((boxes[..., 2:] - boxes[..., :2]) / unit, MIN_SIDE)),
        *(move / unit for move in moves),
    ]
    return jnp.where(mask[..., None], jnp.concatenate(features, axis=-1, dtype=jnp.float32), 0)


def _moves(
    boxes: Boxes, track: Int[Array, "batch frames slots"], mask: Bool[Array, "batch frames slots"]
) -> list[Boxes]:
    """Returns the way to the track's previous box, to its next one, and from its mean box."""
    to_previous, to_next = (track_motion(boxes, track, mask, gap)[0] for gap in (-1, 1))
    return [to_previous, to_next, from_track_mean(boxes, track, mask)]


def _mirrored(move: Boxes) -> Boxes:
    left, top, right, bottom = jnp.unstack(move, axis=-1)
    return jnp.stack([-right, top, -left, bottom], axis=-1)
