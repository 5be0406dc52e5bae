"""Where each part's appearance comes from: stored features, or backbones on the pixels."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from jaxsocial.core.rows import Rows
from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.models.dual_glance import geometry
from jaxsocial.models.dual_glance.config import BACKBONES, PAPER_PARTS, DualGlanceConfig, backbones
from jaxsocial.models.fine_tuning import Backbone, union_boxes

_STORED = {"people": "box", "regions": "box", "union": "pair", "image": "frame"}


def first_parts(config: DualGlanceConfig, spec: BatchSpec) -> tuple[str, ...]:
    """What the first glance sees. A part that was asked for by name must be there."""
    if not config.first_glance:
        return ()
    there = {part for part, group in BACKBONES.items() if group in backbones(config)} | {"boxes"}
    there |= {part for part, kind in _STORED.items() if getattr(spec.schema, f"{kind}_width")}
    for part in config.parts or ():
        if part not in there:
            raise UserError(
                f"model.parts: Nothing describes '{part}'. Prepare the dataset with pixels, or "
                f"with keep_frames=true and set model.{BACKBONES[part]}.name."
            )
    return tuple(part for part in config.parts or PAPER_PARTS if part in there)


def with_pairs(
    batch: SceneBatch, pairs: Int32[Array, "batch frames drawn 2"], places: Array
) -> SceneBatch:
    """With only these pairs, which lay at `places`."""
    if (stored := batch.pair_features) is not None:
        stored = Rows(stored.table, jnp.take_along_axis(stored.at, places, axis=2))
    return batch._replace(pairs=pairs, pair_features=stored)


def clean_boxes(batch: SceneBatch) -> Float32[Array, "batch frames slots 4"]:
    return jnp.where(batch.mask[..., None], batch.boxes, 0)


def box_numbers(
    batch: SceneBatch, config: DualGlanceConfig, spec: BatchSpec
) -> Float32[Array, "batch frames slots numbers"]:
    boxes = clean_boxes(batch)
    is_person = batch.mask & (np.arange(spec.slots) < spec.people)
    frame = _image_box(batch) if spec.schema.sized else geometry.people_frame(boxes, is_person)
    return geometry.placement(boxes, frame, shapes=config.relative)


def stored_features(batch: SceneBatch) -> dict[str, tuple[Array, Array]]:
    """Each kind that the batch has, with its mask."""
    stored = {}
    if batch.box_features is not None:
        stored["box"] = batch.box_features.take(), batch.mask
    if batch.pair_features is not None and batch.pairs is not None:
        stored["pair"] = batch.pair_features.take(), batch.pairs[..., 0] >= 0
    if batch.frame_features is not None:
        stored["frame"] = batch.frame_features, batch.frame_mask
    return stored


def from_features(
    batch: SceneBatch, parts: Sequence[str], stats: dict[str, FeatureStats], dtype: Any
) -> dict[str, Any]:
    standard = {}
    for kind, (x, mask) in stored_features(batch).items():
        mean, std = stats[kind]
        standard[kind] = jnp.where(mask[..., None], (x - mean) / std, 0).astype(dtype)
    return {part: standard[_STORED[part]] for part in parts if _STORED.get(part) in standard}


def from_pixels(
    batch: SceneBatch, parts: Sequence[str], networks: Mapping[str, Backbone], people: int
) -> dict[str, Any]:
    """People, unions and the image are cropped. All regions are pooled from one pass."""
    assert batch.pairs is not None
    boxes, seen = clean_boxes(batch), {}
    for part in parts:
        if (network := networks.get(BACKBONES.get(part, ""))) is None:
            continue
        if part == "people":
            paired = (batch.pairs[..., None] == np.arange(people)).any((2, 3))
            seen[part] = network.crops(batch, boxes[:, :, :people], paired)
        elif part == "union":
            seen[part] = network.crops(batch, union_boxes(batch), batch.pairs[..., 0] >= 0)
        elif part == "regions":
            seen[part] = network.regions(batch, boxes)
        else:
            seen[part] = network.crops(batch, _image_box(batch), batch.frame_mask[..., None])[
                :, :, 0
            ]
    return seen


def _image_box(batch: SceneBatch) -> Float32[Array, "batch frames 1 4"]:
    box = jnp.concatenate([jnp.zeros_like(batch.size), batch.size], axis=-1)
    return jnp.broadcast_to(box[:, None, None], (*batch.frame_mask.shape, 1, 4))
