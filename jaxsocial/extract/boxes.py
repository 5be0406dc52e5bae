"""Chooses the boxes to keep from a detector's candidates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

DUPLICATE_OVERLAP = 0.75  # people who embrace overlap less; two boxes on one person, more


class Detections(NamedTuple):
    """One frame's slots: people, then objects, each by falling score."""

    boxes: Float32[Array, "slots 4"]  # x1, y1, x2, y2 as fractions of the frame
    category: Int32[Array, " slots"]
    score: Float32[Array, " slots"]
    filled: Bool[Array, " slots"]


def overlap(a: Any, b: Any) -> Any:
    """Intersection over union of boxes that broadcast, in NumPy or JAX arrays."""
    xp = a.__array_namespace__()
    sides = xp.minimum(a[..., 2:], b[..., 2:]) - xp.maximum(a[..., :2], b[..., :2])
    shared = xp.maximum(sides, 0).prod(-1)
    both = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    return shared / xp.maximum(both - shared, 1e-12)


def select_boxes(
    logits: Float32[Array, "queries classes+1"],
    boxes: Float32[Array, "queries 4"],
    *,
    person: int,
    people: int,
    objects: int,
    threshold: float,
) -> Detections:
    """The most confident people and objects above `threshold`, without near-duplicates."""
    chances = jax.nn.softmax(logits)[:, :-1]
    score, category = chances.max(-1), chances.argmax(-1)
    boxes = jnp.clip(boxes, 0, 1)
    usable = (score > threshold) & (boxes[:, 2:] > boxes[:, :2]).all(-1)
    # Both kinds are picked in one loop, whose length is the number of slots and not of queries.
    kinds = jnp.stack([category == person, category != person])

    def pick(scores: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = scores.argmax(-1)
        spent = overlap(boxes[best][:, None], boxes[None]) > DUPLICATE_OVERLAP
        spent |= jnp.arange(len(boxes))[None] == best[:, None]
        return jnp.where(spent, -1, scores), (best, scores.max(-1) >= 0)

    scores = jnp.where(kinds & usable[None], score[None], -1)
    _, picks = jax.lax.scan(pick, scores, length=max(people, objects), unroll=8)
    best, filled = (jnp.concatenate([x[:people, 0], x[:objects, 1]]) for x in picks)
    return Detections(boxes[best], category[best], score[best], filled)
