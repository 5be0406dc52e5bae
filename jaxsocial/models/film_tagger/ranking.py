"""A title's logit: log of stage 1's probability + the graph's evidence + the corrector's gain."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxsocial.models.film_tagger.catalogue import Actors, Catalogue, Titles, distinct, take
from jaxsocial.models.film_tagger.chance import Seeds, Stream, happens, integers
from jaxsocial.models.film_tagger.config import FilmTaggerConfig
from jaxsocial.models.film_tagger.corrector import Corrector, Subgraph

TINY = 1e-30
MAX_DRAWN = 4  # actors in a question that is made from the catalogue


class Prior(NamedTuple):
    """Stage 1's probability of every title, without an array of them all."""

    each: Float[Array, "batch 1"]  # what any title has
    more: Float[Array, "batch sampled"] | None = None  # and those that samples show
    slots: Int32[Array, " titles"] | None = None  # a title's column of `more`, or -1

    def of(self, titles: Titles) -> Float[Array, "batch titles"]:
        chance = self.each
        if self.more is not None and self.slots is not None:
            slot = take(self.slots, titles)
            chance += (slot >= 0) * jnp.take_along_axis(self.more, slot, axis=1, mode="clip")
        return jnp.where(titles >= 0, jnp.maximum(chance, TINY), 0)


class Ranking(NamedTuple):
    """Logits of the few titles that stage 1 or the actors point to. Others keep their prior."""

    prior: Prior
    titles: Titles
    logits: Float[Array, "batch titles"]  # -inf for none

    @property
    def log_total(self) -> Float[Array, "batch 1"]:
        others = jnp.maximum(1 - self.prior.of(self.titles).sum(-1, keepdims=True), TINY)
        logits = jnp.concatenate([self.logits, jnp.log(others)], axis=1)
        return jax.nn.logsumexp(logits, axis=1, keepdims=True)

    def loss(self, truth: Int32[Array, " batch"]) -> Float[Array, " batch"]:
        is_truth = self.titles == truth[:, None]
        listed = jnp.where(is_truth, self.logits, 0).sum(-1)
        unlisted = jnp.log(self.prior.of(truth[:, None])[:, 0])
        return self.log_total[:, 0] - jnp.where(is_truth.any(-1), listed, unlisted)

    def best(self, count: int) -> tuple[Titles, Float[Array, "batch count"]]:
        """Returns the best titles and their log probabilities."""
        logits, places = jax.lax.top_k(self.logits, count)
        return jnp.take_along_axis(self.titles, places, axis=1), logits - self.log_total

    def dense(self, titles: int) -> Float[Array, "batch titles"]:
        rows = jnp.arange(len(self.titles))[:, None]
        logits = jnp.log(self.prior.of(jnp.arange(titles)[None] + 0 * rows))
        places = jnp.where(self.titles >= 0, self.titles, titles)
        return logits.at[rows, places].set(self.logits, mode="drop")


def uncorrected(prior: Prior, titles: Titles) -> Ranking:
    # The logarithm of an empty slot's 0 would have no finite derivative.
    logits = jnp.log(jnp.where(titles >= 0, prior.of(titles), 1))
    return Ranking(prior, titles, jnp.where(titles >= 0, logits, -jnp.inf))


class Correction(NamedTuple):
    ranking: Ranking
    by_evidence: Ranking  # without the transformer
    hits: Int32[Array, "batch titles"]  # how many of the actors seen are in each cast
    graph: Subgraph
    embedding: Float[Array, "batch width"]


def correct(
    corrector: Corrector, prior: Prior, offered: Titles, actors: Actors, reach: int
) -> Correction:
    """Ranks the `offered` titles and those of the actors, of which it lists at most `reach`."""
    config, catalogue = corrector.config, corrector.catalogue
    actors = catalogue.rarest_first(actors)
    titles, billing = catalogue.gather(offered, actors, reach)
    hits, plain = (billing >= 0).sum(-1), uncorrected(prior, titles)

    # A right name is one of its title's cast, and a wrong one any of the catalogue's. So a name
    # in the cast multiplies a title's odds by about (1 - doubt) / doubt * actors / cast size.
    worth = jnp.log((1 - config.doubt) / config.doubt * catalogue.actors)
    size = jnp.maximum(catalogue.cast_of(titles)[1], 1)
    by_evidence = plain.logits + jnp.where(hits > 0, hits * worth - jnp.log(size), 0)

    follows_graph = config.evidence or prior.more is None
    count = min(config.candidates, titles.shape[1])
    _, places = jax.lax.top_k(by_evidence if follows_graph else plain.logits, count)
    graph = Subgraph(
        jnp.take_along_axis(titles, places, axis=1),
        actors[:, : config.actors],
        jnp.take_along_axis(billing[..., : config.actors], places[..., None], axis=1),
    )
    gain, embedding = corrector(graph)
    if config.evidence:
        # Under half of the least that one name is worth: of two titles that stage 1 cannot tell
        # apart, the one with more of the actors always wins, whatever the transformer has learned.
        bound = 0.49 * (worth - jnp.log(catalogue.largest_cast))
        gain = bound * jnp.tanh(gain / bound) * (jnp.take_along_axis(hits, places, axis=1) > 0)
    else:
        gain *= actors[:, :1] >= 0
    logits = by_evidence if config.evidence else plain.logits
    logits = logits.at[jnp.arange(len(titles))[:, None], places].add(gain, unique_indices=True)
    return Correction(
        plain._replace(logits=logits), plain._replace(logits=by_evidence), hits, graph, embedding
    )


def question(
    config: FilmTaggerConfig, catalogue: Catalogue, title: Array, actors: Actors, seed: Seeds
) -> tuple[Int32[Array, " batch"], Actors]:
    """What the corrector trains on: a title, and actors of whom some are replaced by strangers.

    They are the sample's own or, for a share `drawn` and where it has none, any of the catalogue's.
    """
    slots, with_cast = actors.shape[1], catalogue.arrays["with_cast"]
    drawn = (
        happens(seed, Stream.DRAWN, 1, config.drawn) | (title[:, None] < 0) | (actors[:, :1] < 0)
    )
    any_title = take(with_cast, integers(seed, Stream.TITLE, 1, len(with_cast)))
    start, size = catalogue.cast_of(any_title)
    its_cast = take(catalogue.arrays["cast"], start + integers(seed, Stream.CAST, slots, size))
    is_seen = jnp.arange(slots)[None] <= integers(seed, Stream.COUNT, 1, MAX_DRAWN)
    actors = jnp.where(drawn, jnp.where(is_seen, its_cast, -1), actors)
    wrong = happens(seed, Stream.WRONG, slots, config.wrong) & (actors >= 0)
    actors = jnp.where(wrong, integers(seed, Stream.STRANGER, slots, catalogue.actors), actors)
    return jnp.where(drawn, any_title, title[:, None])[:, 0], distinct(actors)
