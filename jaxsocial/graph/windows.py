"""Runs any operator in windows that slide along a clip, at several scales."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsocial.graph.band import band_to_dense, reach_of

# (x [nodes, width], adjacency [nodes, nodes], mask [nodes], *extras) -> [nodes, width]
Operator = Callable[..., Array]

# Longer windows are cut into pieces of about this many nodes, where the operator's hops allow.
PIECE_NODES = 1024


@dataclass(frozen=True)
class Scale:
    """Windows of `window` frames that start `stride` frames apart. The last may be short."""

    window: int
    stride: int

    def __post_init__(self) -> None:
        if not 1 <= self.stride <= self.window:
            raise ValueError(f"A stride must be from 1 to its window's length, got {self}.")

    def spans(self, frames: int) -> list[range]:
        """The frames of each window.

        >>> Scale(window=4, stride=3).spans(9)
        [range(0, 4), range(3, 7), range(6, 9)]
        """
        starts = range(0, max(frames - self.window, 0) + self.stride, self.stride)
        return [range(start, min(start + self.window, frames)) for start in starts]


def _pieces(spans: list[range], length: int, halo: int) -> list[tuple[range, range]]:
    """Each span as (frames read, frames kept). Past `halo`, frames cannot affect kept ones."""
    pieces = []
    for span in spans:
        for start in range(span.start, span.stop, length):
            kept = range(start, min(start + length, span.stop))
            read = range(max(kept.start - halo, span.start), min(kept.stop + halo, span.stop))
            pieces.append((read, kept))
    return pieces


def sliding_windows(
    operator: Operator,
    x: Float[Array, "frames slots width"],
    band: Float[Array, "frames slots offsets slots"],
    mask: Bool[Array, "frames slots"],
    *extras: Any,
    scale: Scale,
    hops: int | None = None,
) -> Float[Array, "frames slots out"]:
    """Applies `operator` to each window's dense subgraph, and averages where windows overlap.

    `extras` are trees of arrays `[frames, slots, ...]`, handed on node by node. `hops` is how far
    the operator looks (it may also read those nodes' degrees); None means any distance.
    """
    frames, slots = mask.shape
    if hops is None:
        pieces = [(span, span) for span in scale.spans(frames)]
    else:
        length = max(PIECE_NODES // slots, 1)
        pieces = _pieces(scale.spans(frames), length, halo=(hops + 1) * reach_of(band))
    bounds = np.array([(read.start, read.stop, kept.start, kept.stop) for read, kept in pieces])
    start, stop, first_kept, stop_kept = bounds.T[..., None]
    frame = start + np.arange((stop - start).max())
    inside, kept = frame < stop, (frame >= first_kept) & (frame < stop_kept)
    frame = np.minimum(frame, frames - 1)
    share = kept / np.bincount(frame[kept])[frame]

    def as_nodes(values: Array) -> Array:
        return jnp.asarray(values)[frame].reshape(
            len(frame), frame[0].size * slots, *values.shape[2:]
        )

    present = as_nodes(mask) & np.repeat(inside, slots, axis=1)
    adjacency = band_to_dense(jnp.asarray(band)[frame])
    adjacency = jnp.where(present[:, :, None] & present[:, None, :], adjacency, 0)
    nodes = jnp.where(present[..., None], as_nodes(x), 0)
    out = jax.vmap(operator)(nodes, adjacency, present, *jax.tree.map(as_nodes, extras))
    out = jnp.where(present[..., None], out, 0).reshape(*frame.shape, slots, -1)
    total = jnp.zeros((frames, *out.shape[2:]), jnp.float32)
    return total.at[frame].add(out * share[..., None, None].astype(np.float32)).astype(x.dtype)


def multi_scale(
    operators: Sequence[Operator],
    x: Float[Array, "frames slots width"],
    band: Float[Array, "frames slots offsets slots"],
    mask: Bool[Array, "frames slots"],
    *extras: Any,
    scales: Sequence[Scale],
    hops: int | None = None,
) -> Float[Array, "frames slots out"]:
    """The mean over scales of `sliding_windows`, each scale with its own operator."""
    outputs = [
        sliding_windows(operator, x, band, mask, *extras, scale=scale, hops=hops)
        for operator, scale in zip(operators, scales, strict=True)
    ]
    return jnp.stack(outputs).mean(0)
