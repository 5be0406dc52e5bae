"""Class-balanced batches of pairs, from a loader that draws images.

A pair's weight is the inverse of its class's count. An image is drawn in proportion to the total
weight of its pairs, and then its pairs in proportion to theirs, so each class comes equally often.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from jaxsocial.core.rng import hash32
from jaxsocial.core.rows import Rows
from jaxsocial.data.batch import SceneBatch
from jaxsocial.models.base import LabelCounts
from jaxsocial.models.dual_glance.config import DualGlanceConfig

# Streams of random numbers that no frame has as its number.
_DRAW_STREAM, _SWAP_STREAM = np.uint32(0xFFFF_FF00), np.uint32(0xFFFF_FF01)


class DrawnPairs(NamedTuple):
    """The pairs that a training step scores."""

    indices: Int32[Array, "batch frames drawn"]  # into `batch.pairs`
    frame_weights: Float32[Array, "batch frames"]  # each frame's fraction of its example's weight
    pairs: Int32[Array, "batch frames drawn 2"]  # about half of them swapped


def class_weights(config: DualGlanceConfig, labels: LabelCounts) -> dict[str, np.ndarray]:
    """Returns, for each label group, each class's count to the power of -`config.balance`."""
    counts = {name: np.maximum(by_image.sum(0), 1) for name, by_image in labels.items()}
    return {name: ((n.max() / n) ** config.balance).astype("f4") for name, n in counts.items()}


def image_weights(config: DualGlanceConfig, labels: LabelCounts) -> np.ndarray:
    """Returns the total weight of each training image's pairs."""
    weights = class_weights(config, labels)
    return np.sum([labels[name] @ weights[name] for name in weights], axis=0)


def draw_pairs(batch: SceneBatch, weights: Mapping[str, Array], count: int) -> DrawnPairs:
    """Draws `count` pairs from each frame by their `class_weights`.

    This is systematic sampling, at even steps from one random start, which repeats a pair as
    seldom as possible.
    """
    assert batch.pairs is not None
    pair_weights = sum(
        (batch.labels[name] * weight).sum(-1) * batch.labelled[name]
        for name, weight in weights.items()
    )
    # A product with a triangle, since `cumsum` is slow on short rows.
    triangle = np.tri(batch.pairs.shape[2], dtype=np.float32)
    cumulative = jnp.einsum("bfq,pq->bfp", pair_weights, triangle, precision="highest")
    total = cumulative[..., -1:]

    frames, draws = np.arange(total.shape[1], dtype=np.uint32), np.arange(count, dtype=np.uint32)
    seed = hash32(batch.seed[:, None, None], frames[:, None])
    is_random = batch.seed[:, None, None] != 0
    start = is_random * (hash32(seed, _DRAW_STREAM) >> 16) / 2**16
    points = (start + draws) / count * total
    indices = (cumulative[:, :, None, :-1] <= points[..., None]).sum(-1)

    pairs = jnp.take_along_axis(batch.pairs, indices[..., None], axis=2)
    is_swapped = is_random & (hash32(seed, _SWAP_STREAM, draws) & 1 == 1)
    pairs = jnp.where(is_swapped[..., None], pairs[..., ::-1], pairs)
    return DrawnPairs(indices, total[..., 0] / jnp.maximum(total.sum(1), 1), pairs)


def with_pairs(batch: SceneBatch, drawn: DrawnPairs) -> SceneBatch:
    """Returns the batch with only the drawn pairs and their features. Labels stay as they are."""
    features = batch.pair_features
    if features is not None:
        table, rows = features
        features = Rows(table, jnp.take_along_axis(rows, drawn.indices, axis=2))
    return batch._replace(pairs=drawn.pairs, pair_features=features)
