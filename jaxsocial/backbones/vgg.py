"""VGG (Simonyan and Zisserman, 2015), up to its second dense layer."""

import re

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsocial.backbones.resnet import Conv
from jaxsocial.backbones.weights import Params, TorchWeights

GRID = 7  # the side of the map that the first dense layer reads


class VGG(nn.Module):
    """Maps normalised images to the last feature map and the second dense layer's output."""

    stages: tuple[tuple[int, ...], ...]  # the widths of the convolutions before each pooling
    width: int  # of the dense layers

    @property
    def map_width(self) -> int:
        """The number of channels of the last feature map."""
        return self.stages[-1][-1]

    @property
    def depth(self) -> int:
        """The number of stages."""
        return len(self.stages)

    @nn.nowrap
    def up_to(self, stage: int) -> "VGG":
        """Returns the network that ends after `stage`, without the dense layers."""
        return self.clone(stages=self.stages[:stage], width=0)

    def setup(self) -> None:
        self.fc1, self.fc2 = nn.Dense(self.width), nn.Dense(self.width)

    def __call__(
        self, images: Float[Array, "batch height width 3"]
    ) -> tuple[Float[Array, "batch h w map_width"], Float[Array, "batch features"]]:
        x = self.maps(images)[-1]
        return x, self.dense(x) if self.width else jnp.mean(x, (1, 2))

    @nn.compact
    def maps(self, images: Float[Array, "batch height width 3"]) -> list[Array]:
        """Returns the feature map after each pooling."""
        x, maps = images, []
        for stage, widths in enumerate(self.stages):
            for i, width in enumerate(widths):
                x = nn.relu(Conv(width, 3, name=f"conv{stage}_{i}")(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
            maps.append(x)
        return maps

    def dense(self, x: Float[Array, "batch h w map_width"]) -> Float[Array, "batch features"]:
        """Pools a feature map to 7 x 7, and applies the two dense layers."""
        rows, columns = (_adaptive_mean(cells).astype(x.dtype) for cells in x.shape[1:3])
        y = jnp.einsum("rh,bhwd,cw->bdrc", rows, x, columns).reshape(len(x), -1)
        return nn.relu(self.fc2(nn.relu(self.fc1(y))))


def _adaptive_mean(cells: int) -> Float[np.ndarray, "grid cells"]:
    """Returns PyTorch's adaptive average pooling along one axis: the identity at 224 pixels."""
    bins, cell = np.arange(GRID)[:, None], np.arange(cells)
    inside = (cell >= bins * cells // GRID) & (cell * GRID < (bins + 1) * cells)
    return inside / inside.sum(1, keepdims=True)


def read_vgg(weights: TorchWeights) -> tuple[VGG, Params]:
    """Returns the module that timm's or torchvision's tensors describe, and its parameters."""
    matches = (re.fullmatch(r"features\.(\d+)\.weight", name) for name in weights.tensors)
    layers = sorted(int(match[1]) for match in matches if match)
    if any(name.endswith("running_mean") for name in weights.tensors):
        raise weights.unsupported("VGG with batch norm is not supported")
    params, stages = {}, list[list[int]]()
    for layer in layers:
        if layer - 2 not in layers:  # a pooling layer lies between, besides the ReLU
            stages.append([])
        conv = weights.conv(f"features.{layer}")
        params[f"conv{len(stages) - 1}_{len(stages[-1])}"] = conv
        stages[-1].append(len(conv["bias"]))
    timm, torchvision = ("pre_logits.fc1", "pre_logits.fc2"), ("classifier.0", "classifier.3")
    first, second = timm if "pre_logits.fc1.weight" in weights.tensors else torchvision
    params |= {"fc1": weights.dense(first), "fc2": weights.dense(second)}
    return VGG(tuple(map(tuple, stages)), len(params["fc2"]["bias"])), params
