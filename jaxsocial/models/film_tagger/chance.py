"""Random numbers from each example's seed. A hash is far cheaper than `jax.random` here."""

from enum import IntEnum, auto

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, UInt32

from jaxsocial.core.rng import hash32

Seeds = UInt32[Array, " batch"]


class Stream(IntEnum):
    HELD_OUT = auto()
    LOSES_VIEW = auto()
    LOST_VIEW = auto()
    DRAWN = auto()
    TITLE = auto()
    COUNT = auto()
    CAST = auto()
    WRONG = auto()
    STRANGER = auto()
    OFFERED = auto()
    MASKED = auto()
    NEGATIVES = auto()


def integers(
    seed: Seeds, stream: Stream, count: int, below: int | Array
) -> Int32[Array, "batch n"]:
    bits = hash32(seed[:, None], np.uint32(stream), np.arange(count, dtype=np.uint32)[None])
    return (bits >> 1).astype(jnp.int32) % below


def happens(seed: Seeds, stream: Stream, count: int, rate: float) -> Bool[Array, "batch n"]:
    return integers(seed, stream, count, 1 << 24) < rate * (1 << 24)
