"""Runs any operator in windows that slide along a clip, at several scales."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree, Shaped

from jaxsocial.graph.band import band_to_dense, mask_band, reach_of
from jaxsocial.graph.pieces import Pieces, shared_pieces, whole_windows

# (x [nodes, width], adjacency [nodes, nodes], mask [nodes], *extras) -> [nodes, width]
OperatorFn = Callable[..., Array]
Adjacency = Float[Array, "frames slots offsets slots"] | Float[Array, "nodes nodes"]

# The most nodes in a piece, for an operator on a dense adjacency whose hops allow pieces.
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


def dense_pieces(scale: Scale, frames: int, slots: int, halo: int | None) -> Pieces:
    """Returns the pieces for an operator that looks `halo` frames away, or None for any distance.

    Its cost is quadratic in a piece's length, so no piece is longer than a window.
    """
    if halo is None:
        return whole_windows(scale.spans(frames))
    return shared_pieces(scale.spans(frames), halo, min(scale.window, PIECE_NODES // slots))


def cut_frames(
    pieces: Pieces, values: Shaped[Array, " frames *rest"]
) -> Shaped[Array, "pieces length *rest"]:
    """Returns the values of each piece's frames. Those of its padding are arbitrary."""
    values = jnp.asarray(values)
    if not _is_in_order(pieces):
        return values.at[np.maximum(pieces.frame, 0)].get(mode="promise_in_bounds")
    padding = [(0, pieces.frame.size - len(values)), *[(0, 0)] * (values.ndim - 1)]
    return jnp.pad(values, padding).reshape(*pieces.frame.shape, *values.shape[1:])


def cut_mask(
    pieces: Pieces, mask: Bool[Array, "frames slots"]
) -> Bool[Array, "pieces length slots"]:
    """Returns the mask of each piece."""
    return cut_frames(pieces, mask) & (pieces.frame >= 0)[..., None]


def cut_nodes(
    pieces: Pieces, values: Shaped[Array, "frames slots *rest"], mask: Bool[Array, "frames slots"]
) -> Shaped[Array, "pieces length slots *rest"]:
    """Returns the values of each piece's nodes, with zeros in empty slots."""
    return zero_outside(cut_mask(pieces, mask), cut_frames(pieces, values))


def cut_graph(
    pieces: Pieces, adjacency: Adjacency, mask: Bool[Array, "frames slots"]
) -> Float[Array, "pieces _ _ _ _"]:
    """Returns each piece's subgraph, without the edges of empty slots.

    A dense adjacency gives bands of a single frame, whose slots are all the nodes of a piece.
    """
    present, slots = cut_mask(pieces, mask), mask.shape[-1]
    if adjacency.ndim == 2:
        node = np.maximum(pieces.frame, 0)[..., None] * slots + np.arange(slots)
        node = node.reshape(len(node), -1)
        blocks = jnp.asarray(adjacency)[node[:, :, None], node[:, None, :]]
        return mask_band(blocks[:, None, :, None], present.reshape(len(node), 1, -1))
    reach = reach_of(adjacency)
    segment = np.pad(pieces.segment, ((0, 0), (reach, reach)), constant_values=-2)
    nearby = np.lib.stride_tricks.sliding_window_view(segment, 2 * reach + 1, axis=1)
    is_linked = (nearby == pieces.segment[..., None])[:, :, None, :, None]
    return mask_band(jnp.where(is_linked, cut_frames(pieces, adjacency), 0), present)


def sum_pieces(
    pieces: Pieces, values: Float[Array, "pieces length *rest"]
) -> Float[Array, " frames *rest"]:
    """Returns each frame's sum over the pieces. `values` are weighted by `pieces.weight`."""
    frames, flat = pieces.frame.max() + 1, lax.collapse(values, 0, 2)
    if _is_in_order(pieces):
        return flat[:frames]
    total, frame = jnp.zeros((frames, *flat.shape[1:])), np.maximum(pieces.frame.ravel(), 0)
    return total.at[frame].add(flat, mode="promise_in_bounds").astype(values.dtype)


def zero_outside(
    mask: Bool[Array, "..."], values: Shaped[Array, "*shape"]
) -> Shaped[Array, "*shape"]:
    """Returns `values` with zeros where `mask`, which has its leading axes, is false."""
    mask = jnp.expand_dims(mask, range(mask.ndim, values.ndim))
    return jnp.where(mask, values, jnp.zeros((), values.dtype))


def _is_in_order(pieces: Pieces) -> bool:
    """Returns whether the pieces are just the clip, reshaped."""
    frame, frames = pieces.frame.ravel(), pieces.frame.max() + 1
    return np.array_equal(frame[:frames], np.arange(frames)) and not (frame[frames:] >= 0).any()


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
    degrees); None means any distance. With `hops` and a band, cost is linear in a window's length,
    and overlapping windows share their work.

    >>> def total(x, adjacency, mask):
    ...     return jnp.broadcast_to(x.sum(0), x.shape)
    >>> x, mask = jnp.array([[[1.0]], [[2.0]], [[4.0]]]), jnp.ones((3, 1), bool)
    >>> sliding_windows(total, x, jnp.eye(3), mask, scale=Scale(2, 1)).ravel().tolist()
    [3.0, 4.5, 6.0]
    """
    halo = None if hops is None or adjacency.ndim == 2 else (hops + 1) * reach_of(adjacency)
    frames, slots = mask.shape
    pieces = dense_pieces(scale, frames, slots, halo)

    def as_nodes(values: Array) -> Array:
        return lax.collapse(cut_nodes(pieces, values, mask), 1, 3)

    blocks, present = band_to_dense(cut_graph(pieces, adjacency, mask)), as_nodes(mask)
    out = jax.vmap(operator)(as_nodes(x), blocks, present, *jax.tree.map(as_nodes, extras))
    out = zero_outside(present, out).reshape(*pieces.frame.shape, slots, -1)
    return sum_pieces(pieces, out * pieces.weight[..., None, None]).astype(x.dtype)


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
