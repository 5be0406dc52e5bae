"""What a training step leaves to chance. An example's seed decides, and 0 changes nothing."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, UInt32

from jaxsocial.core.rng import hash32
from jaxsocial.data.batch import SceneBatch
from jaxsocial.models.msir.config import MSIRConfig

Seeds = UInt32[Array, " batch"]
Mask = Bool[Array, "batch frames people"]
Boxes = Float32[Array, "batch frames people 4"]
_STREAMS = ("nodes", "edges", "tracks", "clip", "frames", "cues", "group", "people")
_ACROSS = np.array([1, 0], "f4")
_SWAY = np.array([1, 0.4, 0.4, 0.6], "f4")  # across, down, log size and log aspect
_WARP = np.array([0.5, 1, 0.25, 0.25, 1], "f4")  # log stretch of places and of sizes, and shear


def nodes_kept(mask: Mask, rate: float | Array, seed: Seeds) -> Mask:
    kept = _uniform(seed, "nodes", mask.shape[1:]) >= rate
    return mask & (kept | (seed == 0)[:, None, None])


def dropped(x: Float[Array, "batch ..."], rate: float | Array, seed: Seeds, stream: str) -> Array:
    """Dropout."""
    rate = jnp.where(seed == 0, 0, rate).reshape(-1, *[1] * (x.ndim - 1))
    return jnp.where(_uniform(seed, stream, x.shape[1:]) >= rate, x / (1 - rate), 0)


def disturbed(batch: SceneBatch, config: MSIRConfig) -> Boxes:
    """The boxes after `sway`, `warp` and `jitter`. `batch.precomputed` numbers their tracks."""
    boxes, seed = batch.boxes, batch.seed
    centre, sides = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]

    own = 4 * batch.precomputed[..., None].astype(jnp.uint32) + np.arange(4, dtype=np.uint32)
    sway = (2 * _hashed(seed[:, None, None, None], "tracks", own) - 1) * config.sway * _SWAY
    centre += sway[..., :2] * sides[..., 1:]
    sides *= jnp.exp(sway[..., 2:3] + sway[..., 3:] * _ACROSS)

    warp = (2 * _uniform(seed, "clip", (1, 1, 5)) - 1) * config.warp * _WARP
    middle = batch.size[:, None, None] / 2
    centre = (centre - middle) * jnp.exp(warp[..., :2])
    centre += middle + centre[..., 1:] * warp[..., 4:] * _ACROSS
    sides *= jnp.exp(warp[..., 2:4])

    moved = jnp.concatenate([centre - sides / 2, centre + sides / 2], axis=-1)
    moved += (2 * _uniform(seed, "edges", boxes.shape[1:]) - 1) * config.jitter * jnp.tile(sides, 2)
    return jnp.where((seed == 0)[:, None, None, None], boxes, moved)


def some_frames(mask: Mask, count: int, seed: Seeds) -> Int32[Array, "batch count"]:
    """Different frames: with people, as far as there are such."""
    draws = _uniform(seed, "frames", mask.shape[1:2]) * (seed != 0)[:, None]
    return lax.top_k(mask.any(-1) + draws / 2, count)[1]


def _uniform(seed: Seeds, stream: str, shape: tuple[int, ...]) -> Array:
    places = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    return _hashed(seed[:, None], stream, places).reshape(-1, *shape)


def _hashed(seed: Array, stream: str, places: Array) -> Array:
    """From 0 to 1. A hash costs a CPU far less than `jax.random`, to compile and to run."""
    return (hash32(seed, np.uint32(0xA510_0000 + _STREAMS.index(stream)), places) >> 8) / 2.0**24
