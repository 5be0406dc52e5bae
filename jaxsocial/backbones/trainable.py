"""Backbones by the name of their architecture, and their weights in the form that is trained.

A convolution keeps the `scale` of its frozen batch norm beside its kernel. Folded in, scales that
differ a thousandfold between channels would give each channel a learning rate of its own.
"""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxsocial.backbones.inception import Inception
from jaxsocial.backbones.pretrained import Convolutional, normalisation, read_backbone
from jaxsocial.backbones.resnet import ResNet, parameter_shapes
from jaxsocial.backbones.vgg import VGG
from jaxsocial.backbones.weights import Params, load_weights
from jaxsocial.errors import UserError

Name = Literal[
    "resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "vgg16", "vgg19", "inception_v3"
]
_BASIC, _BOTTLENECK = (1, 1), (1, 1, 4)  # a block's widths, in multiples of its stage's
_RESNETS = {
    "resnet18": (_BASIC, (2, 2, 2, 2)),
    "resnet34": (_BASIC, (3, 4, 6, 3)),
    "resnet50": (_BOTTLENECK, (3, 4, 6, 3)),
    "resnet101": (_BOTTLENECK, (3, 4, 23, 3)),
    "resnet152": (_BOTTLENECK, (3, 8, 36, 3)),
}
_VGGS = {"vgg16": (2, 2, 3, 3, 3), "vgg19": (2, 2, 4, 4, 4)}


def architecture(name: Name, narrow: int = 1) -> Convolutional:
    """Returns the network called `name`, with every width divided by `narrow`."""
    widths = [width // narrow for width in (64, 128, 256, 512, 512)]
    if name in _VGGS:
        stages = zip(widths, _VGGS[name], strict=True)
        return VGG(tuple((width,) * depth for width, depth in stages), 4096 // narrow, parent=None)
    if name in _RESNETS:
        block, depths = _RESNETS[name]
        blocks = [tuple(width * factor for factor in block) for width in widths]
        return ResNet(widths[0], tuple((blocks[i],) * n for i, n in enumerate(depths)), parent=None)
    return Inception(narrow=narrow, parent=None)


def hub_name(name: Name) -> str:
    """Returns where the hub keeps an architecture's ImageNet weights."""
    return f"timm/{name}.{'a1' if name in _RESNETS else 'tv'}_in1k"


def initial_weights(key: Array | None, network: Convolutional) -> Params:
    """Returns He's normal kernels or, without a key, zeros for pretrained weights to replace."""
    shapes = _shapes(network)
    kernels = {path: shape for path, shape in shapes.items() if path[-1] == "kernel"}
    params = {path: jnp.full(shape, float(path[-1] == "scale")) for path, shape in shapes.items()}
    if key is not None:
        ends = np.cumsum([math.prod(shape) for shape in kernels.values()])
        # One draw, since one for each layer compiles slowly.
        draws = jnp.split(jax.random.normal(key, (ends[-1],)), ends[:-1])
        for (path, shape), draw in zip(kernels.items(), draws, strict=True):
            params[path] = draw.reshape(shape) * math.sqrt(2 / math.prod(shape[:-1]))
    return unflatten_dict(params)


def pretrained_weights(source: str, network: Convolutional, name: str) -> Params:
    """Returns the part of the weights at `source` that `network` uses. `name` is for messages."""
    weights = load_weights(source)
    weights.folds = False
    stored, params = read_backbone(weights)
    flat, shapes = flatten_dict(params), _shapes(network)
    fits = type(stored) is type(network) and _layers(stored, network.depth) == _layers(network)
    if not fits or any(np.shape(flat.get(path)) != shape for path, shape in shapes.items()):
        raise UserError(
            f"{source} does not hold a {name}. Name its architecture, or other weights."
        )
    if normalisation(stored, weights.config) != normalisation(network):
        raise UserError(
            f"{source} was trained on images normalised otherwise than a {name} usually is. "
            "Give other weights."
        )
    return unflatten_dict({path: flat[path] for path in shapes})


def folded(params: Params, dtype: DTypeLike) -> Params:
    """Folds each batch norm's scale into its kernel. No gradient reaches a scale."""
    flat = flatten_dict(params)
    for path in [path for path in flat if path[-1] == "scale"]:
        scale = jax.lax.stop_gradient(flat.pop(path))
        flat[*path[:-1], "kernel"] *= scale[None, None, None]
    return unflatten_dict({path: values.astype(dtype) for path, values in flat.items()})


def _shapes(network: Convolutional) -> dict[tuple[str, ...], tuple[int, ...]]:
    shapes = {path: x.shape for path, x in flatten_dict(parameter_shapes(network)).items()}
    if isinstance(network, VGG):  # has no batch norm
        return shapes
    return shapes | {(*path[:-1], "scale"): s for path, s in shapes.items() if path[-1] == "bias"}


def _layers(network: Convolutional, depth: int | None = None) -> object:
    return getattr(network, "stages", ())[:depth]
