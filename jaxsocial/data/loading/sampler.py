"""The order of examples and the choice of frames, as pure functions of the seed and the step."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Array, Int, UInt32

from jaxsocial.core.rng import hash32

_ROUNDS = 6  # of the Feistel network

AnyArray = TypeVar("AnyArray", np.ndarray, Array)


class BatchIndices(NamedTuple):
    """The examples of a batch: for each, a row of the dataset and a seed."""

    example: Int[np.ndarray | Array, "*batch"]  # a row of the dataset; -1: padding, of zero weight
    seed: UInt32[np.ndarray | Array, "*batch"]  # decides all randomness; 0: evaluation


def shuffled(position: np.ndarray, count: int | np.ndarray, key: np.ndarray) -> np.ndarray:
    """Returns entry `position` of the permutation of `range(count)` that `key` names.

    The permutation is never built. A Feistel network permutes a power of four, and is applied again
    until the value lands in range.
    """
    bits = np.frexp(np.subtract(count, 1))[1]
    parts = np.broadcast_arrays(position, count, key, np.maximum((bits + 1) // 2, 2))
    value, counts, keys, half = (part.astype(np.uint32).ravel() for part in parts)
    result = np.empty(position.size, np.uint32)
    pending: np.ndarray = np.arange(position.size)
    while len(pending):
        low = (np.uint32(1) << half) - np.uint32(1)
        left, right = value >> half, value & low
        for round_number in range(_ROUNDS):
            left, right = right, left ^ (hash32(keys, right * _ROUNDS + round_number) & low)
        result[pending] = value = left << half | right
        outside = np.flatnonzero(value >= counts)
        pending, value = pending[outside], value[outside]
        counts, keys, half = counts[outside], keys[outside], half[outside]
    return result.reshape(position.shape)


def training_plans(
    rows: Sequence[np.ndarray],
    seeds: Sequence[int],
    steps: Int[np.ndarray, "runs steps"],
    batch_size: int,
    cumulative: Sequence[np.ndarray] | None = None,
) -> list[BatchIndices]:
    """Returns, for each run, the `[steps, batch_size]` examples that it trains on at `steps`.

    Batches go through one shuffled epoch after another, with no gap. Several runs are handled
    together because that is cheaper than one by one.

    Args:
        rows: each run's training rows.
        seeds: each run's seed.
        steps: the steps wanted of each run, counted from 0.
        batch_size: the number of examples in a step.
        cumulative: each run's cumulative sampling weights, which end at 1. With them, an epoch
            draws each row as often as its weight asks. Without them, it draws each row once.
    """
    counts = np.array([len(run_rows) for run_rows in rows])[:, None, None]
    drawn = steps.astype(np.int64)[..., None] * batch_size + np.arange(batch_size)
    epoch, offset = (part.astype(np.uint32) for part in np.divmod(drawn, counts))
    key = hash32(np.array(seeds, np.uint32)[:, None, None], np.uint32(0), epoch)
    chosen, seed = shuffled(offset, counts, key), hash32(key, np.uint32(1), offset) | 1
    if cumulative is not None:
        points = (chosen + hash32(seed, np.uint32(2)) / 2**32) / counts
        chosen = np.stack(
            [weights.searchsorted(points[run], "right") for run, weights in enumerate(cumulative)]
        )
    return [
        BatchIndices(run_rows[chosen[run]].astype(np.int32), seed[run])
        for run, run_rows in enumerate(rows)
    ]


def evaluation_plan(rows: np.ndarray, batches: int, batch_size: int) -> BatchIndices:
    """Returns `[batches, batch_size]` examples: each row once, in order, and then padding."""
    example = np.full(batches * batch_size, -1, np.int32)
    example[: len(rows)] = rows
    return BatchIndices(
        example.reshape(batches, batch_size), np.zeros((batches, batch_size), np.uint32)
    )


def choose_frames(
    stored: AnyArray, seed: np.ndarray | Array, frames: int, *, resample: bool
) -> AnyArray:
    """Returns which `[..., frames]` to show of clips with `stored` frames, in time order.

    One frame comes from each of `frames` equal parts: at random or, with seed 0, the middle one. A
    short clip repeats frames with `resample`, and is otherwise padded with -1. The arguments may be
    NumPy or JAX arrays, so that a loader on the host and a step on the device agree.
    """
    xp = stored.__array_namespace__()
    stored, seed = stored[..., None].astype(np.uint32), seed[..., None]
    part = np.arange(frames, dtype=np.uint32)
    first = part * stored // frames
    choices = xp.maximum((part + 1) * stored // frames - first, 1)
    chosen = first + xp.where(seed == 0, choices // 2, hash32(seed, part) % choices)
    is_padded = (stored == 0) if resample else (stored < frames)
    return xp.where(
        is_padded, xp.where(part < stored, part.astype(np.int32), -1), chosen.astype(np.int32)
    )
