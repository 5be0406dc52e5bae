"""What the glances read: the geometry of boxes, and appearance from stored features or pixels."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float32

from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.models.dual_glance.config import BACKBONES, PAPER_PARTS, DualGlanceConfig, backbones
from jaxsocial.models.dual_glance.relative import box_sides, log_shape
from jaxsocial.models.fine_tuning import Backbone, union_boxes

# The kind of stored feature that describes each part.
_FEATURE_KINDS = {"people": "box", "regions": "box", "union": "pair", "image": "frame"}


def first_parts(config: DualGlanceConfig, spec: BatchSpec) -> tuple[str, ...]:
    """Returns the parts that the first glance sees. A part that the config names must exist."""
    if not config.first_glance:
        return ()
    available = {"boxes"}
    available |= {part for part, group in BACKBONES.items() if group in backbones(config)}
    available |= {p for p, kind in _FEATURE_KINDS.items() if getattr(spec.schema, f"{kind}_width")}
    for part in config.parts or ():
        if part not in available:
            raise UserError(
                f"model.parts: Nothing describes '{part}'. Prepare the dataset with pixels, or "
                f"with keep_frames=true and set model.{BACKBONES[part]}.name."
            )
    return tuple(part for part in config.parts or PAPER_PARTS if part in available)


def masked_boxes(batch: SceneBatch) -> Float32[Array, "batch frames slots 4"]:
    """Returns the boxes, with zeros in the empty slots."""
    return jnp.where(batch.mask[..., None], batch.boxes, 0)


def box_geometry(
    batch: SceneBatch, config: DualGlanceConfig, spec: BatchSpec
) -> Float32[Array, "batch frames slots features"]:
    """Returns the paper's five numbers of a box: corners and area, as fractions of the image."""
    boxes = masked_boxes(batch)
    if spec.schema.sized:
        image = _image_box(batch)
    else:  # the box around all people stands in for an image of unknown size
        image = _bounding_box(boxes, batch.mask & (np.arange(spec.slots) < spec.people))
    origin, size = image[..., :2], box_sides(image)
    low, high = (boxes[..., :2] - origin) / size, (boxes[..., 2:] - origin) / size
    features = [low, high, (high - low).prod(-1, keepdims=True)]
    if config.relative:
        features.append(log_shape(boxes, image))
    return jnp.concatenate(features, axis=-1)


def stored_features(batch: SceneBatch) -> dict[str, tuple[Array, Array]]:
    """Returns the features of boxes, pairs and frames that the batch has, each with its mask."""
    stored = {}
    if batch.box_features is not None:
        stored["box"] = batch.box_features.take(), batch.mask
    if batch.pair_features is not None and batch.pairs is not None:
        stored["pair"] = batch.pair_features.take(), batch.pairs[..., 0] >= 0
    if batch.frame_features is not None:
        stored["frame"] = batch.frame_features, batch.frame_mask
    return stored


def from_features(
    batch: SceneBatch, parts: Sequence[str], stats: Mapping[str, FeatureStats], dtype: DTypeLike
) -> dict[str, Array]:
    """Returns the standardised stored features of those `parts` that have any."""
    by_kind = {
        kind: jnp.where(mask[..., None], stats[kind].standardize(x), 0).astype(dtype)
        for kind, (x, mask) in stored_features(batch).items()
    }
    return {p: by_kind[_FEATURE_KINDS[p]] for p in parts if _FEATURE_KINDS.get(p) in by_kind}


def from_pixels(
    batch: SceneBatch, parts: Sequence[str], networks: Mapping[str, Backbone], people: int
) -> dict[str, Array]:
    """Returns the features of those `parts` that have a backbone among `networks`.

    People, unions and the image are cropped. All regions are pooled from one pass over the image.
    """
    assert batch.pairs is not None
    boxes, features = masked_boxes(batch), {}
    for part in parts:
        if BACKBONES.get(part) not in networks:
            continue
        network = networks[BACKBONES[part]]
        if part == "people":
            is_paired = (batch.pairs[..., None] == np.arange(people)).any((2, 3))
            features[part] = network.crops(batch, boxes[:, :, :people], is_paired)
        elif part == "union":
            features[part] = network.crops(batch, union_boxes(batch), batch.pairs[..., 0] >= 0)
        elif part == "regions":
            features[part] = network.regions(batch, boxes)
        else:
            whole = network.crops(batch, _image_box(batch), batch.frame_mask[..., None])
            features[part] = whole[:, :, 0]
    return features


def _image_box(batch: SceneBatch) -> Float32[Array, "batch frames 1 4"]:
    box = jnp.concatenate([jnp.zeros_like(batch.size), batch.size], axis=-1)
    return jnp.broadcast_to(box[:, None, None], (*batch.frame_mask.shape, 1, 4))


def _bounding_box(
    boxes: Float32[Array, "... slots 4"], mask: Bool[Array, "... slots"]
) -> Float32[Array, "... 1 4"]:
    mask, largest = mask[..., None], jnp.finfo(jnp.float32).max
    low = boxes[..., :2].min(-2, where=mask, initial=largest, keepdims=True)
    high = boxes[..., 2:].max(-2, where=mask, initial=-largest, keepdims=True)
    return jnp.where(mask.any(-2, keepdims=True), jnp.concatenate([low, high], axis=-1), 0)
