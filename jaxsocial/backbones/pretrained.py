"""Pretrained networks by name, each with its parameters and the normalisation it was trained on."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Real

from jaxsocial.backbones.detr import DETR, read_detr
from jaxsocial.backbones.inception import Inception, read_inception
from jaxsocial.backbones.resnet import ResNet, read_resnet
from jaxsocial.backbones.vgg import VGG, read_vgg
from jaxsocial.backbones.weights import Params, TorchWeights, load_weights
from jaxsocial.errors import UserError

Convolutional = ResNet | VGG | Inception
Network = TypeVar("Network", bound=Convolutional | DETR)
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]
_CENTRED = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@struct.dataclass
class Pretrained(Generic[Network]):
    """A frozen network. Its parameters are a pytree's leaves, so jitted functions can take it."""

    params: Params
    module: Network = struct.field(pytree_node=False)
    dtype: DTypeLike = struct.field(pytree_node=False)
    mean: tuple[float, ...] = struct.field(pytree_node=False)
    std: tuple[float, ...] = struct.field(pytree_node=False)

    def __call__(self, pixels: Real[Array, "batch height width 3"]) -> tuple[Array, Array]:
        """Returns the module's outputs for RGB values from 0 to 255."""
        images = normalised(pixels, (self.mean, self.std), self.dtype)
        outputs: Any = self.module.apply({"params": self.params}, images)
        return outputs


Backbone = Pretrained[Convolutional]


def read_backbone(weights: TorchWeights) -> tuple[Convolutional, Params]:
    """Returns a ResNet, a VGG or an Inception-v3, whichever `weights` hold, and its parameters."""
    read: Callable[[TorchWeights], tuple[Convolutional, Params]] = read_resnet
    if "features.0.weight" in weights.tensors:
        read = read_vgg
    elif "Conv2d_1a_3x3.conv.weight" in weights.tensors:
        read = read_inception
    module, params = read(weights)
    weights.finish("fc.", "head.fc.", "classifier.6.", "AuxLogits.")
    return module, params


def load_backbone(
    source: str, dtype: DTypeLike = jnp.float32, stage: int | None = None
) -> Backbone:
    """Loads the backbone at `source`. Any but a VGG may end at `stage`."""
    weights = load_weights(source)
    module, params = read_backbone(weights)
    if stage and isinstance(module, VGG):
        raise UserError(
            f"'stage' needs a ResNet or Inception-v3, and {source} is a VGG. Set stage=null."
        )
    return _pretrained(weights, module.up_to(stage) if stage else module, params, dtype)


def load_detector(source: str, dtype: DTypeLike = jnp.float32) -> Pretrained[DETR]:
    """Loads the DETR at `source`."""
    weights = load_weights(source)
    module, params = read_detr(weights)
    weights.finish()
    return _pretrained(weights, module, params, dtype)


def normalisation(module: object, config: dict[str, Any] | None = None) -> Normalisation:
    """Returns the pixels' mean and standard deviation in `config`, or else the architecture's."""
    default = _CENTRED if isinstance(module, Inception) else _IMAGENET
    trained = default | (config or {}).get("pretrained_cfg", {})
    return tuple(trained["mean"]), tuple(trained["std"])


def normalised(
    pixels: Real[Array, "batch height width 3"], stats: Normalisation, dtype: DTypeLike
) -> Float[Array, "batch height width 3"]:
    """Standardises RGB values from 0 to 255 with `stats`, which are on a scale from 0 to 1."""
    mean, std = (255 * np.array([[[x]]], np.float32) for x in stats)
    return ((pixels.astype(jnp.float32) - mean) / std).astype(dtype)


def _pretrained(
    weights: TorchWeights, module: Network, params: Params, dtype: DTypeLike
) -> Pretrained[Network]:
    params = jax.device_put(jax.tree.map(lambda x: x.astype(dtype, copy=False), params))
    return Pretrained(params, module, dtype, *normalisation(module, weights.config))
