"""The loss of stage 1."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from jaxsocial.data.batch import ViewsBatch
from jaxsocial.models.base import Context, LossTerm, Model
from jaxsocial.models.film_tagger.catalogue import take
from jaxsocial.models.film_tagger.chance import Stream, happens
from jaxsocial.models.film_tagger.config import TITLE, FilmTaggerConfig
from jaxsocial.models.film_tagger.similarity import arcface, sphereface, triplet
from jaxsocial.models.film_tagger.tagger import Level, Tagged, title_probabilities

FEWEST_TO_HOLD_OUT = 3  # training samples of a title


def class_of(labels: Bool[Array, "batch classes"]) -> Int32[Array, " batch"]:
    return jnp.where(labels, jnp.arange(labels.shape[1])[None], 0).max(-1)


def tagging_terms(
    model: Model,
    tagged: Tagged,
    batch: ViewsBatch,
    context: Context,
) -> dict[str, LossTerm]:
    """Equation 5 at each level, and the calibration of the titles' scores.

    The network learns its training samples by heart, so its confidence in them says nothing. It
    therefore never learns from a fixed few, which alone set the calibration.
    """
    config, groups = model.config, model.spec.schema.labels
    labels, terms = dict(batch.labels), {}
    held_out = jnp.zeros(len(batch.example), bool)
    if TITLE in tagged.levels:
        counts = context.buffers["title_counts"]
        slot = take(context.buffers["slots"], class_of(labels[TITLE]))
        labels[TITLE] = slot[:, None] == jnp.arange(len(counts))[None]
        held_out = happens(batch.example.astype(jnp.uint32), Stream.HELD_OUT, 1, config.held_out)
        held_out = held_out[:, 0] & batch.labelled[TITLE] & tagged.has_view
        held_out &= take(counts, slot) >= FEWEST_TO_HOLD_OUT
        logits = jax.lax.stop_gradient(tagged.levels[TITLE].logits)
        chance = title_probabilities(logits, tagged.calibration, counts > 0)
        chance = chance.sum(-1, where=labels[TITLE])
        if TITLE in context.class_weights:  # stage 1 has classes for the sampled titles alone
            sampled = take(context.class_weights[TITLE], context.buffers["sampled"])
            context = context._replace(class_weights={**context.class_weights, TITLE: sampled})
        terms["calibration"] = LossTerm(-jnp.log(chance + 1e-30), held_out * 1.0)

    share = config.similarity_weight
    for name, level in tagged.levels.items():
        learned, multi = batch.labelled[name] & ~held_out, groups[name].multi
        errors, weights = model.label_loss(name, level.logits, labels[name], learned, context)
        terms[f"{name}/classes"] = LossTerm((1 - share) * errors, weights)
        learned &= tagged.has_view
        if config.similarity == "triplet":
            errors, learned = _triplets(config, level, labels[name], multi, learned, batch, context)
        else:
            errors = _angular(config, level, labels[name])
        terms[f"{name}/similarity"] = LossTerm(share * errors, learned * 1.0)
    return terms


def _triplets(
    config: FilmTaggerConfig,
    level: Level,
    labels: Bool[Array, "batch classes"],
    multi: bool,
    learned: Bool[Array, " batch"],
    batch: ViewsBatch,
    context: Context,
) -> tuple[Array, Array]:
    """The losses, and the anchors that have a triplet in the global batch."""
    whole = context.all_gather
    if multi:  # alike if they share a label
        alike = (labels * 1.0) @ whole(labels * 1.0).T > 0
    else:
        alike = class_of(labels)[:, None] == whole(class_of(labels))[None]
    other = whole(learned)[None] & (batch.example[:, None] != whole(batch.example)[None])
    positive, negative = other & alike, other & ~alike
    errors = triplet(level.similar, whole(level.similar), positive, negative, config.triplet_margin)
    return errors, learned & positive.any(-1) & negative.any(-1)


def _angular(config: FilmTaggerConfig, level: Level, labels: Array) -> Array:
    assert level.centres is not None
    inputs = level.similar, level.centres, labels
    if config.similarity == "arcface":
        return arcface(*inputs, margin=config.arcface_margin, scale=config.arcface_scale)
    return sphereface(*inputs, margin=config.sphereface_margin, blend=config.sphereface_blend)
