"""Class-balanced batches of pairs, from a loader that draws images.

A pair weighs the inverse of its class's count. An image is drawn as often as its pairs weigh
together, and then its pairs by their own weights, so each class comes equally often.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from jaxsocial.core.rng import hash32
from jaxsocial.data.batch import SceneBatch
from jaxsocial.models.base import LabelCounts
from jaxsocial.models.dual_glance.config import DualGlanceConfig

_DRAW_STREAM, _SWAP_STREAM = np.uint32(0xFFFF_FF00), np.uint32(0xFFFF_FF01)  # not frames' numbers


class Drawn(NamedTuple):
    place: Int32[Array, "batch frames drawn"]  # in `batch.pairs`
    weight: Float32[Array, "batch frames"]  # the frame's share of its example
    pairs: Int32[Array, "batch frames drawn 2"]  # about half of them swapped


def class_weights(config: DualGlanceConfig, labels: LabelCounts) -> dict[str, np.ndarray]:
    counts = {name: np.maximum(own.sum(0), 1) for name, own in labels.items()}
    return {name: ((n.max() / n) ** config.balance).astype("f4") for name, n in counts.items()}


def image_weights(config: DualGlanceConfig, labels: LabelCounts) -> np.ndarray:
    weights = class_weights(config, labels)
    return np.sum([labels[name] @ own for name, own in weights.items()], axis=0)


def draw_pairs(batch: SceneBatch, weights: dict[str, Array], count: int) -> Drawn:
    """Draws at even steps from one random start, which repeats a pair as seldom as can be."""
    assert batch.pairs is not None
    own = sum(
        (batch.labels[name] * weight).sum(-1) * batch.labelled[name]
        for name, weight in weights.items()
    )
    # A masked sum, since a running sum is slow on short rows.
    earlier = np.tri(batch.pairs.shape[2], dtype=np.float32)
    ends = jnp.einsum("bfq,pq->bfp", own, earlier, precision="highest")
    total = ends[..., -1:]
    frames, update_order = (np.arange(n, dtype=np.uint32) for n in (total.shape[1], count))
    seed = hash32(batch.seed[:, None, None], frames[:, None])
    is_random = batch.seed[:, None, None] != 0
    start = is_random * (hash32(seed, _DRAW_STREAM) >> 16) / 2**16
    points = (start + update_order) / count * total
    place = (ends[:, :, None, :-1] <= points[..., None]).sum(-1)
    pairs = jnp.take_along_axis(batch.pairs, place[..., None], axis=2)
    swapped = is_random & (hash32(seed, _SWAP_STREAM, update_order) & 1 == 1)
    share = total[..., 0] / jnp.maximum(total.sum(1), 1)
    return Drawn(place, share, jnp.where(swapped[..., None], pairs[..., ::-1], pairs))
