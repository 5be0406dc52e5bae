"""What `film_tagger/default` adds to the paper, and `film_tagger/paper` switches off.

Stage 1 gets view dropout, and calibrated probabilities of titles. Stage 2 gets tokens that describe
a node without naming it, and a closed-form score of the evidence. A title's logit is then

    log(stage 1's probability) + evidence + the transformer's bounded gain.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxsocial.core import rng
from jaxsocial.layers.pooling import Seeds
from jaxsocial.models.film_tagger.catalogue import Catalogue, Subgraph, Titles
from jaxsocial.models.film_tagger.config import FilmTaggerConfig, Stream

# Adam moves a weight by about the learning rate, and two numbers must follow a whole network.
CALIBRATION_SCALE = 20.0
MIN_SAMPLES_TO_HOLD_OUT = 3  # training samples of a title

Hits = Int32[Array, "batch titles"]  # how many of a sample's actors are in each title's cast


def drop_a_view(
    present: Bool[Array, "batch views"], rate: float, seed: Seeds
) -> Bool[Array, "batch views"]:
    """Hides a random view from a fraction `rate` of the samples, but never their last one."""
    views = present.shape[1]
    drops = rng.bernoulli(seed, Stream.DROPS_VIEW, 1, rate) & (seed != 0)[:, None]
    dropped = rng.randint(seed, Stream.DROPPED_VIEW, 1, views) == jnp.arange(views)[None]
    remaining = present & ~(drops & dropped)
    return jnp.where(remaining.any(1, keepdims=True), remaining, present)


def calibrated_probabilities(
    logits: Float[Array, "batch classes"],
    calibration: Float[Array, " 2"],
    trained: Bool[Array, " classes"],
) -> Float[Array, "batch classes"]:
    """Returns probabilities among the `trained` titles, with a temperature and a uniform part.

    `calibration` is the learned parameter. It starts at 0, which changes almost nothing.
    """
    log_sharpness, uniform_logit = CALIBRATION_SCALE * calibration + jnp.array([0.0, -6.0])
    sharp = nn.softmax(jnp.where(trained[None], logits * jnp.exp(log_sharpness), -1e30))
    uniform = nn.sigmoid(uniform_logit)
    return ((1 - uniform) * sharp + uniform / jnp.maximum(trained.sum(), 1)) * trained[None]


def is_held_out(
    example: Int32[Array, " batch"], title_counts: Int32[Array, " batch"], rate: float
) -> Bool[Array, " batch"]:
    """Returns which training samples only calibrate. They are the same ones in every epoch.

    The network learns its training samples by heart, so its confidence in them says nothing.
    """
    is_drawn = rng.bernoulli(example.astype(jnp.uint32), Stream.HELD_OUT, 1, rate)[:, 0]
    return is_drawn & (title_counts >= MIN_SAMPLES_TO_HOLD_OUT)


def calibration_loss(
    logits: Float[Array, "batch classes"],
    calibration: Float[Array, " 2"],
    trained: Bool[Array, " classes"],
    labels: Bool[Array, "batch classes"],
) -> Float[Array, " batch"]:
    """Returns the cross-entropy of the calibrated probabilities. It trains `calibration` alone."""
    probs = calibrated_probabilities(jax.lax.stop_gradient(logits), calibration, trained)
    return -jnp.log(probs.sum(-1, where=labels) + 1e-30)


def new_title_probability(
    config: FilmTaggerConfig, title_counts: Int32[Array, " classes"]
) -> Float[Array, ""]:
    """Returns the probability that a sample's title has no training sample.

    By Good-Turing, it is about that of the titles that have exactly one. It is 0 unless the
    evidence can name such a title.
    """
    if not (config.corrector and config.evidence):
        return jnp.zeros(())
    singletons = (title_counts == 1).sum() / jnp.maximum(title_counts.sum(), 1)
    return jnp.maximum(config.unshown, jnp.minimum(singletons, 0.9))


def node_features(
    catalogue: Catalogue, graph: Subgraph
) -> tuple[Float[Array, "batch titles 5"], Float[Array, "batch actors 2"]]:
    """Describes nodes by their position in the graph, which works for untrained titles too."""
    hits = (graph.billing >= 0).sum(-1)
    cast_size = jnp.maximum(catalogue.cast_of(graph.titles)[1], 1)
    names = jnp.maximum((graph.actors >= 0).sum(-1, keepdims=True), 1)
    mean_billing = jnp.log1p(jnp.maximum(graph.billing, 0)).sum(-1) / jnp.maximum(hits, 1)
    titles = [jnp.log(cast_size), jnp.log1p(hits), hits / names, hits / cast_size, mean_billing]
    films = catalogue.films_of(graph.actors)[1]
    actors = [jnp.log1p(films), jnp.broadcast_to(jnp.log(names), films.shape)]
    return jnp.stack(titles, -1), jnp.stack(actors, -1)


def evidence(
    config: FilmTaggerConfig, catalogue: Catalogue, titles: Titles, hits: Hits
) -> Float[Array, "batch titles"]:
    """Returns how much the names of a sample's actors raise each title's log odds.

    A right name is one of its title's cast, and a wrong one any of the catalogue's. So a name in
    the cast multiplies a title's odds by about (1 - doubt) / doubt * actors / cast size.
    """
    cast_size = jnp.maximum(catalogue.cast_of(titles)[1], 1)
    return jnp.where(hits > 0, hits * _log_odds_of_a_hit(config, catalogue) - jnp.log(cast_size), 0)


def bound_gain(
    config: FilmTaggerConfig, catalogue: Catalogue, gain: Float[Array, "batch titles"], hits: Hits
) -> Float[Array, "batch titles"]:
    """Keeps the transformer's gain under half of the least evidence that one name gives.

    So if stage 1 cannot tell two titles apart, the one with more of the actors always wins.
    """
    bound = 0.49 * (_log_odds_of_a_hit(config, catalogue) - jnp.log(catalogue.largest_cast))
    return bound * jnp.tanh(gain / bound) * (hits > 0)


def _log_odds_of_a_hit(config: FilmTaggerConfig, catalogue: Catalogue) -> Float[Array, ""]:
    return jnp.log((1 - config.doubt) / config.doubt * catalogue.actors)
