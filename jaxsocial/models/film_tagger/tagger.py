"""Stage 1: the fusion of image and text, and each level's two tasks."""

from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsocial.data.batch import ViewsBatch
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.layers.pooling import dropout, masked_pool
from jaxsocial.layers.transformer import INITIAL, Dense, Encoder
from jaxsocial.models.film_tagger.chance import Stream, happens, integers
from jaxsocial.models.film_tagger.config import FilmTaggerConfig
from jaxsocial.models.film_tagger.similarity import unit

# Adam moves a weight by about the learning rate, and two numbers must follow a whole network.
CALIBRATION_PACE = 20.0


class Level(NamedTuple):
    logits: Float[Array, "batch classes"]
    features: Float[Array, "batch features"]  # of the classification task
    similar: Float[Array, "batch features"]  # of the similarity task
    centres: Float[Array, "classes features"] | None  # for SphereFace and ArcFace


class Tagged(NamedTuple):
    levels: dict[str, Level]
    embedding: Float[Array, "batch width"]  # the fusion of the views
    has_view: Bool[Array, " batch"]
    # Of the titles' scores: the logarithm of their sharpness, and the logit of a uniform share.
    calibration: Float[Array, " 2"]


def tokens_of(batch: ViewsBatch) -> dict[str, tuple[Array, Array]]:
    """For each view, its unit vector times sqrt(width), and whether the sample has it.

    A video's is the mean direction of its key frames.
    """
    tokens = {}
    for name, vectors in sorted(batch.vectors.items()):
        present = batch.present[name]
        frames = unit(jnp.where(present[..., None], vectors.astype(jnp.float32), 0))
        tokens[name] = unit(frames.sum(1)) * vectors.shape[-1] ** 0.5, present.any(1)
    return tokens


class Tagger(nn.Module):
    config: FilmTaggerConfig
    classes: tuple[tuple[str, int], ...]  # each level, and how many it has
    dtype: Any

    @nn.compact
    def __call__(self, batch: ViewsBatch, stats: dict[str, FeatureStats]) -> Tagged:
        config = self.config
        dense = partial(Dense, dtype=self.dtype)
        tokens, masks = [], []
        for number, (name, (x, present)) in enumerate(tokens_of(batch).items()):
            if config.standardize:
                x = (x - stats[name].mean[None]) / stats[name].std[None]
            x = dropout(x, config.dropout, batch.seed, number).astype(self.dtype)
            if x.shape[-1] != config.width:
                x = dense(config.width, use_bias=False, name=f"view{number}")(x)
            tokens.append(x)
            masks.append(present)
        kinds = self.param("kinds", INITIAL, (len(tokens), config.width))
        present = self.with_a_view_dropped(jnp.stack(masks, axis=1), batch.seed)

        # The views attend to each other.
        encoder = Encoder(config.layers, config.heads, 2 * config.width, self.dtype, name="fusion")
        x = jnp.stack(tokens, axis=1) + kinds[None].astype(self.dtype)
        shared = features = fused = masked_pool(encoder(x, present[:, None, None]), present, (1,))
        if config.hidden:
            shared = nn.gelu(dense(config.hidden, name="shared")(shared))

        levels = {}
        for number, (name, classes) in enumerate(self.classes):
            if config.hidden:
                features = dense(config.features, name=f"features{number}")(shared)
            similar = dense(config.features, name=f"similar{number}")(shared)
            logits = dense(classes, name=f"head{number}")(features)
            centres = None
            if config.similarity != "triplet":
                centres = self.param(f"centres{number}", INITIAL, (classes, config.features))
            outputs = (x.astype(jnp.float32) for x in (logits, features, similar))
            levels[name] = Level._make([*outputs, centres])
        calibration = CALIBRATION_PACE * self.param("calibration", nn.initializers.zeros, (2,))
        return Tagged(levels, fused, present.any(1), calibration + jnp.array([0.0, -6.0]))

    def with_a_view_dropped(self, present: Bool[Array, "batch views"], seed: Array) -> Array:
        """So that the model also learns to answer from less. No sample loses its last view."""
        views = present.shape[1]
        loses = happens(seed, Stream.LOSES_VIEW, 1, self.config.view_dropout) & (seed != 0)[:, None]
        lost = integers(seed, Stream.LOST_VIEW, 1, views) == jnp.arange(views)[None]
        left = present & ~(loses & lost)
        return jnp.where(left.any(1, keepdims=True), left, present)


def title_probabilities(
    logits: Float[Array, "batch classes"],
    calibration: Float[Array, " 2"],
    trained: Bool[Array, " classes"],
) -> Float[Array, "batch classes"]:
    """Returns calibrated probabilities among the titles that training shows."""
    logits, uniform = logits * jnp.exp(calibration[0]), nn.sigmoid(calibration[1])
    sharp = nn.softmax(jnp.where(trained[None], logits, -1e30))
    return ((1 - uniform) * sharp + uniform / jnp.maximum(trained.sum(), 1)) * trained[None]
