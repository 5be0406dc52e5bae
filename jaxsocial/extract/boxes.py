"""Chooses the boxes to keep from a detector's candidates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from jaxsocial.layers.overlap import overlap

DUPLICATE_OVERLAP = 0.75  # people who embrace overlap less; two boxes on one person, more


class Detections(NamedTuple):
    """One frame's slots: people, then objects, each by falling score."""

    boxes: Float32[Array, "slots 4"]  # x1, y1, x2, y2 as fractions of the frame
    category: Int32[Array, " slots"]
    score: Float32[Array, " slots"]
    filled: Bool[Array, " slots"]


def select_boxes(
    logits: Float32[Array, "queries classes+1"],
    boxes: Float32[Array, "queries 4"],
    *,
    person: int,
    people: int,
    objects: int,
    threshold: float,
    proposals: bool = False,
) -> Detections:
    """The most confident people and objects above `threshold`, without near-duplicates.

    As `proposals`, objects need no confidence.
    """
    chances = jax.nn.softmax(logits)[:, :-1]
    score, category = chances.max(-1), chances.argmax(-1)
    boxes = jnp.clip(boxes, 0, 1)
    confident = (score > threshold) | (proposals & (category != person))
    usable = confident & (boxes[:, 2:] > boxes[:, :2]).all(-1)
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
