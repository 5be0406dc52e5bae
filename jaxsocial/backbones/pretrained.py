"""Pretrained networks by name, each with its parameters and the normalisation it was trained on."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Real

from jaxsocial.backbones.detr import DETR, read_detr
from jaxsocial.backbones.inception import Inception, read_inception
from jaxsocial.backbones.resnet import ResNet, read_resnet
from jaxsocial.backbones.vgg import VGG, read_vgg
from jaxsocial.backbones.weights import Params, Weights, load_weights
from jaxsocial.errors import UserError

Convolutional = ResNet | VGG | Inception
Network = TypeVar("Network", bound=Convolutional | DETR)
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]
_CENTRED = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@struct.dataclass
class Pretrained(Generic[Network]):
    """A pytree whose leaves are the parameters, so it can be an argument of a jitted function."""

    params: Params
    module: Network = struct.field(pytree_node=False)
    dtype: Any = struct.field(pytree_node=False)
    mean: tuple[float, ...] = struct.field(pytree_node=False)
    std: tuple[float, ...] = struct.field(pytree_node=False)

    def __call__(self, pixels: Real[Array, "batch height width 3"]) -> tuple[Array, Array]:
        """The module's outputs for RGB values from 0 to 255."""
        images = normalised(pixels, (self.mean, self.std), self.dtype)
        outputs: Any = self.module.apply({"params": self.params}, images)
        return outputs


Backbone = Pretrained[Convolutional]


def read_backbone(weights: Weights) -> tuple[Convolutional, Params]:
    """A ResNet, a VGG or an Inception-v3, whichever `weights` hold."""
    read: Callable[[Weights], tuple[Convolutional, Params]] = read_resnet
    if "features.0.weight" in weights.tensors:
        read = read_vgg
    elif "Conv2d_1a_3x3.conv.weight" in weights.tensors:
        read = read_inception
    module, params = read(weights)
    weights.finish("fc.", "head.fc.", "classifier.6.", "AuxLogits.")
    return module, params


def load_backbone(source: str, dtype: Any = jnp.float32, stage: int | None = None) -> Backbone:
    """The backbone at `source`. Any but a VGG may end at `stage`."""
    weights = load_weights(source)
    module, params = read_backbone(weights)
    if stage and isinstance(module, VGG):
        raise UserError(
            f"'stage' needs a ResNet or Inception-v3, and {source} is a VGG. Set stage=null."
        )
    return _pretrained(weights, module.up_to(stage) if stage else module, params, dtype)


def load_detector(source: str, dtype: Any = jnp.float32) -> Pretrained[DETR]:
    weights = load_weights(source)
    module, params = read_detr(weights)
    weights.finish()
    return _pretrained(weights, module, params, dtype)


def normalisation(module: object, config: dict[str, Any] | None = None) -> Normalisation:
    """The mean and deviation in the weights' `config`, or else those usual for the architecture."""
    usual = _CENTRED if isinstance(module, Inception) else _IMAGENET
    trained = usual | (config or {}).get("pretrained_cfg", {})
    return tuple(trained["mean"]), tuple(trained["std"])


def normalised(
    pixels: Real[Array, "batch height width 3"], by: Normalisation, dtype: Any
) -> Float[Array, "batch height width 3"]:
    """Of RGB values from 0 to 255."""
    mean, std = (255 * np.array([[[x]]], np.float32) for x in by)
    return ((pixels.astype(jnp.float32) - mean) / std).astype(dtype)


def _pretrained(
    weights: Weights, module: Network, params: Params, dtype: Any
) -> Pretrained[Network]:
    params = jax.device_put(jax.tree.map(lambda x: x.astype(dtype, copy=False), params))
    return Pretrained(params, module, dtype, *normalisation(module, weights.config))
