"""Propagation, D^-1/2 A D^-1/2 X, on a dense adjacency and on the band. Degrees are row sums."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsocial.graph.band import (
    Band,
    SlotMask,
    band_product,
    inverse_sqrt,
    mask_band,
    reach_of,
    senders,
)


def normalize(
    adjacency: Float[Array, "*batch nodes nodes"], mask: Bool[Array, "*batch nodes"]
) -> Float[Array, "*batch nodes nodes"]:
    """Returns D^-1/2 A D^-1/2 among the nodes of `mask`, in float32. No self-loops are added.

    >>> normalize(jnp.full((2, 2), 4.0), jnp.array([True, False])).round(3).tolist()
    [[1.0, 0.0], [0.0, 0.0]]
    """
    adjacency = jnp.where(mask[..., :, None] & mask[..., None, :], adjacency, 0).astype(jnp.float32)
    scale = inverse_sqrt(adjacency.sum(-1))
    return scale[..., :, None] * adjacency * scale[..., None, :]


def propagate_dense(
    x: Float[Array, "*batch nodes width"],
    adjacency: Float[Array, "*batch nodes nodes"],
    mask: Bool[Array, "*batch nodes"],
) -> Float[Array, "*batch nodes width"]:
    """Returns D^-1/2 A D^-1/2 X among the nodes of `mask`, and zeros for the others.

    >>> x, adjacency = jnp.array([[1.0], [3.0]]), jnp.ones((2, 2))
    >>> propagate_dense(x, adjacency, jnp.array([True, True])).round(3).tolist()
    [[2.0], [2.0]]
    """
    return normalize(adjacency, mask).astype(x.dtype) @ jnp.where(mask[..., None], x, 0)


def propagate_band(
    x: Float[Array, "*batch frames slots width"], band: Band, mask: SlotMask
) -> Float[Array, "*batch frames slots width"]:
    """Returns D^-1/2 A D^-1/2 X, at a cost linear in the number of frames.

    >>> x, band = jnp.array([[[1.0]], [[3.0]]]), jnp.ones((2, 1, 3, 1))
    >>> propagate_band(x, band, jnp.ones((2, 1), bool)).round(3).ravel().tolist()
    [2.0, 2.0]
    """
    band = mask_band(band, mask)
    scale = inverse_sqrt(band.sum((-2, -1)))
    normalized = scale[..., None, None] * band * senders(scale, reach_of(band))
    return band_product(normalized, jnp.where(mask[..., None], x, 0))
