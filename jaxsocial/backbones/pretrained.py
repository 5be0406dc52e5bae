"""Pretrained networks by name, each with its parameters and the normalisation it was trained on."""

from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Real

from jaxsocial.backbones.detr import DETR, read_detr
from jaxsocial.backbones.resnet import ResNet, read_resnet
from jaxsocial.backbones.vgg import VGG, read_vgg
from jaxsocial.backbones.weights import Params, Weights, load_weights
from jaxsocial.errors import UserError

Network = TypeVar("Network", bound=ResNet | VGG | DETR)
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
        mean, std = (255 * np.array([[[x]]], np.float32) for x in (self.mean, self.std))
        images = ((pixels.astype(jnp.float32) - mean) / std).astype(self.dtype)
        outputs: Any = self.module.apply({"params": self.params}, images)
        return outputs


Backbone = Pretrained[ResNet | VGG]


def load_backbone(source: str, dtype: Any = jnp.float32, stage: int | None = None) -> Backbone:
    """A ResNet or a VGG, whichever the weights at `source` hold. A ResNet may end at `stage`."""
    weights = load_weights(source)
    is_vgg = "features.0.weight" in weights.tensors
    module, params = read_vgg(weights) if is_vgg else read_resnet(weights)
    weights.finish("fc.", "head.fc.", "classifier.6.")
    if stage and not isinstance(module, ResNet):
        raise UserError(f"'stage' needs a ResNet, and {source} is a VGG. Set stage=null.")
    if stage and isinstance(module, ResNet):
        module = module.clone(stages=module.stages[:stage])
    return _pretrained(weights, module, params, dtype)


def load_detector(source: str, dtype: Any = jnp.float32) -> Pretrained[DETR]:
    weights = load_weights(source)
    module, params = read_detr(weights)
    weights.finish()
    return _pretrained(weights, module, params, dtype)


def _pretrained(
    weights: Weights, module: Network, params: Params, dtype: Any
) -> Pretrained[Network]:
    trained = _IMAGENET | weights.config.get("pretrained_cfg", {})
    params = jax.device_put(jax.tree.map(lambda x: x.astype(dtype, copy=False), params))
    return Pretrained(params, module, dtype, tuple(trained["mean"]), tuple(trained["std"]))
