"""What we added to MSIR so that it learns from boxes alone. None of it is in the paper.

Random draws follow from each example's seed, and an example with seed 0 stays as it is.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, UInt32

from jaxsocial.core import rng
from jaxsocial.core.backend import Backend
from jaxsocial.data.augment import mirrored_boxes, mirrored_classes
from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.records import LabelGroup
from jaxsocial.layers.dense import Dense
from jaxsocial.models.base import Outputs
from jaxsocial.models.msir.config import MSIRConfig, Stream

Nodes = Float[Array, "batch frames people width"]
Mask = Bool[Array, "batch frames people"]

_X_ONLY = np.array([1, 0], "f4")
_SWAY_SCALES = np.array([1, 0.4, 0.4, 0.6], "f4")  # x, y, log size and log aspect
_WARP_SCALES = np.array([0.5, 1, 0.25, 0.25, 1], "f4")  # log stretch of centres and sides; shear


def node_dense(width: int, backend: Backend, name: str, use_bias: bool = True) -> Dense:
    """Returns a dense layer whose backward pass suits many people and few features."""
    return Dense(width, backend, use_bias, backward="rows_once", name=name)


def max_over_people(
    x: Float[Array, "... people width"], mask: Bool[Array, "... people"]
) -> Float[Array, "... width"]:
    """Returns the masked maximum of states that are never negative, in their own type."""
    return jnp.where(mask[..., None], x, 0).max(-2)


class TeamLayer(nn.Module):
    """Sends each person the maximum and the mean of their own team, and of the other."""

    backend: Backend

    @nn.compact
    def __call__(self, x: Nodes, on_the_right: Mask, mask: Mask) -> Nodes:
        width, teams = x.shape[-1], jnp.stack([mask & on_the_right, mask & ~on_the_right], axis=2)
        mean = (teams / jnp.maximum(teams.sum(-1, keepdims=True), 1)).astype(x.dtype) @ x
        summary = jnp.concatenate([max_over_people(x[:, :, None], teams), mean], axis=-1)
        both = jnp.concatenate([summary, summary[:, :, ::-1]], axis=-1)
        messages = teams.mT.astype(x.dtype) @ node_dense(width, self.backend, "teams")(both)
        update = nn.relu(node_dense(width, self.backend, "own")(x) + messages)
        return jnp.where(mask[..., None], x + update, 0)


def augment_boxes(batch: SceneBatch, config: MSIRConfig) -> Float32[Array, "batch frames people 4"]:
    """Returns the boxes after `sway`, `warp` and `jitter`. `batch.precomputed` numbers tracks."""
    boxes, seed = batch.boxes, batch.seed
    centre, sides = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]

    # All boxes of a track move and resize alike.
    counters = 4 * batch.precomputed[..., None].astype(jnp.uint32) + np.arange(4, dtype=np.uint32)
    draws = rng.uniform_at(seed[:, None, None, None], Stream.SWAY, counters)
    sway = (2 * draws - 1) * config.sway * _SWAY_SCALES
    centre += sway[..., :2] * sides[..., 1:]
    sides *= jnp.exp(sway[..., 2:3] + sway[..., 3:] * _X_ONLY)

    # The whole clip is stretched and sheared about the frame's middle.
    warp = (2 * rng.uniform(seed, Stream.WARP, (1, 1, 5)) - 1) * config.warp * _WARP_SCALES
    middle = batch.size[:, None, None] / 2
    centre = (centre - middle) * jnp.exp(warp[..., :2])
    centre += middle + centre[..., 1:] * warp[..., 4:] * _X_ONLY
    sides *= jnp.exp(warp[..., 2:4])

    # Each edge of each box moves by itself.
    jitter = (2 * rng.uniform(seed, Stream.JITTER, boxes.shape[1:]) - 1) * config.jitter
    moved = jnp.concatenate([centre - sides / 2, centre + sides / 2], axis=-1)
    moved += jitter * jnp.tile(sides, 2)
    return jnp.where((seed == 0)[:, None, None, None], boxes, moved)


def sample_frames(
    mask: Mask, count: int, seed: UInt32[Array, " batch"]
) -> Int32[Array, "batch count"]:
    """Draws `count` different frames of each clip, and prefers those that have people."""
    draws = rng.uniform(seed, Stream.FRAMES, mask.shape[1:2]) * (seed != 0)[:, None]
    return lax.top_k(mask.any(-1) + draws / 2, count)[1]


def soft_pool(
    logits: Float[Array, "batch frames people classes"], mask: Mask
) -> Float[Array, "batch frames classes"]:
    """Returns a frame's logits as the log-sum-exp of its people's."""
    return nn.logsumexp(jnp.where(mask[..., None], logits, -1e9), axis=2)


def append_mirror_images(batch: SceneBatch) -> SceneBatch:
    """Returns a batch of twice the size, whose second half has the boxes mirrored."""
    unchanged = ("mask", "track", "size", "seed", "precomputed")
    doubled: Any = {key: jnp.concatenate([getattr(batch, key)] * 2) for key in unchanged}
    return batch._replace(boxes=jnp.concatenate([batch.boxes, mirrored_boxes(batch)]), **doubled)


def average_mirror_images(outputs: Outputs, groups: dict[str, LabelGroup]) -> Outputs:
    """Returns the first half of the outputs, with the logits averaged over both halves."""
    averaged = jax.tree.map(lambda x: x[: len(x) // 2], outputs)
    for name, group in groups.items():
        plain, mirrored = jnp.split(outputs["logits"][name], 2)
        averaged["logits"][name] = (plain + mirrored_classes(mirrored, group)) / 2
    return averaged
