"""Training through a convolutional network: frames in, features of their boxes out."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Real

from jaxsocial.backbones import trainable
from jaxsocial.backbones.pretrained import Convolutional, normalisation, normalised
from jaxsocial.backbones.vgg import GRID, VGG
from jaxsocial.backbones.weights import Params, pinned
from jaxsocial.config.fields import setting
from jaxsocial.core.backend import PORTABLE, Backend
from jaxsocial.core.boxes import union_box
from jaxsocial.core.rows import Rows
from jaxsocial.data.batch import SceneBatch
from jaxsocial.errors import UserError
from jaxsocial.layers.filled import map_filled
from jaxsocial.layers.norms import rms_normalize
from jaxsocial.layers.roi_align import pool_regions
from jaxsocial.models.base import Stage
from jaxsocial.runtime.progress import log

RANDOM = "random"
Boxes = Float[Array, "batch frames boxes 4"]  # corners, in pixels of `batch.size`
Features = Float[Array, "batch frames boxes width"]
_SAMPLES = 14  # along a region's side at least, as in extraction


@dataclass(frozen=True)
class BackboneConfig:
    """A convolutional network that a model trains through, and how its maps are pooled."""

    name: trainable.Name | None = None  # None: the dataset's stored features
    weights: str | None = None  # a hub name, local safetensors or "random"; None: ImageNet's
    share: float = setting(0.5, low=0, high=1)  # of the steps that tune it; it is frozen after them
    stages: tuple[int, ...] | None = setting(None, low=1, high=5)  # to pool from; None: the last
    bins: int = setting(1, low=1, high=14)  # a region is pooled to bins x bins, which are joined
    dense: bool = False  # a VGG's regions and crops go on through its two dense layers
    crop_size: int = setting(224, low=32, high=512)
    narrow: int = setting(1, low=1, high=32)  # divides every width


class Backbone(nn.Module):
    """A trainable convolutional network, which turns frames and boxes into features.

    The features change in training, so they cannot be standardised in advance. They are scaled to a
    mean square of 1 and not centred, so that cosines mean what they do between stored features.
    """

    config: BackboneConfig
    backend: Backend = PORTABLE

    def setup(self) -> None:
        def initial(key: Array) -> Params:
            is_random = self.config.weights == RANDOM
            return trainable.initial_weights(key if is_random else None, _network(self.config))

        self.weights = self.param("network", initial)

    def __call__(self, batch: SceneBatch) -> SceneBatch:
        """Returns the batch with features of boxes, frames and pairs, from one pass over a frame.

        Call `take()` on its `Rows`, because `project_rows` passes no gradient to their table.
        """
        maps = self._maps(batch)
        frames = _image_features(self.config, self._folded(), maps[-1]).reshape(
            *batch.frame_mask.shape, -1
        )
        batch = batch._replace(
            box_features=as_rows(self._pooled(maps, batch, batch.boxes), batch.mask),
            frame_features=jnp.where(batch.frame_mask[..., None], frames, 0),
        )
        if batch.pairs is None:
            return batch
        unions = self._pooled(maps, batch, union_boxes(batch))
        return batch._replace(pair_features=as_rows(unions, batch.pairs[..., 0] >= 0))

    def regions(self, batch: SceneBatch, boxes: Boxes) -> Features:
        """Returns the features of `boxes`, by RoIAlign on the feature maps of each frame."""
        return self._pooled(self._maps(batch), batch, boxes)

    def crops(
        self, batch: SceneBatch, boxes: Boxes, mask: Bool[Array, "batch frames boxes"]
    ) -> Features:
        """Runs the whole network on each box, stretched to a square. Empty slots cost nothing."""
        chunk = min(4 if self.backend.platform == "cpu" else 32, mask.size)
        embed = partial(_embed_crops, self.config, self.backend.dtype)
        inputs = _images(batch), _fractions(batch, boxes)
        features = map_filled(embed, chunk, self.weights, inputs, mask.ravel(), self.backend)
        return features.reshape(*mask.shape, -1)

    def _folded(self) -> Params:
        return trainable.folded(self.weights, self.backend.dtype)

    def _maps(self, batch: SceneBatch) -> list[Array]:
        return _maps(self.config, self._folded(), _images(batch), self.backend.dtype)

    def _pooled(self, maps: list[Array], batch: SceneBatch, boxes: Boxes) -> Features:
        config, fractions = self.config, _fractions(batch, boxes)
        bins = GRID if config.dense else config.bins
        pool = partial(pool_regions, size=(bins, bins), samples=max(math.ceil(_SAMPLES / bins), 2))
        chosen = [maps[stage - 1] for stage in config.stages or [len(maps)]]
        grids = jnp.concatenate([jax.vmap(pool)(x, fractions) for x in chosen], axis=-1)
        if config.dense:
            features = _image_features(config, self._folded(), grids.reshape(-1, *grids.shape[2:]))
            return features.reshape(*boxes.shape[:-1], -1)
        return rms_normalize(grids.reshape(*boxes.shape[:-1], -1))


def union_boxes(batch: SceneBatch) -> Float[Array, "batch frames pairs 4"]:
    """Returns the box around the two people of each pair."""
    assert batch.pairs is not None
    first, second = (
        jnp.take_along_axis(batch.boxes, jnp.maximum(slot, 0)[..., None], axis=2)
        for slot in jnp.unstack(batch.pairs, axis=-1)
    )
    return union_box(first, second)


def as_rows(features: Features, mask: Bool[Array, "batch frames boxes"]) -> Rows:
    """Returns the features in the form that a batch holds stored ones in."""
    indices = jnp.where(mask, jnp.arange(mask.size).reshape(mask.shape), -1)
    return Rows(features.reshape(mask.size, -1), indices)


def fine_tuning_stages(config: BackboneConfig, group: str = "backbone") -> tuple[Stage, ...]:
    """Returns stages for `Model.stages`: everything learns, and then all but the backbone."""
    if not config.name:
        return (Stage(),)
    stages = Stage(config.share), Stage(1 - config.share, frozen=(group,))
    return tuple(stage for stage in stages if stage.fraction)


def pretrained_groups(**configs: BackboneConfig) -> dict[str, Callable[[], Params]]:
    """Returns loaders for `Model.pretrained`, given each parameter group's backbone."""

    def load(config: BackboneConfig) -> Params:
        assert config.name
        source = pinned(config.weights or trainable.hub_name(config.name))
        log.info(f"The {config.name} starts from {source}.")
        return {"network": trainable.pretrained_weights(source, _network(config), config.name)}

    return {
        group: partial(load, config)
        for group, config in configs.items()
        if config.name and config.weights != RANDOM
    }


def _network(config: BackboneConfig) -> Convolutional:
    """Returns the layers that `config` uses."""
    assert config.name
    network = trainable.architecture(config.name, config.narrow)
    last = max(config.stages or [network.depth])
    if last > network.depth:
        raise UserError(f"A backbone's 'stages': {config.name} has stages 1 to {network.depth}.")
    if config.dense and (not isinstance(network, VGG) or config.stages or config.bins > 1):
        raise UserError(
            "A backbone's 'dense' needs a VGG, with 'stages' and 'bins' unset. Set dense=false."
        )
    return network if config.dense else network.up_to(last)


def _maps(
    config: BackboneConfig,
    params: Params,
    pixels: Real[Array, "n height width 3"],
    dtype: DTypeLike,
) -> list[Array]:
    network = _network(config)
    images = normalised(pixels, normalisation(network), dtype)
    maps: Any = network.apply({"params": params}, images, method="maps")
    return maps


def _image_features(
    config: BackboneConfig, params: Params, last: Float[Array, "n h w channels"]
) -> Float[Array, "n width"]:
    if not config.dense:
        return rms_normalize(last.mean((1, 2)))
    features: Any = _network(config).apply({"params": params}, last, method="dense")
    return rms_normalize(features)


def _embed_crops(
    config: BackboneConfig,
    dtype: DTypeLike,
    weights: Params,
    inputs: tuple[Array, Array],
    slots: Array,
) -> Float[Array, "chunk width"]:
    (images, boxes), params = map(jnp.asarray, inputs), trainable.folded(weights, dtype)
    frame, slot = jnp.divmod(slots, boxes.shape[1])
    crop = jax.vmap(partial(pool_regions, size=(config.crop_size, config.crop_size)))
    crops = crop(images[frame].astype(dtype), boxes[frame, slot][:, None])[:, 0]
    return _image_features(config, params, _maps(config, params, crops, dtype)[-1])


def _images(batch: SceneBatch) -> Real[Array, "n height width 3"]:
    assert batch.images is not None
    return jnp.reshape(batch.images, (-1, *batch.images.shape[2:]))


def _fractions(batch: SceneBatch, boxes: Boxes) -> Float[Array, "n boxes 4"]:
    size = jnp.tile(jnp.maximum(batch.size, 1), (1, 2))[:, None, None]
    return jnp.nan_to_num(boxes / size).reshape(-1, *boxes.shape[2:])  # padding may be anything
