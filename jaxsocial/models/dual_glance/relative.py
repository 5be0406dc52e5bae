"""The box features of `model.relative`, which are not in the paper."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

Boxes = Float32[Array, "... 4"]
MIN_SIDE = 1.0  # in pixels


def box_sides(boxes: Boxes) -> Float32[Array, "... 2"]:
    """Returns each box's width and height, which are never 0."""
    return jnp.maximum(boxes[..., 2:] - boxes[..., :2], MIN_SIDE)


def log_shape(boxes: Boxes, image: Boxes) -> Float32[Array, "... 3"]:
    """Returns the logarithms of a box's sides, as fractions of the image's, and of its aspect."""
    sides = box_sides(boxes)
    ratios = [sides / box_sides(image), sides[..., :1] / sides[..., 1:]]
    return jnp.log(jnp.concatenate(ratios, axis=-1))


def relative_geometry(a: Boxes, b: Boxes) -> Float32[Array, "... 12"]:
    """Returns where `b` lies relative to `a`, in numbers from -2 to 2 that ignore the scale."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = jnp.unstack(a, axis=-1), jnp.unstack(b, axis=-1)
    (aw, ah), (bw, bh) = jnp.unstack(box_sides(a), axis=-1), jnp.unstack(box_sides(b), axis=-1)
    width, height = (aw + bw) / 2, (ah + bh) / 2
    overlap_x = jnp.minimum(ax2, bx2) - jnp.maximum(ax1, bx1)  # a gap where it is negative
    overlap_y = jnp.minimum(ay2, by2) - jnp.maximum(ay1, by1)
    intersection = jnp.maximum(overlap_x, 0) * jnp.maximum(overlap_y, 0)
    # Heads and feet that are nearly level tell the most, so their offsets are stretched.
    differences = [
        (bx1 + bx2 - ax1 - ax2) / (2 * width),
        4 * (by1 - ay1) / height,
        4 * (by2 - ay2) / height,
        2 * overlap_x / width,
        overlap_y / height,
        2 * (bw - aw) / width,
        4 * (bh - ah) / height,
    ]
    squashed = [jax.nn.soft_sign(difference) for difference in differences]
    distances = [jnp.abs(offset) for offset in squashed[:3]]
    covered = [intersection / (aw * ah), intersection / (bw * bh)]
    return 2 * jnp.stack([*squashed, *distances, *covered], axis=-1)
