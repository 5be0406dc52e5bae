"""The numbers that describe boxes, and which regions are a pair's context."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from jaxsocial.core.boxes import iou

Boxes = Float32[Array, "... 4"]
SMALLEST_SIDE = 1.0  # in pixels


def people_frame(
    boxes: Float32[Array, "... slots 4"], is_person: Bool[Array, "... slots"]
) -> Float32[Array, "... 1 4"]:
    """The box around all people. It stands in for an image whose size is unknown."""
    known, far = is_person[..., None], jnp.finfo(jnp.float32).max
    low = boxes[..., :2].min(-2, where=known, initial=far, keepdims=True)
    high = boxes[..., 2:].max(-2, where=known, initial=-far, keepdims=True)
    return jnp.where(known.any(-2, keepdims=True), jnp.concatenate([low, high], axis=-1), 0)


def placement(boxes: Boxes, frame: Boxes, shapes: bool) -> Float32[Array, "... numbers"]:
    """The paper's five: corners and area, as fractions of the frame. Then log sides, if asked."""
    sides, whole = _sides(boxes), _sides(frame)
    low, high = ((corner - frame[..., :2]) / whole for corner in (boxes[..., :2], boxes[..., 2:]))
    numbers = [low, high, (high - low).prod(-1, keepdims=True)]
    if shapes:
        numbers += [jnp.log(sides / whole), jnp.log(sides[..., :1] / sides[..., 1:])]
    return jnp.concatenate(numbers, axis=-1)


def relation(a: Boxes, b: Boxes) -> Float32[Array, "... 12"]:
    """How `b` lies to `a`, in numbers from -1 to 1 that ignore the image's size."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = jnp.unstack(a, axis=-1), jnp.unstack(b, axis=-1)
    (aw, ah), (bw, bh) = jnp.unstack(_sides(a), axis=-1), jnp.unstack(_sides(b), axis=-1)
    width, height = (aw + bw) / 2, (ah + bh) / 2
    across = jnp.minimum(ax2, bx2) - jnp.maximum(ax1, bx1)  # a gap where it is negative
    down = jnp.minimum(ay2, by2) - jnp.maximum(ay1, by1)
    shared = jnp.maximum(across, 0) * jnp.maximum(down, 0)
    shift = (bx1 + bx2 - ax1 - ax2) / (2 * width)
    # Heads and feet that are nearly level tell the most, so their small steps are stretched.
    steps = [shift, 4 * (by1 - ay1) / height, 4 * (by2 - ay2) / height, 2 * across / width]
    steps += [down / height, 2 * (bw - aw) / width, 4 * (bh - ah) / height]
    squashed = [jax.nn.soft_sign(step) for step in steps]
    apart = [jnp.abs(step) for step in squashed[:3]]
    return jnp.stack([*squashed, *apart, shared / (aw * ah), shared / (bw * bh)], axis=-1)


def context_of(
    pairs: Int[Array, "images pairs 2"],
    both: Float32[Array, "images pairs 2 4"],
    boxes: Float32[Array, "images slots 4"],
    mask: Bool[Array, "images slots"],
    tau: float | Array,
) -> Bool[Array, "images pairs slots"]:
    """R = {c : max(IoU(c, b1), IoU(c, b2)) < tau}, which never holds the two themselves."""
    apart = iou(both[..., None, :], boxes[:, None, None]) < tau
    others = pairs[..., None] != jnp.arange(mask.shape[-1])
    return mask[:, None] & (apart & others).all(2)


def _sides(boxes: Boxes) -> Float32[Array, "... 2"]:
    return jnp.maximum(boxes[..., 2:] - boxes[..., :2], SMALLEST_SIDE)
