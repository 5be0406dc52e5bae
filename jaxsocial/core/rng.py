"""Counter-based random numbers, which are the same on the host and on any device."""

import math
from typing import Any

import numpy as np
from jaxtyping import UInt32


def hash32(*values: Any) -> Any:
    """Returns a 32-bit hash, the same in NumPy and JAX. The first value is a uint32 array."""
    state = values[0]
    for value in values[1:]:
        state = state * np.uint32(0x9E3779B1) + value + np.uint32(0x7F4A7C15)
        state = (state ^ (state >> 16)) * np.uint32(0x85EBCA6B)
        state = (state ^ (state >> 13)) * np.uint32(0xC2B2AE35)
        state = state ^ (state >> 16)
    return state


def uniform(seed: UInt32[Any, " batch"], stream: int, shape: tuple[int, ...]) -> Any:
    """Returns `[batch, *shape]` numbers, uniform in [0, 1), from each example's seed.

    A hash costs a CPU far less than `jax.random`, both to compile and to run. Draws of different
    `stream` numbers are independent.

    >>> uniform(np.uint32([1, 2]), stream=0, shape=(3, 4)).shape
    (2, 3, 4)
    """
    return uniform_at(seed[:, None], stream, _counters(seed, math.prod(shape))).reshape(-1, *shape)


def uniform_at(seed: UInt32[Any, "..."], stream: int, counters: UInt32[Any, "..."]) -> Any:
    """Returns the numbers of a stream at `counters`, which broadcast against `seed`."""
    return (hash32(seed, np.uint32(stream), counters) >> 8) / 2.0**24


def randint(seed: UInt32[Any, " batch"], stream: int, count: int, high: Any) -> Any:
    """Returns `[batch, count]` integers from 0 to `high` - 1, from each example's seed."""
    bits = hash32(seed[:, None], np.uint32(stream), _counters(seed, count))
    return (bits >> 1).astype(np.int32) % high


def bernoulli(seed: UInt32[Any, " batch"], stream: int, count: int, prob: Any) -> Any:
    """Returns `[batch, count]` booleans, each true with probability `prob`."""
    return randint(seed, stream, count, 1 << 24) < prob * (1 << 24)


def _counters(seed: Any, count: int) -> Any:
    return seed.__array_namespace__().arange(count, dtype=np.uint32)[None]
