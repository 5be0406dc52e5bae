"""Stage 2, the corrector: a transformer over candidate titles and a sample's actors."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxsocial.core.backend import Backend
from jaxsocial.core.rng import bernoulli, randint
from jaxsocial.layers.pooling import Seeds, masked_pool
from jaxsocial.layers.transformer import INIT, Encoder, Tokens, Visible
from jaxsocial.models.base import LossTerm
from jaxsocial.models.film_tagger import additions
from jaxsocial.models.film_tagger.catalogue import (
    Actors,
    Catalogue,
    Subgraph,
    Titles,
    distinct,
    take,
)
from jaxsocial.models.film_tagger.config import FilmTaggerConfig, Stream
from jaxsocial.models.film_tagger.ranking import Prior, Ranking

MAX_DRAWN_ACTORS = 4  # in a question that is made from the catalogue


class Corrector(nn.Module):
    """A transformer whose local heads follow the graph's edges, and whose global heads do not."""

    config: FilmTaggerConfig
    catalogue: Catalogue
    backend: Backend

    def setup(self) -> None:
        config, width = self.config, self.config.corrector_width
        self.encoder = Encoder(
            config.corrector_layers, config.corrector_heads, 2 * width, self.backend
        )
        # It starts at zero, because validation runs both stages while only the first has trained.
        self.head = self.param("head", nn.initializers.zeros, (width,))
        if config.tokens == "learned":
            nodes = self.catalogue.titles + self.catalogue.actors
            self.table = self.param("table", INIT, (nodes, width))
            self.kinds = self.param("kinds", INIT, (3, width))  # title, actor, masked
        else:
            self.of_titles = nn.Dense(width)
            self.of_actors = nn.Dense(width)

    def __call__(
        self, graph: Subgraph
    ) -> tuple[Float[Array, "batch titles"], Float[Array, "batch width"]]:
        """Returns what each candidate's logit gains, and the mean state of the tokens."""
        states = self.encode(self.tokens(graph), graph.adjacency, graph.mask)
        gain = (states[:, : graph.titles.shape[1]] * self.head[None, None]).sum(-1)
        return gain, masked_pool(states, graph.mask, (1,))

    def tokens(self, graph: Subgraph) -> Tokens:
        """Returns each node's learned embedding, as in the paper, or its projected features."""
        if self.config.tokens == "graph":
            titles, actors = additions.node_features(self.catalogue, graph)
            return jnp.concatenate([self.of_titles(titles), self.of_actors(actors)], axis=1)
        ids = self.node_ids(graph)
        is_actor = (jnp.arange(ids.shape[1]) >= graph.titles.shape[1])[None]
        return take(self.table, ids) + take(self.kinds, is_actor.astype(jnp.int32))

    def node_ids(self, graph: Subgraph) -> Int32[Array, "batch tokens"]:
        """Returns each node's row in the table of embeddings."""
        return jnp.concatenate([graph.titles, graph.actors + self.catalogue.titles], axis=1)

    def encode(
        self,
        tokens: Tokens,
        adjacency: Bool[Array, "batch tokens tokens"],
        mask: Bool[Array, "batch tokens"],
    ) -> Tokens:
        """Runs the transformer. A local head sees a node's neighbours, and a global head all."""
        heads = self.config.corrector_heads
        is_local = (jnp.arange(heads) + 0.5 < self.config.local * heads)[None, :, None, None]
        visible: Visible = jnp.where(is_local, adjacency[:, None], mask[:, None, None])
        return self.encoder(tokens.astype(self.backend.dtype), visible)

    def encode_masked(self, graph: Subgraph, masked: Bool[Array, "batch tokens"]) -> Tokens:
        """Returns the states with some nodes masked. They lose their edges, which identify them."""
        tokens = jnp.where(masked[..., None], self.kinds[2][None, None], self.tokens(graph))
        adjacency = graph.adjacency & ~masked[:, None] & ~masked[:, :, None]
        return self.encode(tokens, adjacency, graph.mask)

    def masked_node_loss(self, graph: Subgraph, seed: Seeds) -> LossTerm:
        """Returns the loss of predicting masked nodes, by a softmax over sampled negatives."""
        ids = self.node_ids(graph)
        masked = graph.mask & bernoulli(seed, Stream.MASKED, ids.shape[1], self.config.masked)
        states = self.encode_masked(graph, masked).astype(jnp.float32)
        negative_ids = randint(seed, Stream.NEGATIVES, self.config.negatives, len(self.table))
        positive = (states * take(self.table, ids)).sum(-1)
        negatives = states @ take(self.table, negative_ids).mT
        negatives = jnp.where(negative_ids[:, None] == ids[:, :, None], -jnp.inf, negatives)
        total = nn.logsumexp(jnp.concatenate([positive[..., None], negatives], axis=-1), axis=-1)
        return LossTerm(total - positive, masked * 1.0)


class Correction(NamedTuple):
    """The result of stage 2, and what it was made from."""

    ranking: Ranking
    by_evidence: Ranking  # without the transformer
    hits: additions.Hits
    graph: Subgraph
    embedding: Float[Array, "batch width"]


def correct(
    corrector: Corrector, prior: Prior, candidates: Titles, actors: Actors, reach: int
) -> Correction:
    """Ranks the `candidates`, and up to `reach` titles from the actors' filmographies."""
    config, catalogue = corrector.config, corrector.catalogue
    actors = catalogue.rarest_first(actors)
    titles, billing = catalogue.expand(candidates, actors, reach)
    hits, uncorrected = (billing >= 0).sum(-1), Ranking.from_prior(prior, titles)
    with_evidence = uncorrected.logits + additions.evidence(config, catalogue, titles, hits)
    logits = with_evidence if config.evidence else uncorrected.logits

    # The transformer sees the best few. A flat prior has none, so the evidence chooses them.
    order = with_evidence if prior.sampled is None else logits
    _, best = jax.lax.top_k(order, min(config.candidates, titles.shape[1]))
    graph = Subgraph(
        jnp.take_along_axis(titles, best, axis=1),
        actors[:, : config.actors],
        jnp.take_along_axis(billing[..., : config.actors], best[..., None], axis=1),
    )
    gain, embedding = corrector(graph)
    if config.evidence:
        best_hits = jnp.take_along_axis(hits, best, axis=1)
        gain = additions.bound_gain(config, catalogue, gain, best_hits)
    else:
        gain *= actors[:, :1] >= 0
    logits = logits.at[jnp.arange(len(titles))[:, None], best].add(gain, unique_indices=True)
    ranking, by_evidence = (Ranking(prior, titles, x) for x in (logits, with_evidence))
    return Correction(ranking, by_evidence, hits, graph, embedding)


def draw_question(
    config: FilmTaggerConfig,
    catalogue: Catalogue,
    title: Int32[Array, " batch"],
    actors: Actors,
    seed: Seeds,
) -> tuple[Int32[Array, " batch"], Actors]:
    """Returns a title and some of its actors to train on, with a fraction of wrong names.

    They are the sample's `title` and `actors`. With probability `config.drawn`, or if the sample
    lacks either, they are drawn from the catalogue.
    """
    slots, with_cast = actors.shape[1], catalogue.arrays["with_cast"]
    is_drawn = bernoulli(seed, Stream.IS_DRAWN, 1, config.drawn)
    is_drawn |= (title[:, None] < 0) | (actors[:, :1] < 0)
    drawn_title = take(with_cast, randint(seed, Stream.TITLE, 1, len(with_cast)))
    start, size = catalogue.cast_of(drawn_title)
    drawn_actors = take(catalogue.arrays["cast"], start + randint(seed, Stream.CAST, slots, size))
    is_filled = jnp.arange(slots)[None] <= randint(seed, Stream.COUNT, 1, MAX_DRAWN_ACTORS)
    actors = jnp.where(is_drawn, jnp.where(is_filled, drawn_actors, -1), actors)

    is_wrong = bernoulli(seed, Stream.IS_WRONG, slots, config.wrong) & (actors >= 0)
    actors = jnp.where(is_wrong, randint(seed, Stream.WRONG_ACTOR, slots, catalogue.actors), actors)
    return jnp.where(is_drawn, drawn_title, title[:, None])[:, 0], distinct(actors)
