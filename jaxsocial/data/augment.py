"""The changes that the step makes to training scenes."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.config import DataConfig
from jaxsocial.data.order import mix
from jaxsocial.data.records import LabelGroup

_MIRROR_STREAM = np.uint32(0xFFFF_FFFF)  # no frame has this number


def augmented(batch: SceneBatch, config: DataConfig, groups: dict[str, LabelGroup]) -> SceneBatch:
    return _mirror_some(batch, groups) if config.mirror else batch


def _mirror_some(batch: SceneBatch, groups: dict[str, LabelGroup]) -> SceneBatch:
    """Mirrors the boxes, frames and labels of about half of the training examples."""
    chosen = (batch.seed != 0) & (mix(batch.seed, _MIRROR_STREAM) & 1 == 1)

    def either(mirrored: Array, plain: Array) -> Array:
        return jnp.where(chosen.reshape(-1, *[1] * (plain.ndim - 1)), mirrored, plain)

    left, top, right, bottom = jnp.unstack(batch.boxes, axis=-1)
    width = batch.size[:, 0, None, None]
    boxes = either(jnp.stack([width - right, top, width - left, bottom], axis=-1), batch.boxes)
    labels = dict(batch.labels)
    for name, group in groups.items():
        if group.mirrored:
            order = np.array([group.mirrored.index(label) for label in group.names])
            labels[name] = either(labels[name][..., order], labels[name])
    images = None if batch.images is None else either(batch.images[..., ::-1, :], batch.images)
    return batch._replace(boxes=boxes, labels=labels, images=images)
