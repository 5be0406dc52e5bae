"""Subspace encoding in the order of the paper: the decoders, the fit of h, the scores and the loss.

Each example has a vector h, from which all its views are rebuilt. Calls into `tabular` are ours,
and do nothing with the default settings.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsocial.core.backend import Backend
from jaxsocial.data.batch import ViewsBatch
from jaxsocial.data.records import LabelGroup
from jaxsocial.data.spec import BatchSpec
from jaxsocial.layers.norms import squared_norm
from jaxsocial.layers.pooling import Seeds
from jaxsocial.metrics import Metrics, classification_metrics, label_ranking_metrics
from jaxsocial.models.base import EXAMPLES, Context, LabelCounts, LossTerm, Model, Outputs, Stage
from jaxsocial.models.figures import Example, Figure
from jaxsocial.models.subspace import tabular
from jaxsocial.models.subspace.config import SubspaceConfig
from jaxsocial.models.subspace.explain import explain
from jaxsocial.models.subspace.label_graph import LabelGCN, fit_labels
from jaxsocial.models.subspace.tabular import Vectors
from jaxsocial.models.subspace.targets import fit_scales, targets, view_widths

ToViews = Callable[[Vectors], list[Float[Array, "batch _"]]]  # from h to an array for each view

_CLASSIFIER_GROUPS = ("graph", "prototypes", "bias")
# The stages. In the first, h is a free parameter. In the second, which is ours, h is fitted as it
# is at test time.
FREE, REFIT = 0, 1


class Decoders(nn.Module):
    """An MLP for each view, which rebuilds it from h.

    They start out preserving lengths, so that one learning rate for h suits all sizes.
    """

    hidden: tuple[int, ...]
    backend: Backend

    @nn.compact
    def __call__(self, width: int, view_sizes: Sequence[int]) -> ToViews:
        """Returns the decoders as one pure function, which a loop may differentiate."""
        dtype = self.backend.dtype

        def kernel(name: str, inputs: int, outputs: int) -> Array:
            # The gradient comes out this way round, and a CPU updates across it five times slower.
            return self.param(name, nn.initializers.orthogonal(), (outputs, inputs)).astype(dtype)

        def matmul(x: Array, kernel: Array) -> Array:
            return jnp.inner(x.astype(dtype), kernel, preferred_element_type=jnp.float32)

        def layer(name: str, inputs: int, outputs: int) -> tuple[Array, Array]:
            bias = self.param(f"bias{name}", nn.initializers.zeros, (inputs,))
            return bias, kernel(f"kernel{name}", inputs, outputs)

        # The views' first layers are one matrix: one product, and orthogonal to each other.
        layer_sizes = [(*self.hidden, size) for size in view_sizes]
        ends = list(accumulate(sizes[0] for sizes in layer_sizes))
        first = kernel("first", width, ends[-1])
        later = [
            [layer(f"{view}_{depth}", *shape) for depth, shape in enumerate(pairwise(sizes))]
            for view, sizes in enumerate(layer_sizes)
        ]

        def decode(h: Vectors) -> list[Array]:
            rebuilt = []
            for x, layers in zip(jnp.split(matmul(h, first), ends[:-1], 1), later, strict=True):
                for bias, kernel in layers:
                    # Entries of a unit vector are too small to bend SiLU, so they are scaled for
                    # it. A ReLU would let rounding change the course of the fit.
                    scale = (len(bias) * len(later)) ** 0.5
                    x = matmul(nn.silu((x + bias) * scale) / scale, kernel)
                rebuilt.append(x)
            return rebuilt

        return decode


def fit_vectors(residuals: ToViews, start: Vectors, steps: int) -> Vectors:
    """Minimises |residuals(h)|^2 by steepest descent, for each example by itself.

    A step of length |g|^2 / |J g|^2 along the gradient g is the best one for the linearised
    decoders J. So there is no rate to tune, however training has scaled them.
    """

    def descend(_: Array, h: Vectors) -> Vectors:
        errors, linear = jax.linearize(residuals, h)
        (gradient,) = jax.linear_transpose(linear, h)(errors)
        slope, curvature = squared_norm(gradient), squared_norm(*linear(gradient)) + 1e-20
        # The quotient's derivative overflows where h has converged, or the example has no views.
        moves = curvature > 1e-18
        length = jnp.where(
            moves, slope / jnp.where(moves, curvature, 1), lax.stop_gradient(slope / curvature)
        )
        return h - length[:, None] * gradient

    return lax.fori_loop(0, steps, descend, start)


class Subspace(Model):
    """Gives a sample several labels from several views, any of which may be missing.

    Its `embedding` is h. It also gives each view's relative error in `view_errors`.
    """

    config: SubspaceConfig

    Config = SubspaceConfig
    reads_views = True
    param_groups = (EXAMPLES, "decoders", *_CLASSIFIER_GROUPS)

    @nn.compact
    def __call__(self, batch: ViewsBatch, context: Context) -> Outputs:
        config, names = self.config, view_widths(self.config, self.spec)
        views, present = targets(config, self.spec, batch, context.buffers)
        decoders = Decoders(config.decoder, self.backend, name="decoders")
        decode = decoders(config.width, [view.shape[1] for view in views])

        def residuals(h: Vectors) -> list[Array]:
            """Returns f_v(h) - x_v for each view, which is 0 where the view is missing."""
            by_view = zip(decode(h), views, present, strict=True)
            return [jnp.where(mask[:, None], rebuilt - view, 0) for rebuilt, view, mask in by_view]

        if context.stage == FREE:
            assert context.state is not None
            h = context.state
        else:
            h = fit_vectors(residuals, jnp.zeros((len(batch.seed), config.width)), config.fit_steps)
            h = lax.stop_gradient(h) if context.training else h

        outputs: Outputs = {"embedding": h}
        if context.stage != REFIT:
            errors = residuals(h)
            outputs["reconstruction"] = squared_norm(*errors) / 2
            outputs["view_present"] = dict(zip(names, present, strict=True))
            outputs["view_errors"] = {
                name: squared_norm(error) / (squared_norm(view) + 1e-20)
                for name, error, view in zip(names, errors, views, strict=True)
            }
        constant_h = lax.stop_gradient(h)
        if context.stage == FREE and config.keep_lengths:
            outputs["distortion"] = tabular.length_distortion(decode(constant_h), constant_h)
        if context.stage == FREE and config.training == "label_free":
            return outputs

        if context.training:
            # Equation 8's weight scales only the gradient to h: the GCN has its own learning rate.
            h = constant_h + config.label_weight * (h - constant_h)
        return outputs | {"logits": self.split_logits(self.classify(h, batch.seed, context))}

    def classify(self, h: Vectors, seed: Seeds, context: Context) -> Float[Array, "batch labels"]:
        """Returns the logits h G^T of equation 6."""
        config, dtype = self.config, self.backend.dtype
        features = tabular.normalize_and_perturb(config, h, seed, context) * config.width**0.5
        if config.prototypes:
            features = tabular.with_prototypes(config, features, seed, context, dtype)
        gcn = LabelGCN(config, self.backend, name="graph")
        classifiers = gcn(context.buffers, features.shape[1])
        logits = jnp.matmul(
            features.astype(dtype), classifiers.T.astype(dtype), preferred_element_type=jnp.float32
        )
        if config.bias:  # ours
            prior = context.buffers["prior"]
            logits += prior + self.param("bias", nn.initializers.zeros, prior.shape)
        return logits

    @nn.nowrap
    def loss(self, outputs: Outputs, batch: ViewsBatch, context: Context) -> dict[str, LossTerm]:
        """Returns equation 8, or the part of it that the stage trains."""
        weights = (batch.example >= 0).astype(jnp.float32)
        terms: dict[str, LossTerm] = {
            key: LossTerm(outputs[key], weights)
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
        """Follows equations 9 to 12: a step updates h, then the decoders, then the GCN.

        Given h, the last two share no term of the loss, so one pass updates both.
        """
        frozen = _CLASSIFIER_GROUPS if config.training == "label_free" else ()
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
