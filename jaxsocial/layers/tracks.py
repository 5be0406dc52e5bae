"""How a box differs from the rest of its track."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int


def from_track_mean(
    x: Float[Array, "batch frames slots width"],
    track: Int[Array, "batch frames slots"],
    mask: Bool[Array, "batch frames slots"],
) -> Float32[Array, "batch frames slots width"]:
    """x less its track's mean over the clip. Zero for a box without a track."""

    def of_clip(x: Array, ids: Array) -> Array:
        # An id's first place in sorted order numbers the tracks densely, whatever the ids are.
        number = jnp.searchsorted(jnp.sort(ids), ids)
        sums = jax.ops.segment_sum(x, number, len(ids))
        return x - sums[number] / jnp.bincount(number, length=len(ids))[number, None]

    tracked = mask & (track >= 0)
    values = jnp.where(tracked[..., None], x, 0).astype(jnp.float32)
    ids = jnp.where(tracked, track, -1).reshape(len(x), -1)
    return jax.vmap(of_clip)(values.reshape(*ids.shape, -1), ids).reshape(x.shape)
