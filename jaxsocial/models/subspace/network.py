"""Subspace encoding: each example owns a vector h, from which all its views are rebuilt."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32

from jaxsocial.data.batch import ViewsBatch
from jaxsocial.data.records import LabelGroup
from jaxsocial.data.spec import BatchSpec
from jaxsocial.layers.pooling import dropout
from jaxsocial.metrics import Metrics, classification_metrics, label_ranking_metrics
from jaxsocial.models.base import EXAMPLES, Context, LabelCounts, LossTerm, Model, Stage
from jaxsocial.models.figures import Example, Figure
from jaxsocial.models.subspace.config import SubspaceConfig
from jaxsocial.models.subspace.decoders import (
    Decoders,
    Vectors,
    distortion,
    fit_vectors,
    residuals,
    squared_length,
)
from jaxsocial.models.subspace.explain import explain
from jaxsocial.models.subspace.label_graph import LabelGCN, fit_labels
from jaxsocial.models.subspace.targets import fit_scales, targets, view_widths

_CLASSIFIER = ("graph", "prototypes", "bias")
FREE, REFIT = 0, 1  # the stages


class Subspace(Model):
    config: SubspaceConfig

    Config = SubspaceConfig
    reads_views = True
    param_groups = (EXAMPLES, "decoders", *_CLASSIFIER)

    @nn.compact
    def __call__(self, batch: ViewsBatch, context: Context) -> dict[str, Any]:
        config, names = self.config, view_widths(self.config, self.spec)
        views, present = targets(config, self.spec, batch, context.buffers)
        decoders = Decoders(config.decoder, self.backend, name="decoders")
        decode = decoders(config.width, [view.shape[1] for view in views])
        residual = partial(residuals, decode, views, present)
        h: Any = context.state
        if context.stage != FREE:
            zeros = jnp.zeros((len(batch.seed), config.width))
            h = fit_vectors(residual, zeros, config.fit_steps)
            h = lax.stop_gradient(h) if context.training else h

        outputs: dict[str, Any] = {"embedding": h}
        if context.stage != REFIT:
            errors = residual(h)
            outputs["reconstruction"] = squared_length(errors) / 2
            outputs["view_present"] = dict(zip(names, present, strict=True))
            outputs["view_errors"] = {
                name: squared_length([error]) / (squared_length([view]) + 1e-20)
                for name, error, view in zip(names, errors, views, strict=True)
            }
        if context.stage == FREE and config.keep_lengths:
            outputs["distortion"] = distortion(decode, lax.stop_gradient(h))
        if context.stage == FREE and config.training == "label_free":
            return outputs

        if context.training:
            # Equation 8's weight, put where it matters: the GCN has a learning rate of its own.
            fixed = lax.stop_gradient(h)
            h = fixed + config.label_weight * (h - fixed)
        return outputs | {"logits": self.split_logits(self.classify(h, batch.seed, context))}

    def classify(
        self, h: Vectors, seed: UInt32[Array, " batch"], context: Context
    ) -> Float[Array, "batch labels"]:
        """Equation 6: h G^T."""
        config, dtype = self.config, self.backend.dtype
        if config.unit:
            h *= lax.rsqrt(squared_length([h]) + 1e-4)[:, None]
        if not context.deterministic:
            noise = jnp.where(seed == 0, 0, config.noise)[:, None]
            draw = partial(jax.random.normal, shape=h.shape[1:])
            h += noise * jax.vmap(lambda own: draw(jax.random.key(own)))(seed)
        features = h * config.width**0.5
        if config.prototypes:
            begin = nn.initializers.normal(0.5 / config.width**0.5)
            match = nn.Dense(config.prototypes, dtype=dtype, kernel_init=begin, name="prototypes")
            near = nn.softmax(match(features).astype(jnp.float32)) * config.prototypes**0.5
            near = near if context.deterministic else dropout(near, config.dropout, seed, stream=1)
            # A single word can decide a label, which takes a linear classifier. On dense
            # measurements, one only overfits.
            gain = config.sparse_gain * context.buffers["sparsity"] ** 2
            features = jnp.concatenate([gain * features, near], 1)
        classifiers = LabelGCN(config, self.backend, name="graph")(
            context.buffers, features.shape[1]
        )
        logits = jnp.matmul(
            features.astype(dtype), classifiers.T.astype(dtype), preferred_element_type=jnp.float32
        )
        if config.bias:
            prior = context.buffers["prior"]
            logits += prior + self.param("bias", nn.initializers.zeros, prior.shape)
        return logits

    @nn.nowrap
    def loss(
        self, outputs: dict[str, Any], batch: ViewsBatch, context: Context
    ) -> dict[str, LossTerm]:
        """Equation 8, or the part of it that the stage trains."""
        real = (batch.example >= 0).astype(jnp.float32)
        terms: dict[str, LossTerm] = {
            key: LossTerm(outputs[key], real)
            for key in ("reconstruction", "distortion")
            if key in outputs
        }
        for name, logits in outputs.get("logits", {}).items():
            labels, labelled = batch.labels[name], batch.labelled[name]
            terms[f"labels/{name}"] = self.label_loss(name, logits, labels, labelled, context)
        return terms

    @classmethod
    def is_head(cls, path: tuple[str, ...]) -> bool:
        return path in (("bias",), ("graph", "vectors"))

    @classmethod
    def stages(cls, config: SubspaceConfig) -> tuple[Stage, ...]:
        """Equations 9 to 12: first h moves, then the decoders, then the GCN.

        Given h, the last two do not meet in the loss. So they share a turn, which saves a pass.
        """
        frozen = _CLASSIFIER if config.training == "label_free" else ()
        free = Stage(1 - config.refit_share, frozen, update_order=((EXAMPLES,),))
        refit = Stage(config.refit_share, frozen=(EXAMPLES, "decoders"))
        return (free,) if config.training == "joint" else (free, refit)

    @classmethod
    def fit(
        cls, config: SubspaceConfig, spec: BatchSpec, labels: LabelCounts, records: Iterable[Any]
    ) -> dict[str, np.ndarray]:
        return fit_labels(config, spec, labels) | fit_scales(config, spec, list(records))

    @classmethod
    def metrics(cls, scores: np.ndarray, truth: np.ndarray, group: LabelGroup) -> Metrics:
        ranking = label_ranking_metrics(scores, truth, group.multi)
        return ranking | classification_metrics(scores, truth, group.multi)

    @classmethod
    def example_width(cls, config: SubspaceConfig) -> int:
        return config.width

    @classmethod
    def explain(cls, config: SubspaceConfig, spec: BatchSpec, example: Example) -> Sequence[Figure]:
        return explain(config, spec, example)
