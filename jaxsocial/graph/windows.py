"""Runs any operator in windows that slide along a clip, at several scales."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxsocial.graph.band import band_to_dense, reach_of

# (x [nodes, width], adjacency [nodes, nodes], mask [nodes], *extras) -> [nodes, width]
OperatorFn = Callable[..., Array]
Adjacency = Float[Array, "frames slots offsets slots"] | Float[Array, "nodes nodes"]

# Longer windows are cut into pieces of about this many nodes, where the operator's hops allow.
PIECE_NODES = 256


@dataclass(frozen=True)
class Scale:
    """A scale has windows of `window` frames, `stride` frames apart. The last may be short."""

    window: int
    stride: int

    def __post_init__(self) -> None:
        if not 1 <= self.stride <= self.window:
            raise ValueError(f"A stride must be from 1 to its window's length, got {self}.")

    def spans(self, frames: int) -> list[range]:
        """Returns the frames of each window.

        >>> Scale(window=4, stride=3).spans(9)
        [range(0, 4), range(3, 7), range(6, 9)]
        """
        starts = range(0, max(frames - self.window, 0) + self.stride, self.stride)
        return [range(start, min(start + self.window, frames)) for start in starts]


def _pieces(spans: list[range], slots: int, halo: int) -> list[tuple[range, range]]:
    """Cuts spans into (frames read, frames kept). Frames beyond `halo` affect no kept one."""
    pieces, max_length = [], max(PIECE_NODES // slots, 4 * halo, 1)
    for span in spans:
        length = math.ceil(len(span) / math.ceil(len(span) / max_length))
        for start in range(span.start, span.stop, length):
            kept = range(start, min(start + length, span.stop))
            read = range(max(kept.start - halo, span.start), min(kept.stop + halo, span.stop))
            pieces.append((read, kept))
    return pieces


def sliding_windows(
    operator: OperatorFn,
    x: Float[Array, "frames slots width"],
    adjacency: Adjacency,
    mask: Bool[Array, "frames slots"],
    *extras: PyTree,
    scale: Scale,
    hops: int | None = None,
) -> Float[Array, "frames slots out"]:
    """Applies `operator` to each window's dense subgraph, and averages where windows overlap.

    `extras` are trees of arrays `[frames, slots, ...]`, handed on node by node. Empty slots are
    zero on the way in and out. `hops` is how far the operator looks (it may also read those nodes'
    degrees); None means any distance. With `hops` and a band, cost is linear in a window's length.

    >>> def total(x, adjacency, mask):
    ...     return jnp.broadcast_to(x.sum(0), x.shape)
    >>> x, mask = jnp.array([[[1.0]], [[2.0]], [[4.0]]]), jnp.ones((3, 1), bool)
    >>> sliding_windows(total, x, jnp.eye(3), mask, scale=Scale(2, 1)).ravel().tolist()
    [3.0, 4.5, 6.0]
    """
    frames, slots = mask.shape
    adjacency = jnp.asarray(adjacency)
    is_band = adjacency.ndim == 4
    if hops is None or not is_band:
        pieces = [(span, span) for span in scale.spans(frames)]
    else:
        pieces = _pieces(scale.spans(frames), slots, halo=(hops + 1) * reach_of(adjacency))
    bounds = np.array([(read.start, read.stop, kept.start, kept.stop) for read, kept in pieces])
    start, stop, first_kept, stop_kept = bounds.T[..., None]
    frame = start + np.arange((stop - start).max())
    inside, kept = frame < stop, (frame >= first_kept) & (frame < stop_kept)
    frame = np.minimum(frame, frames - 1)
    weight = kept / np.bincount(frame[kept])[frame]

    present = (jnp.asarray(mask)[frame] & inside[..., None]).reshape(len(frame), -1)

    def as_nodes(values: Array) -> Array:
        values = jnp.asarray(values)[frame].reshape(*present.shape, *values.shape[2:])
        is_present = jnp.expand_dims(present, range(2, values.ndim))
        return jnp.where(is_present, values, jnp.zeros((), values.dtype))

    if is_band:
        blocks = band_to_dense(adjacency[frame])
    else:
        node = (frame[..., None] * slots + np.arange(slots)).reshape(present.shape)
        blocks = adjacency[node[:, :, None], node[:, None, :]]
    blocks = jnp.where(present[:, :, None] & present[:, None, :], blocks, 0)
    out = jax.vmap(operator)(as_nodes(x), blocks, present, *jax.tree.map(as_nodes, extras))
    out = jnp.where(present[..., None], out, 0).reshape(*frame.shape, slots, -1)
    total = jnp.zeros((frames, *out.shape[2:]), jnp.float32)
    return total.at[frame].add(out * weight[..., None, None].astype(np.float32)).astype(x.dtype)


def multi_scale(
    operators: Sequence[OperatorFn],
    x: Float[Array, "frames slots width"],
    adjacency: Adjacency,
    mask: Bool[Array, "frames slots"],
    *extras: PyTree,
    scales: Sequence[Scale],
    hops: int | None = None,
) -> Float[Array, "frames slots out"]:
    """Returns the mean over scales of `sliding_windows`, each scale with its own operator.

    >>> def size(x, adjacency, mask):
    ...     return x * mask.sum()
    >>> x, mask = jnp.ones((3, 1, 1)), jnp.ones((3, 1), bool)
    >>> scales = [Scale(3, 3), Scale(2, 2)]
    >>> multi_scale([size, size], x, jnp.eye(3), mask, scales=scales).ravel().tolist()
    [2.5, 2.5, 2.0]
    """
    outputs = [
        sliding_windows(operator, x, adjacency, mask, *extras, scale=scale, hops=hops)
        for operator, scale in zip(operators, scales, strict=True)
    ]
    return jnp.stack(outputs).mean(0)
