"""Inception-v3 (Szegedy et al., 2016), with frozen batch norm folded into its convolutions."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsocial.backbones.resnet import Conv, parameter_shapes
from jaxsocial.backbones.weights import Params, TorchWeights
from jaxsocial.errors import UserError

MIN_SIDE = 75  # pixels a side, below which the last map would be empty
_WIDE, _TALL = (1, 7), (7, 1)
_STEM = 32
_STAGE_WIDTHS = ((192,), (64, 64, 96, 64), (192,) * 4, (320, *(384,) * 4, 192))

LayerFn = Callable[..., Array]  # (name, x, features, size, stride): a convolution and its ReLU


class Inception(nn.Module):
    """Maps normalised images to the last feature map and its mean.

    Its stages end before Mixed_5b, and after Mixed_5d, Mixed_6e and Mixed_7c.
    """

    depth: int = 4  # stages
    narrow: int = 1  # divides every width

    @property
    def map_width(self) -> int:
        """The number of channels of the last feature map."""
        return sum(max(width // self.narrow, 1) for width in _STAGE_WIDTHS[self.depth - 1])

    @property
    def width(self) -> int:
        """The width of an image's embedding."""
        return self.map_width

    @nn.nowrap
    def up_to(self, stage: int) -> "Inception":
        """Returns the network that ends after `stage`."""
        return self.clone(depth=stage)

    def __call__(
        self, images: Float[Array, "batch height width 3"]
    ) -> tuple[Float[Array, "batch h w map_width"], Float[Array, "batch features"]]:
        x = self.maps(images)[-1]
        return x, jnp.mean(x, (1, 2))

    @nn.compact
    def maps(self, images: Float[Array, "batch height width 3"]) -> list[Array]:
        """Returns the feature map after each stage."""
        if min(images.shape[1:3]) < MIN_SIDE:
            raise UserError(
                f"Inception-v3 needs images of at least {MIN_SIDE} pixels a side, and got "
                f"{images.shape[2]}x{images.shape[1]}. Use a larger size."
            )

        def layer(
            block: str,
            name: str,
            x: Array,
            features: int,
            size: int | tuple[int, int] = 1,
            stride: int = 1,
        ) -> Array:
            # What halves a map is not padded, and nor are two layers of the stem.
            padded = stride == 1 and name not in ("2a_3x3", "4a_3x3")
            features = max(features // self.narrow, 1)
            return nn.relu(Conv(features, size, stride, padded, name=block + name)(x))

        x, maps = images, []
        for blocks in _STAGES[: self.depth]:
            for prefix, block in blocks.items():
                x = block(partial(layer, prefix), x)
            maps.append(x)
        return maps


def _max_pool(x: Array) -> Array:
    return nn.max_pool(x, (3, 3), (2, 2))


def _avg_pool(x: Array) -> Array:
    return nn.avg_pool(x, (3, 3), padding="SAME")


def _chain(layer: LayerFn, name: str, x: Array, *steps: tuple[object, ...]) -> Array:
    for number, step in enumerate(steps, 1):
        x = layer(f"{name}_{number}", x, *step)
    return x


def _stem(layer: LayerFn, x: Array) -> Array:
    x = layer("2a_3x3", layer("1a_3x3", x, _STEM, 3, 2), 32, 3)
    x = layer("3b_1x1", _max_pool(layer("2b_3x3", x, 64, 3)), 80)
    return _max_pool(layer("4a_3x3", x, 192, 3))


def _inception_a(pooled: int, layer: LayerFn, x: Array) -> Array:
    branches = [
        layer("1x1", x, 64),
        _chain(layer, "5x5", x, (48,), (64, 5)),
        _chain(layer, "3x3dbl", x, (64,), (96, 3), (96, 3)),
        layer("_pool", _avg_pool(x), pooled),
    ]
    return jnp.concatenate(branches, axis=-1)


def _inception_b(layer: LayerFn, x: Array) -> Array:
    double = _chain(layer, "3x3dbl", x, (64,), (96, 3), (96, 3, 2))
    return jnp.concatenate([layer("3x3", x, 384, 3, 2), double, _max_pool(x)], axis=-1)


def _inception_c(inner: int, layer: LayerFn, x: Array) -> Array:
    wide, tall = (inner, _WIDE), (inner, _TALL)
    branches = [
        layer("1x1", x, 192),
        _chain(layer, "7x7", x, (inner,), wide, (192, _TALL)),
        _chain(layer, "7x7dbl", x, (inner,), tall, wide, tall, (192, _WIDE)),
        layer("_pool", _avg_pool(x), 192),
    ]
    return jnp.concatenate(branches, axis=-1)


def _inception_d(layer: LayerFn, x: Array) -> Array:
    square = _chain(layer, "3x3", x, (192,), (320, 3, 2))
    cross = _chain(layer, "7x7x3", x, (192,), (192, _WIDE), (192, _TALL), (192, 3, 2))
    return jnp.concatenate([square, cross, _max_pool(x)], axis=-1)


def _inception_e(layer: LayerFn, x: Array) -> Array:
    def fork(name: str, y: Array) -> list[Array]:
        return [layer(f"{name}a", y, 384, (1, 3)), layer(f"{name}b", y, 384, (3, 1))]

    branches = [
        layer("1x1", x, 320),
        *fork("3x3_2", layer("3x3_1", x, 384)),
        *fork("3x3dbl_3", _chain(layer, "3x3dbl", x, (448,), (384, 3))),
        layer("_pool", _avg_pool(x), 192),
    ]
    return jnp.concatenate(branches, axis=-1)


# By the start of their layers' names in PyTorch, with a hyphen for the dot.
_STAGES: tuple[dict[str, LayerFn], ...] = (
    {"Conv2d_": _stem},
    {
        "Mixed_5b-branch": partial(_inception_a, 32),
        "Mixed_5c-branch": partial(_inception_a, 64),
        "Mixed_5d-branch": partial(_inception_a, 64),
    },
    {
        "Mixed_6a-branch": _inception_b,
        "Mixed_6b-branch": partial(_inception_c, 128),
        "Mixed_6c-branch": partial(_inception_c, 160),
        "Mixed_6d-branch": partial(_inception_c, 160),
        "Mixed_6e-branch": partial(_inception_c, 192),
    },
    {
        "Mixed_7a-branch": _inception_d,
        "Mixed_7b-branch": _inception_e,
        "Mixed_7c-branch": _inception_e,
    },
)


def read_inception(weights: TorchWeights) -> tuple[Inception, Params]:
    """Returns the module that timm's or torchvision's tensors describe, and its parameters."""
    module = Inception(narrow=max(_STEM // len(weights.tensors["Conv2d_1a_3x3.conv.weight"]), 1))
    layers = {name: name.replace("-", ".") for name in parameter_shapes(module)}
    return module, {
        name: weights.conv(f"{layer}.conv", f"{layer}.bn", epsilon=1e-3)
        for name, layer in layers.items()
    }
