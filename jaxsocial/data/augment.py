"""Random augmentation of training scenes, inside the compiled step.

All frames of a clip change alike. Every draw is a hash of the example's seed, and an example with
seed 0 (outside training) stays as it is.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8

from jaxsocial.config.schema import DataConfig
from jaxsocial.core.rng import hash32
from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.records import LabelGroup

# Streams of random numbers that no frame has as its number.
_MIRROR, _ZOOM, _SHIFT, _COLOUR = (np.uint32(0xFFFF_FFFF - 4 * i) for i in range(4))
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def augmented(batch: SceneBatch, config: DataConfig, groups: dict[str, LabelGroup]) -> SceneBatch:
    """Returns the batch after the mirroring, colour jitter, zoom and shift that `config` sets."""
    if config.mirror:
        batch = _random_mirror(batch, groups)
    if config.colour and batch.images is not None:
        batch = _colour_jitter(batch, config.colour)
    if config.zoom or config.shift:
        batch = _random_zoom_and_shift(batch, config.zoom, config.shift)
    return batch


def mirrored_boxes(batch: SceneBatch) -> Float[Array, "batch frames slots 4"]:
    """Returns the batch's boxes, flipped from left to right."""
    left, top, right, bottom = jnp.unstack(batch.boxes, axis=-1)
    width = batch.size[:, 0, None, None]
    return jnp.stack([width - right, top, width - left, bottom], axis=-1)


def mirrored_classes(values: Array, group: LabelGroup) -> Array:
    """Returns `values`, of shape `[..., classes]`, with the left and right classes exchanged."""
    in_mirror = group.mirrored or group.names
    return values[..., np.array([in_mirror.index(label) for label in group.names])]


def _random_mirror(batch: SceneBatch, groups: dict[str, LabelGroup]) -> SceneBatch:
    """Mirrors the boxes, frames and labels of about half of the training examples."""
    chosen = (batch.seed != 0) & (hash32(batch.seed, _MIRROR) & 1 == 1)
    boxes, labels, images = mirrored_boxes(batch), dict(batch.labels), batch.images
    for name, group in groups.items():
        if group.mirrored:
            labels[name] = _select(chosen, mirrored_classes(labels[name], group), labels[name])
    if images is not None:
        images = _select(chosen, images[..., ::-1, :], images)
    return batch._replace(boxes=_select(chosen, boxes, batch.boxes), labels=labels, images=images)


def _random_zoom_and_shift(batch: SceneBatch, zoom: float, shift: float) -> SceneBatch:
    """Scales and shifts each clip, but keeps its boxes in view, since its labels describe them.

    A larger picture is cropped, and a smaller one lies on black.
    """
    size = jnp.maximum(batch.size, 1)
    fractions = jnp.clip(batch.boxes / jnp.tile(size, (1, 2))[:, None, None], 0, 1)
    low = fractions[..., :2].min((1, 2), where=batch.mask[..., None], initial=1)
    high = fractions[..., 2:].max((1, 2), where=batch.mask[..., None], initial=0)
    max_scale = 1 / jnp.maximum(high - low, 1e-3).max(1, keepdims=True)
    scale = jnp.minimum((1 + zoom) ** _uniform(batch, _ZOOM, 1), max_scale)
    offset = (1 - scale) / 2 + shift * _uniform(batch, _SHIFT, 2)
    offset = jnp.clip(offset, -scale * low, 1 - scale * high)

    is_training, images = batch.seed != 0, batch.images
    boxes = batch.boxes * scale[:, None, None] + jnp.tile(offset * size, (1, 2))[:, None, None]
    if images is not None:
        images = _select(is_training, jax.vmap(_warp)(images, scale, offset), images)
    return batch._replace(boxes=_select(is_training, boxes, batch.boxes), images=images)


def _warp(
    frames: UInt8[Array, "frames height width 3"],
    scale: Float[Array, " 1"],
    offset: Float[Array, " 2"],
) -> UInt8[Array, "frames height width 3"]:
    sides = np.array(frames.shape[1:3], np.float32)
    warped = jax.image.scale_and_translate(
        frames.astype(jnp.float32),
        frames.shape,
        (1, 2),
        jnp.tile(scale, 2),
        offset[::-1] * sides,
        "linear",
        precision=jax.lax.Precision.DEFAULT,
    )
    return _to_uint8(warped)


def _colour_jitter(batch: SceneBatch, strength: float) -> SceneBatch:
    assert batch.images is not None
    factors = 1 + strength * _uniform(batch, _COLOUR, 3)
    brightness, contrast, saturation = factors.T.reshape(3, -1, 1, 1, 1, 1)
    images = batch.images.astype(jnp.float32)
    grey = (images * _LUMA.reshape(1, 1, 1, 1, 3)).sum(-1, keepdims=True)
    mean = grey.mean((2, 3), keepdims=True)
    images = brightness * (mean + contrast * (grey - mean + saturation * (images - grey)))
    return batch._replace(images=_select(batch.seed != 0, _to_uint8(images), batch.images))


def _uniform(batch: SceneBatch, stream: np.uint32, count: int) -> Float[Array, "batch count"]:
    """Returns `count` numbers for each example, uniform from -1 to 1."""
    streams = stream - np.arange(count, dtype=np.uint32)[None]
    return hash32(batch.seed[:, None], streams).astype(jnp.float32) / np.float32(2**31) - 1


def _select(chosen: Bool[Array, " batch"], changed: Array, plain: Array) -> Array:
    return jnp.where(chosen.reshape(-1, *[1] * (plain.ndim - 1)), changed, plain)


def _to_uint8(images: Float[Array, "..."]) -> UInt8[Array, "..."]:
    return jnp.clip(jnp.round(images), 0, 255).astype(jnp.uint8)
