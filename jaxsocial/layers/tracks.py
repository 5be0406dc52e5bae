"""Sums and means along the tracks of a clip."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int

Tracks = Int[Array, "batch frames slots"]
Mask = Bool[Array, "batch frames slots"]


def number_tracks(track: Tracks, mask: Mask) -> Tracks:
    """Returns each box's track as a number below frames x slots, whatever the ids are.

    An untracked box or an empty slot is a track by itself.

    >>> number_tracks(jnp.array([[[70, -1], [-1, 70]]]), jnp.ones((1, 2, 2), bool)).tolist()
    [[[2, 1], [0, 2]]]
    """
    unique_ids = -1 - jnp.arange(track[0].size).reshape(1, *track.shape[1:])
    ids = jnp.where(mask & (track >= 0), track, unique_ids).reshape(len(track), -1)
    return jax.vmap(jnp.searchsorted)(jnp.sort(ids), ids).reshape(track.shape)


def track_sums(
    values: Float[Array, "batch some_frames slots ..."],
    value_tracks: Int[Array, "batch some_frames slots"],
    tracks: Tracks,
) -> Float32[Array, "batch frames slots ..."]:
    """Returns, for each box of `tracks`, the sum of the `values` on its track.

    `tracks` is from `number_tracks`, and `value_tracks` is its part for the frames of `values`.
    """

    def sum_clip(values: Array, value_tracks: Array, tracks: Array) -> Array:
        return jnp.zeros((tracks.size, *values.shape[2:])).at[value_tracks].add(values)[tracks]

    return jax.vmap(sum_clip)(values, value_tracks, tracks)


def from_track_mean(
    x: Float[Array, "batch frames slots width"], track: Tracks, mask: Mask
) -> Float32[Array, "batch frames slots width"]:
    """Returns x minus its track's mean over the clip, which is 0 for a box without a track."""
    tracks = number_tracks(track, mask)
    x = jnp.where((mask & (track >= 0))[..., None], x, 0).astype(jnp.float32)
    counts = track_sums(jnp.ones((*mask.shape, 1)), tracks, tracks)
    return x - track_sums(x, tracks, tracks) / counts
