"""Help for datasets that are too small to learn from appearance features as they are."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsocial.data.batch import SceneBatch
from jaxsocial.layers.pooling import dropout, masked_pool
from jaxsocial.layers.tracks import from_track_mean
from jaxsocial.models.fine_tuning import as_rows

_BOX_STREAM, _FRAME_STREAM = 100, 101  # apart from the streams of the heads' dropout


def as_changes(batch: SceneBatch) -> SceneBatch:
    """Replaces each feature by its distance from its mean over the track, or over the frames.

    Clothes and background stay the same through a clip, so they drop out, and the action is left.
    """
    if batch.box_features is not None:
        boxes = from_track_mean(batch.box_features.take(), batch.track, batch.mask)
        batch = _with_boxes(batch, jnp.abs(boxes).astype(batch.box_features.table.dtype))
    if (frames := batch.frame_features) is not None:
        changes = frames - masked_pool(frames, batch.frame_mask, (1,))[:, None]
        batch = batch._replace(frame_features=jnp.abs(changes))
    return batch


def with_features_dropped(batch: SceneBatch, rate: float) -> SceneBatch:
    """Applies dropout that takes the same features from all of a clip."""

    def drop(x: Array, stream: int) -> Array:
        ones = jnp.ones((len(x), *[1] * (x.ndim - 2), x.shape[-1]), x.dtype)
        return x * dropout(ones, rate, batch.seed, stream)

    if batch.box_features is not None:
        batch = _with_boxes(batch, drop(batch.box_features.take(), _BOX_STREAM))
    if batch.frame_features is not None:
        batch = batch._replace(frame_features=drop(batch.frame_features, _FRAME_STREAM))
    return batch


def _with_boxes(batch: SceneBatch, features: Array) -> SceneBatch:
    return batch._replace(box_features=as_rows(features, batch.mask))
