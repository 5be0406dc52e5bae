"""The band: an adjacency over frames of slots whose edges span at most `reach` frames.

`band[t, i, o, j]` weighs the message to slot i of frame t from slot j of frame t + o - reach.
Its size is linear in the number of frames.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped

Band = Float[Array, "*batch frames slots offsets slots"]
SlotMask = Bool[Array, "*batch frames slots"]


def reach_of(band: Band) -> int:
    """Returns the most frames that an edge of `band` can span."""
    return band.shape[-2] // 2


def shift(x: Shaped[Array, "*shape"], by: int, axis: int) -> Shaped[Array, "*shape"]:
    """Returns `out[t] = x[t + by]` along `axis`, with zeros past either end."""
    padding = [(0, 0, 0)] * x.ndim
    by = max(-x.shape[axis], min(by, x.shape[axis]))
    padding[axis] = (-by, by, 0)
    return lax.pad(x, jnp.zeros((), x.dtype), padding)


def senders(
    x: Shaped[Array, "*batch frames slots"], reach: int
) -> Shaped[Array, "*batch frames 1 offsets slots"]:
    """Lays out a value for each slot so that it broadcasts along the band's senders."""
    shifted = [shift(x, offset, axis=-2) for offset in range(-reach, reach + 1)]
    return jnp.stack(shifted, axis=-2)[..., None, :, :]


def mask_band(band: Band, mask: SlotMask) -> Band:
    """Drops every edge that touches an empty slot or leaves the clip.

    >>> mask_band(jnp.ones((3, 1, 3, 1)), jnp.array([[True], [True], [False]])).squeeze().tolist()
    [[0.0, 1.0, 1.0], [1.0, 1.0, 0.0], [0.0, 0.0, 0.0]]
    """
    return jnp.where(mask[..., None, None] & senders(mask, reach_of(band)), band, 0)


def band_to_dense(band: Band) -> Float[Array, "*batch nodes nodes"]:
    """Returns the full adjacency, with nodes ordered by frame: node = frame * slots + slot.

    >>> band_to_dense(jnp.ones((3, 1, 3, 1))).tolist()
    [[1.0, 1.0, 0.0], [1.0, 1.0, 1.0], [0.0, 1.0, 1.0]]
    """
    *batch, frames, slots, offsets, _ = band.shape
    offset = np.arange(frames)[None, :] - np.arange(frames)[:, None] + reach_of(band)
    dense = sum(
        jnp.where((offset == o)[:, None, :, None], band[..., o : o + 1, :], 0)
        for o in range(offsets)
    )
    return jnp.reshape(dense, (*batch, frames * slots, frames * slots))


def band_product(
    band: Band, x: Float[Array, "*batch frames slots width"]
) -> Float[Array, "*batch frames slots width"]:
    """Returns A X. `x` must be finite, even in empty slots."""
    reach = reach_of(band)
    nearby = jnp.concatenate([shift(x, o, axis=-3) for o in range(-reach, reach + 1)], axis=-2)
    return band.reshape(*band.shape[:-2], nearby.shape[-2]).astype(x.dtype) @ nearby


def inverse_sqrt(degree: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns degree^-1/2, and 0 with a finite gradient for a node without edges."""
    return jnp.where(degree > 0, lax.rsqrt(jnp.where(degree > 0, degree, 1)), 0)
