"""The multi-scale GCN without windows: the same result as `multi_scale`, straight from the band.

One hop of a GCN lets a frame see `reach` frames, and their degrees `reach` more. So all that a
window means to a frame is its *context*: how far off each edge is, up to 2 * reach. A frame has a
few distinct contexts, however many windows hold it. Its v-th context at a scale gives its rows of
that scale's v-th *variant* of the normalised band. As ReLU(c z) = c ReLU(z) for c >= 0, the means
over windows and scales fold into those rows, and a layer is  sum_v ReLU(A_v X W_scale(v)).
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsocial.core.backend import PORTABLE, Backend
from jaxsocial.graph.band import Band, band_product, inverse_sqrt, mask_band, reach_of, shift
from jaxsocial.graph.windows import Scale

Variants = Float[Array, "batch variants frames slots offsets slots"]


class FrameContexts(NamedTuple):
    """The distinct positions that each frame has in its windows, as variants of each scale."""

    scale: tuple[int, ...]  # of each variant
    behind: Int[np.ndarray, "variants frames"]  # frames of the window before this one
    ahead: Int[np.ndarray, "variants frames"]
    weight: Float[np.ndarray, "variants frames"]  # in the means; 0 where a frame has fewer contexts


def frame_contexts(frames: int, scales: Sequence[Scale], reach: int) -> FrameContexts:
    """Returns the contexts of a clip of `frames`, whose edges span at most `reach` frames."""
    scale_of, rows = [], []
    for index, scale in enumerate(scales):
        counts: list[Counter[tuple[int, int]]] = [Counter() for _ in range(frames)]
        for span in scale.spans(frames):
            for t in span:
                # The clip's own ends cut no edge.
                behind = t - span.start if span.start > 0 else 2 * reach
                ahead = span.stop - 1 - t if span.stop < frames else 2 * reach
                counts[t][min(behind, 2 * reach), min(ahead, 2 * reach)] += 1
        table = np.zeros((max(map(len, counts)), frames, 3))
        for t, count in enumerate(counts):
            for v, (context, windows) in enumerate(count.items()):
                table[v, t] = (*context, windows / count.total() / len(scales))
        scale_of += [index] * len(table)
        rows.append(table)
    behinds, aheads, weights = np.moveaxis(np.concatenate(rows), -1, 0)
    return FrameContexts(
        tuple(scale_of), behinds.astype(int), aheads.astype(int), weights.astype("f4")
    )


def normalized_variants(band: Band, contexts: FrameContexts) -> Variants:
    """Returns the band normalised inside each context, times the context's weight."""
    reach = reach_of(band)
    offsets = range(-reach, reach + 1)
    edges = band.sum(-1)[:, None]  # [batch, 1, frames, slots, offsets]

    def inside(offset: int) -> np.ndarray:
        return ((-contexts.behind <= offset) & (offset <= contexts.ahead))[None, ..., None]

    def scale_at(offset: int) -> Array:
        degree = sum(shift(edges[..., o + reach], offset, -2) * inside(offset + o) for o in offsets)
        return inverse_sqrt(jnp.multiply(degree, inside(offset)))

    scales = jnp.stack([scale_at(offset) for offset in offsets], axis=-2)
    receivers = scales[..., reach, :] * contexts.weight[None, ..., None]
    return receivers[..., None, None] * band[:, None] * scales[..., None, :, :]


def sum_variants(
    projected: Float[Array, "batch frames slots scales_x_width"],
    variants: Variants,
    scale_of: tuple[int, ...],
) -> Float[Array, "batch frames slots width"]:
    """Returns sum_v ReLU(A_v Y_scale(v)), where Y holds each scale's X W side by side."""
    scales = jnp.split(projected, scale_of[-1] + 1, axis=-1)
    total = sum(
        jax.nn.relu(band_product(variants[:, v], scales[index])).astype(jnp.float32)
        for v, index in enumerate(scale_of)
    )
    return jnp.asarray(total, projected.dtype)


def multi_scale_gcn(
    x: Float[Array, "batch frames slots width"],
    band: Float[Array, "batch frames slots offsets slots"],
    mask: Bool[Array, "batch frames slots"],
    weights: Sequence[Sequence[Float[Array, "_ _"]]],
    *,
    scales: Sequence[Scale],
    backend: Backend = PORTABLE,
) -> Float[Array, "batch frames slots out"]:
    """Applies layers of mean_scales mean_windows ReLU(D^-1/2 A D^-1/2 X W).

    W is `weights[layer][scale]`. Each layer must take the width that the one before it gives.

    >>> x, mask = jnp.array([1.0, 3.0, 5.0]).reshape(1, 3, 1, 1), jnp.ones((1, 3, 1), bool)
    >>> band, weights = jnp.ones((1, 3, 1, 3, 1)), [[jnp.eye(1)]]
    >>> multi_scale_gcn(x, band, mask, weights, scales=[Scale(2, 2)]).round(3).ravel().tolist()
    [2.0, 2.0, 5.0]
    """
    contexts = frame_contexts(mask.shape[1], scales, reach_of(band))
    variants = normalized_variants(mask_band(band, mask), contexts).astype(x.dtype)
    x = jnp.where(mask[..., None], x, 0)
    for layer in weights:
        projected = x @ jnp.concatenate(list(layer), axis=1).astype(x.dtype)
        x = _fused_sum(projected, variants, contexts.scale, backend)
    return x


def _fused_sum(
    projected: Array, variants: Variants, scale_of: tuple[int, ...], backend: Backend
) -> Array:
    if backend.kernels:
        from jaxsocial.graph import band_kernel

        if band_kernel.fits(projected, variants, scale_of):
            return band_kernel.sum_variants(projected, variants, scale_of, sum_variants, backend)
    return sum_variants(projected, variants, scale_of)
