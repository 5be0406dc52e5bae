"""The loss of stage 1: cross-entropy, and one of three similarity losses."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxsocial.data.batch import ViewsBatch
from jaxsocial.layers.norms import l2_normalize
from jaxsocial.models.base import Context, LossTerm, Model
from jaxsocial.models.film_tagger.additions import calibration_loss, is_held_out
from jaxsocial.models.film_tagger.catalogue import take
from jaxsocial.models.film_tagger.config import TITLE, FilmTaggerConfig
from jaxsocial.models.film_tagger.tagger import LevelOutputs, TaggerOutputs

Features = Float[Array, "batch width"]
Centres = Float[Array, "classes width"]
Labels = Bool[Array, "batch classes"]
Losses = Float[Array, " batch"]


def class_of(labels: Labels) -> Int32[Array, " batch"]:
    """Returns the index of each example's true class, or 0 if it has none."""
    return jnp.where(labels, jnp.arange(labels.shape[1])[None], 0).max(-1)


def tagger_loss(
    model: Model, tagged: TaggerOutputs, batch: ViewsBatch, context: Context
) -> dict[str, LossTerm]:
    """Returns equation 5 at each level, and the loss that calibrates the titles' scores."""
    config, groups = model.config, model.spec.schema.labels
    labels, terms = dict(batch.labels), {}
    held_out = jnp.zeros(len(batch.example), bool)
    if TITLE in tagged.levels:  # stage 1 has classes only for the titles that have samples
        counts = context.buffers["title_counts"]
        column = take(context.buffers["slots"], class_of(labels[TITLE]))
        labels[TITLE] = column[:, None] == jnp.arange(len(counts))[None]
        if TITLE in context.class_weights:
            sampled = take(context.class_weights[TITLE], context.buffers["sampled"])
            context = context.replace(class_weights={**context.class_weights, TITLE: sampled})
        held_out = is_held_out(batch.example, take(counts, column), config.held_out)
        held_out &= batch.labelled[TITLE] & tagged.has_view
        logits = tagged.levels[TITLE].logits
        losses = calibration_loss(logits, tagged.calibration, counts > 0, labels[TITLE])
        terms["calibration"] = LossTerm(losses, held_out * 1.0)

    for name, level in tagged.levels.items():
        mask = batch.labelled[name] & ~held_out
        losses, weights = model.label_loss(name, level.logits, labels[name], mask, context)
        terms[f"{name}/classes"] = LossTerm((1 - config.similarity_weight) * losses, weights)
        mask &= tagged.has_view
        if config.similarity == "triplet":
            positive, negative = _mine(labels[name], groups[name].multi, mask, batch, context)
            x = level.similarity_features
            losses = triplet(x, context.all_gather(x), positive, negative, config.triplet_margin)
            mask &= positive.any(-1) & negative.any(-1)
        else:
            losses = _angular_loss(config, level, labels[name])
        terms[f"{name}/similarity"] = LossTerm(config.similarity_weight * losses, mask * 1.0)
    return terms


def triplet(
    anchors: Features,
    others: Float[Array, "others width"],
    positive: Bool[Array, "batch others"],
    negative: Bool[Array, "batch others"],
    margin: float,
) -> Losses:
    """Returns equation 4 for the farthest positive and the nearest negative, or 0 without both.

    The distance is the squared one between unit vectors, which is at most 4.
    """
    distance = 2 - 2 * _cosines(anchors, others)
    farthest = jnp.where(positive, distance, 0).max(-1)
    nearest = jnp.where(negative, distance, 4).min(-1)
    return jax.nn.relu(farthest - nearest + margin) * (positive.any(-1) & negative.any(-1))


def sphereface(x: Features, centres: Centres, labels: Labels, margin: int, blend: float) -> Losses:
    """Returns the loss of Liu et al. (2017), which multiplies a true class's angle by `margin`."""
    cosine = _clip_for_arccos(_cosines(x, centres))
    angle = margin * jnp.arccos(cosine)
    k = jnp.floor(angle / jnp.pi)
    psi = (1 - 2 * (k % 2)) * jnp.cos(angle) - 2 * k  # the cosine, continued so that it falls
    logits = jnp.where(labels, (blend * cosine + psi) / (blend + 1), cosine)
    length = (x * l2_normalize(x)).sum(-1, keepdims=True)
    return _cross_entropy(logits * length, labels)


def arcface(x: Features, centres: Centres, labels: Labels, margin: float, scale: float) -> Losses:
    """Returns the loss of Deng et al. (2019), which adds `margin` to a true class's angle."""
    cosine = _clip_for_arccos(_cosines(x, centres))
    angle = jnp.arccos(cosine) + margin
    # Past pi the cosine would rise again.
    falling = jnp.where(angle < jnp.pi, jnp.cos(angle), cosine - margin * jnp.sin(margin))
    return _cross_entropy(scale * jnp.where(labels, falling, cosine), labels)


def _mine(
    labels: Labels, multi: bool, mask: Bool[Array, " batch"], batch: ViewsBatch, context: Context
) -> tuple[Bool[Array, "batch global_batch"], Bool[Array, "batch global_batch"]]:
    """Returns each anchor's positives and negatives. A positive has a label in common with it."""
    gather = context.all_gather
    if multi:
        alike = (labels * 1.0) @ gather(labels * 1.0).T > 0
    else:
        alike = class_of(labels)[:, None] == gather(class_of(labels))[None]
    is_other = gather(mask)[None] & (batch.example[:, None] != gather(batch.example)[None])
    return is_other & alike, is_other & ~alike


def _angular_loss(config: FilmTaggerConfig, level: LevelOutputs, labels: Labels) -> Losses:
    assert level.centres is not None
    inputs = level.similarity_features, level.centres, labels
    if config.similarity == "arcface":
        return arcface(*inputs, margin=config.arcface_margin, scale=config.arcface_scale)
    return sphereface(*inputs, margin=config.sphereface_margin, blend=config.sphereface_blend)


def _cosines(a: Features, b: Float[Array, "others width"]) -> Float[Array, "batch others"]:
    return jnp.matmul(l2_normalize(a), l2_normalize(b).T, precision="highest")


def _clip_for_arccos(cosine: Array) -> Array:
    return jnp.clip(cosine, -1 + 1e-6, 1 - 1e-6)  # where its slope is finite


def _cross_entropy(logits: Float[Array, "batch classes"], labels: Labels) -> Losses:
    """Returns the mean of the cross-entropies of an example's true classes."""
    return -(jax.nn.log_softmax(logits) * labels).sum(-1) / jnp.maximum(labels.sum(-1), 1)
