"""How one box stands to another, in terms that do not change when a scene is moved or scaled."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int

from jaxsocial.core.boxes import iou
from jaxsocial.graph.band import shift

EDGE_FEATURES = (
    "offset_x",  # from the receiver's centre to the sender's
    "offset_y",
    "distance",
    "log_width_ratio",  # the sender's over the receiver's
    "log_height_ratio",
    "iou",
    "velocity_x",  # the sender's less the receiver's
    "velocity_y",
    "approach",  # the speed at which their distance shrinks
    "frame_gap",  # the sender's frame less the receiver's
    "same_track",
    "receiver_is_object",
    "sender_is_object",
    "weight",
)
SPEED_GAIN = 10  # a box moves a small part of its height in a frame


def edge_features(
    receiver: Mapping[str, Array], sender: Mapping[str, Array], weight: Float[Array, "*edges"]
) -> Float32[Array, "*edges features"]:
    """Returns the `EDGE_FEATURES` of edges, and zeros where the `weight` is 0.

    Lengths are in units of the two boxes' mean height, and compressed by asinh.

    Args:
        receiver: the `box`, `velocity`, `frame`, `track` and `kind` of each edge's receiver.
        sender: the same of its sender. Both broadcast against `weight`.
        weight: each edge's weight.
    """
    boxes = receiver["box"], sender["box"]
    receiver_sides, sender_sides = (jnp.maximum(box[..., 2:] - box[..., :2], 0) for box in boxes)
    unit = (receiver_sides[..., 1:] + sender_sides[..., 1:]) / 2
    unit = jnp.where(unit > 0, unit, 1)
    offset = (centres(boxes[1]) - centres(boxes[0])) / unit
    # The small terms keep the values and gradients of a self-loop and of a flat box finite.
    distance = jnp.sqrt(jnp.square(offset).sum(-1) + 1e-6)
    ratio = jnp.log((sender_sides + 0.01 * unit) / (receiver_sides + 0.01 * unit))
    velocity = SPEED_GAIN * (sender["velocity"] - receiver["velocity"]) / unit
    columns = [
        *jnp.unstack(jnp.arcsinh(offset), axis=-1),
        jnp.arcsinh(distance),
        *jnp.unstack(ratio, axis=-1),
        iou(*boxes),
        *jnp.unstack(jnp.arcsinh(velocity), axis=-1),
        jnp.arcsinh(-(velocity * offset).sum(-1) / distance),
        jnp.arcsinh(sender["frame"] - receiver["frame"]),
        (sender["track"] == receiver["track"]) & (sender["track"] >= 0),
        receiver["kind"],
        sender["kind"],
        weight,
    ]
    return jnp.stack([jnp.where(weight != 0, x, 0) for x in columns], axis=-1, dtype=jnp.float32)


def centres(boxes: Float[Array, "*batch 4"]) -> Float[Array, "*batch 2"]:
    """Returns the centres of boxes that are given by their corners."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def track_motion(
    values: Float32[Array, "*batch frames slots features"],
    track: Int[Array, "*batch frames slots"],
    mask: Bool[Array, "*batch frames slots"],
    gap: int,
) -> tuple[Float32[Array, "*batch frames slots features"], Bool[Array, "*batch frames slots"]]:
    """Returns the change of `values` to the same track's box `gap` frames later, or zeros.

    The second result says which boxes have such a box.
    """
    ids = jnp.where(mask, track + 1, 0)
    same = (ids[..., :, None] == shift(ids, gap, axis=-2)[..., None, :]) & (ids[..., :, None] > 0)
    change = shift(values, gap, axis=-3)[..., None, :, :] - values[..., :, None, :]
    count = same.sum(-1, keepdims=True)
    return change.sum(-2, where=same[..., None]) / jnp.maximum(count, 1), count[..., 0] > 0


def track_velocity(
    boxes: Float32[Array, "*batch frames slots 4"],
    track: Int[Array, "*batch frames slots"],
    mask: Bool[Array, "*batch frames slots"],
) -> Float32[Array, "*batch frames slots 2"]:
    """Returns how far each centre moves in a frame, from its track's boxes before and after it."""
    (back, has_before), (ahead, has_after) = (
        track_motion(centres(boxes), track, mask, gap) for gap in (-1, 1)
    )
    return (ahead - back) / jnp.where(has_before & has_after, 2, 1)[..., None]
