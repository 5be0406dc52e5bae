"""Stage 1, the tagger: the fusion of image and text, and the two tasks of each level of labels."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsocial.core.backend import Backend
from jaxsocial.data.batch import ViewsBatch
from jaxsocial.layers.dense import Dense, FeatureStats
from jaxsocial.layers.norms import l2_normalize
from jaxsocial.layers.pooling import dropout, masked_pool
from jaxsocial.layers.transformer import INIT, Encoder
from jaxsocial.models.film_tagger.additions import drop_a_view
from jaxsocial.models.film_tagger.config import FilmTaggerConfig


class LevelOutputs(NamedTuple):
    """What the tagger gives for one level of labels."""

    logits: Float[Array, "batch classes"]
    features: Float[Array, "batch _"]  # of the classification task
    similarity_features: Float[Array, "batch features"]
    centres: Float[Array, "classes features"] | None  # for SphereFace and ArcFace


class TaggerOutputs(NamedTuple):
    """What the tagger gives for a batch."""

    levels: dict[str, LevelOutputs]
    embedding: Float[Array, "batch width"]  # the fusion of the views
    has_view: Bool[Array, " batch"]
    calibration: Float[Array, " 2"]  # for `additions.calibrated_probabilities`


def view_tokens(batch: ViewsBatch) -> dict[str, tuple[Array, Array]]:
    """Returns each view's unit vector times sqrt(width), and whether the sample has the view.

    A video's vector is the mean direction of its key frames.
    """
    tokens = {}
    for name, vectors in sorted(batch.vectors.items()):
        present = batch.present[name]
        frames = l2_normalize(jnp.where(present[..., None], vectors.astype(jnp.float32), 0))
        tokens[name] = l2_normalize(frames.sum(1)) * vectors.shape[-1] ** 0.5, present.any(1)
    return tokens


class Tagger(nn.Module):
    """Fuses a sample's views with a transformer, and classifies the result at each level.

    Attributes:
        classes: each level's name and number of classes.
    """

    config: FilmTaggerConfig
    classes: tuple[tuple[str, int], ...]
    backend: Backend

    @nn.compact
    def __call__(self, batch: ViewsBatch, stats: Mapping[str, FeatureStats]) -> TaggerOutputs:
        config, dtype = self.config, self.backend.dtype
        dense = partial(Dense, backend=self.backend, kernel_init=INIT)
        tokens, masks = [], []
        for number, (name, (x, present)) in enumerate(view_tokens(batch).items()):
            if config.standardize:
                x = stats[name].standardize(x)
            x = dropout(x, config.dropout, batch.seed, stream=number).astype(dtype)
            if x.shape[-1] != config.width:
                x = dense(config.width, use_bias=False, name=f"view{number}")(x)
            tokens.append(x)
            masks.append(present)
        kinds = self.param("kinds", INIT, (len(tokens), config.width))
        present = drop_a_view(jnp.stack(masks, axis=1), config.view_dropout, batch.seed)

        # The views attend to each other.
        fuse = Encoder(config.layers, config.heads, 2 * config.width, self.backend, name="fusion")
        x = jnp.stack(tokens, axis=1) + kinds[None].astype(dtype)
        fused = masked_pool(fuse(x, present[:, None, None]), present, (1,))
        shared = nn.gelu(dense(config.hidden, name="shared")(fused)) if config.hidden else fused

        levels = {}
        for number, (name, classes) in enumerate(self.classes):
            features, centres = fused, None
            if config.hidden:
                features = dense(config.features, name=f"features{number}")(shared)
            similarity_features = dense(config.features, name=f"similar{number}")(shared)
            logits = dense(classes, name=f"head{number}")(features)
            if config.similarity != "triplet":
                centres = self.param(f"centres{number}", INIT, (classes, config.features))
            arrays = (x.astype(jnp.float32) for x in (logits, features, similarity_features))
            levels[name] = LevelOutputs._make([*arrays, centres])
        calibration = self.param("calibration", nn.initializers.zeros, (2,))
        return TaggerOutputs(levels, fused, present.any(1), calibration)
