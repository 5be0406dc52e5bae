"""DETR (Carion et al., 2020), for batches of images without padding."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

from jaxsocial.backbones.resnet import ResNet, read_resnet
from jaxsocial.backbones.weights import Params, TorchWeights

Tokens = Float[Array, "batch tokens width"]
Memory = Float[Array, "batch keys width"]


class DETRAttention(nn.Module):
    """Multi-head attention, with separate inputs for queries, keys and values."""

    heads: int

    @nn.compact
    def __call__(self, queries: Tokens, keys: Memory, values: Memory) -> Tokens:
        width = queries.shape[-1]
        q, k, v = (
            nn.Dense(width, name=name)(x).reshape(*x.shape[:2], self.heads, -1)
            for name, x in (("q", queries), ("k", keys), ("v", values))
        )
        mixed = jax.nn.dot_product_attention(q, k, v)
        return nn.Dense(width, name="out")(mixed.reshape(queries.shape))


class DETRLayer(nn.Module):
    """An encoder layer or, given the encoder's keys and values, a decoder layer."""

    heads: int
    hidden: int

    @nn.compact
    def __call__(
        self, x: Tokens, position: Float[Array, "1 tokens width"], *memory: Memory
    ) -> Tokens:
        def norm(name: str, x: Tokens) -> Tokens:
            return nn.LayerNorm(1e-5, name=f"{name}_layer_norm")(x)

        with_position = x + position
        x = norm(
            "self_attn",
            x + DETRAttention(self.heads, name="self_attn")(with_position, with_position, x),
        )
        if memory:
            attended = DETRAttention(self.heads, name="encoder_attn")(x + position, *memory)
            x = norm("encoder_attn", x + attended)
        hidden = nn.relu(nn.Dense(self.hidden, name="fc1")(x))
        return norm("final", x + nn.Dense(x.shape[-1], name="fc2")(hidden))


class DETR(nn.Module):
    """Maps normalised images to each query's class logits and box.

    The last class means no object. Boxes are x1, y1, x2, y2 as fractions of the image, and may
    reach past its edges.
    """

    backbone: ResNet
    width: int
    hidden: int
    heads: int
    encoder_layers: int
    decoder_layers: int
    queries: int
    classes: int
    person: int  # the class of people

    @nn.compact
    def __call__(
        self, images: Float[Array, "batch height width 3"]
    ) -> tuple[Float32[Array, "batch queries logits"], Float32[Array, "batch queries 4"]]:
        maps, _ = self.backbone(images)
        batch, rows, columns, _ = maps.shape
        memory = nn.Dense(self.width, name="projection")(maps).reshape(batch, -1, self.width)
        position = jnp.asarray(_sine_positions(rows, columns, self.width)[None], memory.dtype)
        for i in range(self.encoder_layers):
            memory = DETRLayer(self.heads, self.hidden, name=f"encoder{i}")(memory, position)
        queries = self.param("queries", nn.initializers.normal(), (self.queries, self.width))
        x, keys = jnp.zeros((batch, *queries.shape), memory.dtype), memory + position
        for i in range(self.decoder_layers):
            x = DETRLayer(self.heads, self.hidden, name=f"decoder{i}")(
                x, queries[None], keys, memory
            )
        # bfloat16 would round a box to 1/256 of the frame.
        x = nn.LayerNorm(1e-5, name="norm")(x.astype(jnp.float32))
        logits = nn.Dense(self.classes + 1, name="classifier")(x)
        for i in range(2):
            x = nn.relu(nn.Dense(self.width, name=f"box{i}")(x))
        centre, size = jnp.split(nn.sigmoid(nn.Dense(4, name="box2")(x)), 2, axis=-1)
        return logits, jnp.concatenate([centre - size / 2, centre + size / 2], axis=-1)


def _sine_positions(rows: int, columns: int, width: int) -> Float[np.ndarray, "tokens width"]:
    positions = (np.indices((rows, columns)).reshape(2, -1).T + 1) / [rows + 1e-6, columns + 1e-6]
    angles = 2 * np.pi * positions[..., None] / 10000 ** (np.arange(width // 4) / (width // 4))
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(-1, width)


def read_detr(weights: TorchWeights) -> tuple[DETR, Params]:
    """Returns the module and the parameters of transformers' DetrForObjectDetection."""
    config = weights.config
    if config.get("dilation"):
        raise weights.unsupported("DETR with dilation is not supported")
    params: Params = {
        "queries": weights.take("model.query_position_embeddings.weight"),
        "projection": weights.dense("model.input_projection"),
        "norm": weights.layer_norm("model.decoder.layernorm"),
        "classifier": weights.dense("class_labels_classifier"),
        **{f"box{i}": weights.dense(f"bbox_predictor.layers.{i}") for i in range(3)},
    }
    backbone, params["backbone"] = read_resnet(weights, "model.backbone.conv_encoder.model.")
    depths = {}
    for half, attentions in (
        ("encoder", ["self_attn"]),
        ("decoder", ["self_attn", "encoder_attn"]),
    ):
        depths[half] = weights.count(f"model.{half}.layers.{{}}.fc1.weight")
        for i in range(depths[half]):
            params[f"{half}{i}"] = _read_layer(weights, f"model.{half}.layers.{i}", attentions)
    labels = config.get("id2label", {1: "person"})  # COCO's numbering
    people = [int(number) for number, label in labels.items() if label.lower() == "person"]
    if not people:
        raise weights.unsupported("No class in id2label of its config.json is called 'person'")
    module = DETR(
        backbone,
        width=params["queries"].shape[1],
        hidden=len(params["decoder0"]["fc1"]["bias"]),
        heads=config.get("encoder_attention_heads", 8),
        encoder_layers=depths["encoder"],
        decoder_layers=depths["decoder"],
        queries=len(params["queries"]),
        classes=len(params["classifier"]["bias"]) - 1,
        person=people[0],
    )
    return module, params


def _read_layer(weights: TorchWeights, name: str, attentions: list[str]) -> Params:
    params = {part: weights.dense(f"{name}.{part}") for part in ("fc1", "fc2")}
    for part in attentions:
        params[part] = {p: weights.dense(f"{name}.{part}.{p}_proj") for p in ("q", "k", "v", "out")}
    for part in (*attentions, "final"):
        params[f"{part}_layer_norm"] = weights.layer_norm(f"{name}.{part}_layer_norm")
    return params
