"""ResNet of any depth (He et al., 2016), with frozen batch norm folded into its convolutions."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsocial.backbones.weights import Params, TorchWeights
from jaxsocial.layers.convolution import convolve


class Conv(nn.Module):
    """A convolution, padded as PyTorch pads it."""

    features: int
    size: int | tuple[int, int]
    stride: int = 1
    padded: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w c"]) -> Float[Array, "batch h2 w2 features"]:
        sides = (self.size, self.size) if isinstance(self.size, int) else self.size
        shape = (*sides, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        if self.size == 1:  # as a matrix product, XLA fuses it with its neighbours
            y = x[:, :: self.stride, :: self.stride] @ kernel[0, 0]
        else:
            padding = (sides[0] // 2, sides[1] // 2) if self.padded else (0, 0)
            y = convolve(x, kernel, self.stride, padding)
        return y + bias[None, None, None]


class ResidualBlock(nn.Module):
    """A basic block (two widths) or a bottleneck (three), strided in its first 3x3."""

    widths: tuple[int, ...]
    stride: int

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w c"]) -> Float[Array, "batch h2 w2 c2"]:
        basic, bottleneck = [(3, self.stride), (3, 1)], [(1, 1), (3, self.stride), (1, 1)]
        y = x
        for i, (size, stride) in enumerate(basic if len(self.widths) == 2 else bottleneck):
            y = Conv(self.widths[i], size, stride, name=f"conv{i + 1}")(nn.relu(y) if i else y)
        if self.stride > 1 or x.shape[-1] != y.shape[-1]:
            x = Conv(y.shape[-1], 1, self.stride, name="shortcut")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """Maps normalised images to the last feature map and its mean.

    It computes in the type of its images and parameters.
    """

    stem: int
    stages: tuple[tuple[tuple[int, ...], ...], ...]  # the widths of each block of each stage

    @property
    def map_width(self) -> int:
        """The number of channels of the last feature map."""
        return self.stages[-1][-1][-1]

    @property
    def width(self) -> int:
        """The width of an image's embedding."""
        return self.map_width

    @property
    def depth(self) -> int:
        """The number of stages."""
        return len(self.stages)

    @nn.nowrap
    def up_to(self, stage: int) -> "ResNet":
        """Returns the network that ends after `stage`."""
        return self.clone(stages=self.stages[:stage])

    def __call__(
        self, images: Float[Array, "batch height width 3"]
    ) -> tuple[Float[Array, "batch h w map_width"], Float[Array, "batch features"]]:
        x = self.maps(images)[-1]
        return x, jnp.mean(x, (1, 2))

    @nn.compact
    def maps(self, images: Float[Array, "batch height width 3"]) -> list[Array]:
        """Returns the feature map after each stage."""
        maps = []
        x = nn.relu(Conv(self.stem, 7, 2, name="stem")(images))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for stage, blocks in enumerate(self.stages, 1):
            for block, widths in enumerate(blocks):
                stride = 2 if stage > 1 and block == 0 else 1
                x = ResidualBlock(widths, stride, name=f"layer{stage}_{block}")(x)
            maps.append(x)
        return maps


@functools.cache
def parameter_shapes(network: nn.Module) -> Params:
    """Returns the shapes of a convolutional network's parameters, without making them."""
    images = jax.ShapeDtypeStruct((1, 224, 224, 3), jnp.float32)
    return jax.eval_shape(lambda x: network.init(jax.random.key(0), x), images)["params"]


def read_resnet(weights: TorchWeights, prefix: str = "") -> tuple[ResNet, Params]:
    """Returns the module that timm's or torchvision's tensors describe, and its parameters."""
    params = {"stem": weights.conv(f"{prefix}conv1", f"{prefix}bn1")}
    stages = []
    for stage in range(1, 5):
        depth = weights.count(f"{prefix}layer{stage}.{{}}.conv1.weight")
        blocks = []
        for block in range(max(depth, 1)):
            widths, params[f"layer{stage}_{block}"] = _read_block(
                weights, f"{prefix}layer{stage}.{block}"
            )
            blocks.append(widths)
        stages.append(tuple(blocks))
    return ResNet(len(params["stem"]["bias"]), tuple(stages)), params


def _read_block(weights: TorchWeights, name: str) -> tuple[tuple[int, ...], Params]:
    convs = (1, 2, 3) if f"{name}.conv3.weight" in weights.tensors else (1, 2)
    params = {f"conv{i}": weights.conv(f"{name}.conv{i}", f"{name}.bn{i}") for i in convs}
    widths = tuple(len(conv["bias"]) for conv in params.values())
    if params["conv2"]["kernel"].shape[2] != widths[0]:
        raise weights.unsupported("Grouped convolutions are not supported")
    if f"{name}.downsample.0.weight" in weights.tensors:
        params["shortcut"] = weights.conv(f"{name}.downsample.0", f"{name}.downsample.1")
    return widths, params
