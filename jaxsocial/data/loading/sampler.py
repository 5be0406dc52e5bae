"""The order of examples and the choice of frames, as pure functions of the seed and the step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int, UInt32

from jaxsocial.core.rng import hash32

_ROUNDS = 6


class BatchIndices(NamedTuple):
    """What goes in each place of a batch."""

    example: Int[np.ndarray | Array, "*batch"]  # a row of the dataset; -1: padding, of zero weight
    seed: UInt32[np.ndarray | Array, "*batch"]  # of all that is random for it; 0: nothing is


def shuffled(place: np.ndarray, count: int | np.ndarray, key: np.ndarray) -> np.ndarray:
    """Entry `place` of the permutation of range(count) that `key` names, without building it.

    A Feistel network permutes a power of four, and is applied again until it lands in range.
    """
    bits = np.frexp(np.subtract(count, 1))[1]
    parts = np.broadcast_arrays(place, count, key, np.maximum((bits + 1) // 2, 2))
    value, counts, keys, half = (part.astype(np.uint32).ravel() for part in parts)
    result = np.empty(place.size, np.uint32)
    pending: np.ndarray = np.arange(place.size)
    while len(pending):
        low = (np.uint32(1) << half) - np.uint32(1)
        left, right = value >> half, value & low
        for turn in range(_ROUNDS):
            left, right = right, left ^ (hash32(keys, right * _ROUNDS + turn) & low)
        result[pending] = value = left << half | right
        outside = np.flatnonzero(value >= counts)
        pending, value = pending[outside], value[outside]
        counts, keys, half = counts[outside], keys[outside], half[outside]
    return result.reshape(place.shape)


def training_plans(
    rows: Sequence[np.ndarray],
    seeds: Sequence[int],
    steps: Int[np.ndarray, "members steps"],
    batch_size: int,
    cumulative: Sequence[np.ndarray] | None = None,
) -> list[BatchIndices]:
    """`[steps, batch_size]` for each member of a grid, which is cheaper than one by one.

    Batches run through one shuffled epoch after another, with no gap. Given each member's
    `cumulative` weights, which end at 1, an epoch draws each row as often as its weight asks.
    """
    counts = np.array([len(own) for own in rows])[:, None, None]
    position = steps.astype(np.int64)[..., None] * batch_size + np.arange(batch_size)
    epoch, place = (part.astype(np.uint32) for part in np.divmod(position, counts))
    key = hash32(np.array(seeds, np.uint32)[:, None, None], np.uint32(0), epoch)
    chosen, seed = shuffled(place, counts, key), hash32(key, np.uint32(1), place) | 1
    if cumulative is not None:
        points = (chosen + hash32(seed, np.uint32(2)) / 2**32) / counts
        chosen = np.stack(
            [own.searchsorted(points[m], "right") for m, own in enumerate(cumulative)]
        )
    return [BatchIndices(own[chosen[m]].astype(np.int32), seed[m]) for m, own in enumerate(rows)]


def evaluation_plan(rows: np.ndarray, batches: int, batch_size: int) -> BatchIndices:
    """`[batches, batch_size]`: each row once, in order, and then padding."""
    example = np.full(batches * batch_size, -1, np.int32)
    example[: len(rows)] = rows
    return BatchIndices(
        example.reshape(batches, batch_size), np.zeros((batches, batch_size), np.uint32)
    )


def choose_frames(stored: Any, seed: Any, frames: int, *, resample: bool) -> Any:
    """`[..., frames]` of a clip's `stored` frames, in time order; -1 pads a short clip.

    One frame comes from each of `frames` equal parts: at random or, with seed 0, the middle one.
    Takes NumPy or JAX arrays, so that a loader on the host and a step on the device agree.
    """
    xp = stored.__array_namespace__()
    stored, seed = stored[..., None].astype(np.uint32), seed[..., None]
    part = np.arange(frames, dtype=np.uint32)
    first = part * stored // frames
    choices = xp.maximum((part + 1) * stored // frames - first, 1)
    chosen = first + xp.where(seed == 0, choices // 2, hash32(seed, part) % choices)
    short = (stored == 0) if resample else (stored < frames)
    return xp.where(
        short, xp.where(part < stored, part.astype(np.int32), -1), chosen.astype(np.int32)
    )
