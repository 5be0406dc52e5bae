"""CLIP's ResNet and text towers (Radford et al., 2021), from open_clip's tensors."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32, UInt8

from jaxsocial.backbones.resnet import Conv
from jaxsocial.backbones.weights import Params, TorchWeights
from jaxsocial.core.backend import Backend
from jaxsocial.errors import UserError
from jaxsocial.layers.transformer import Encoder

HEAD_WIDTH = 64
STRIDE = 32
_MEAN = 255 * np.array([[[[0.48145466, 0.4578275, 0.40821073]]]], np.float32)
_STD = 255 * np.array([[[[0.26862954, 0.26130258, 0.27577711]]]], np.float32)

Maps = Float[Array, "batch _rows _columns _channels"]


def _avg_pool(x: Maps) -> Maps:
    return (x[:, ::2, ::2] + x[:, 1::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, 1::2]) / 4


class Bottleneck(nn.Module):
    """A bottleneck that shrinks the map by averaging, where a plain ResNet's has a stride."""

    width: int
    halves: bool

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        y = nn.relu(Conv(self.width, 1, name="conv1")(x))
        y = nn.relu(Conv(self.width, 3, name="conv2")(y))
        x, y = (_avg_pool(x), _avg_pool(y)) if self.halves else (x, y)
        if x.shape[-1] != 4 * self.width:
            x = Conv(4 * self.width, 1, name="shortcut")(x)
        return nn.relu(x + Conv(4 * self.width, 1, name="conv3")(y))


class ImageTower(nn.Module):
    """Embeds RGB images with a ResNet and attention pooling."""

    stem: int
    depths: tuple[int, ...]
    side: int  # of the square images that it takes
    width: int  # of an embedding
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, pixels: UInt8[Array, "batch side side 3"]) -> Float[Array, "batch width"]:
        x = ((pixels - _MEAN) / _STD).astype(self.dtype)
        for i, channels in enumerate((self.stem // 2, self.stem // 2, self.stem), 1):
            x = nn.relu(Conv(channels, 3, 2 if i == 1 else 1, name=f"conv{i}")(x))
        x = _avg_pool(x)
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                halves = stage > 0 and block == 0
                x = Bottleneck(self.stem << stage, halves, name=f"layer{stage + 1}_{block}")(x)

        # The map's mean attends to itself and to every cell.
        batch, channels = len(x), x.shape[-1]
        x = x.reshape(batch, -1, channels)
        x = jnp.concatenate([x.mean(1, keepdims=True), x], axis=1)
        x += self.param("positions", nn.initializers.normal(), x.shape[1:])[None]
        query, key, value = (
            nn.Dense(channels, name=name)(source).reshape(batch, source.shape[1], -1, HEAD_WIDTH)
            for name, source in (("q", x[:, :1]), ("k", x), ("v", x))
        )
        pooled = jax.nn.dot_product_attention(query, key, value).reshape(batch, channels)
        return nn.Dense(self.width, name="c")(pooled)


def _quick_gelu(x: Array) -> Array:
    return x * nn.sigmoid(1.702 * x)


class TextTower(nn.Module):
    """Embeds rows of token ids, which are padded with zeros.

    No token sees a later one, so any length serves.
    """

    vocabulary: int
    positions: int
    layers: int
    inner: int
    width: int  # of an embedding
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, tokens: Int32[Array, "batch length"]) -> Float[Array, "batch width"]:
        batch, length = tokens.shape
        positions = self.param("positions", nn.initializers.normal(), (self.positions, self.inner))
        x = nn.Embed(self.vocabulary, self.inner, name="words")(tokens) + positions[None, :length]
        heads, earlier = self.inner // HEAD_WIDTH, jnp.tri(length, dtype=bool)[None, None]
        backend = Backend(dtype=self.dtype, custom_gradients=False)  # it is never trained
        encoder = Encoder(self.layers, heads, 4 * self.inner, backend, _quick_gelu, name="text")
        last = encoder(x, earlier)[jnp.arange(batch), tokens.argmax(-1)]  # the end is the highest
        return nn.Dense(self.width, use_bias=False, name="projection")(last)


def read_clip(
    weights: TorchWeights, dtype: DTypeLike = jnp.float32
) -> tuple[tuple[ImageTower, Params], tuple[TextTower, Params]]:
    """Returns the image tower and the text tower, each with its parameters."""
    if not {"visual.attnpool.positional_embedding", "text_projection"} <= weights.tensors.keys():
        raise UserError(
            f"{weights.source} is not a CLIP with a ResNet, in open_clip's format. For another "
            "model, bring your source embeddings."
        )
    towers = _read_image(weights, dtype), _read_text(weights, dtype)
    weights.finish("logit_scale")
    return towers


def _read_image(weights: TorchWeights, dtype: DTypeLike) -> tuple[ImageTower, Params]:
    def convs(name: str) -> Params:
        return {f"conv{i}": weights.conv(f"{name}.conv{i}", f"{name}.bn{i}") for i in (1, 2, 3)}

    params = convs("visual") | {p: weights.dense(f"visual.attnpool.{p}_proj") for p in "qkvc"}
    positions = weights.take("visual.attnpool.positional_embedding")
    depths = tuple(weights.count(f"visual.layer{n}.{{}}.conv1.weight") for n in range(1, 5))
    for stage, depth in enumerate(depths, 1):
        name = f"visual.layer{stage}"
        params |= {f"layer{stage}_{block}": convs(f"{name}.{block}") for block in range(depth)}
        shortcut = weights.conv(f"{name}.0.downsample.0", f"{name}.0.downsample.1")
        params[f"layer{stage}_0"]["shortcut"] = shortcut
    side = STRIDE * round((len(positions) - 1) ** 0.5)
    tower = ImageTower(len(params["conv3"]["bias"]), depths, side, len(params["c"]["bias"]), dtype)
    return tower, params | {"positions": positions}


def _read_text(weights: TorchWeights, dtype: DTypeLike) -> tuple[TextTower, Params]:
    layers = weights.count("transformer.resblocks.{}.ln_1.weight")
    encoder = {"norm": weights.layer_norm("ln_final")}
    for i in range(layers):
        name = f"transformer.resblocks.{i}"
        encoder |= {
            f"attention_norm{i}": weights.layer_norm(f"{name}.ln_1"),
            f"qkv{i}": {
                "kernel": weights.take(f"{name}.attn.in_proj_weight").T,
                "bias": weights.take(f"{name}.attn.in_proj_bias"),
            },
            f"out{i}": weights.dense(f"{name}.attn.out_proj"),
            f"mlp_norm{i}": weights.layer_norm(f"{name}.ln_2"),
            f"up{i}": weights.dense(f"{name}.mlp.c_fc"),
            f"down{i}": weights.dense(f"{name}.mlp.c_proj"),
        }
    words, positions, projection = map(
        weights.take, ("token_embedding.weight", "positional_embedding", "text_projection")
    )
    inner, width = projection.shape
    return TextTower(len(words), len(positions), layers, inner, width, dtype), {
        "words": {"embedding": words},
        "positions": positions,
        "text": encoder,
        "projection": {"kernel": projection},
    }
