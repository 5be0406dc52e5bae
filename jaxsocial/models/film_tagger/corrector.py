"""Stage 2: a transformer over candidate titles and the actors seen, with local and global heads."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxsocial.layers.pooling import masked_pool
from jaxsocial.layers.transformer import INITIAL, Encoder, Visible
from jaxsocial.models.base import LossTerm
from jaxsocial.models.film_tagger.catalogue import Actors, Catalogue, Titles, take
from jaxsocial.models.film_tagger.chance import Seeds, Stream, happens, integers
from jaxsocial.models.film_tagger.config import FilmTaggerConfig


class Subgraph(NamedTuple):
    """The nodes of one sample. Titles are the first tokens, and actors the rest."""

    titles: Titles
    actors: Actors
    billing: Int32[Array, "batch titles actors"]  # -1: not in that cast

    @property
    def real(self) -> Bool[Array, "batch tokens"]:
        return jnp.concatenate([self.titles, self.actors], axis=1) >= 0

    @property
    def neighbours(self) -> Bool[Array, "batch tokens tokens"]:
        _, titles, actors = self.billing.shape
        upper = jnp.pad(self.billing >= 0, [(0, 0), (0, actors), (titles, 0)])
        return upper | upper.mT


class Corrector(nn.Module):
    config: FilmTaggerConfig
    catalogue: Catalogue
    dtype: Any

    def setup(self) -> None:
        config, width = self.config, self.config.corrector_width
        self.encoder = Encoder(
            config.corrector_layers, config.corrector_heads, 2 * width, self.dtype
        )
        # Zero at first: validation runs both stages while only the first has trained.
        self.head = self.param("head", nn.initializers.zeros, (width,))
        if config.tokens == "learned":
            nodes = self.catalogue.titles + self.catalogue.actors
            self.table = self.param("table", INITIAL, (nodes, width))
            self.kinds = self.param("kinds", INITIAL, (3, width))  # title, actor, masked
        else:
            self.of_titles = nn.Dense(width)
            self.of_actors = nn.Dense(width)

    def __call__(self, graph: Subgraph) -> tuple[Float[Array, "batch titles"], Array]:
        """Returns what each candidate's logit gains, and the mean state of the tokens."""
        tokens = self.learned(graph) if self.config.tokens == "learned" else self.described(graph)
        states = self.encoder(tokens.astype(self.dtype), self.visible(graph.neighbours, graph.real))
        gain = (states[:, : graph.titles.shape[1]] * self.head[None, None]).sum(-1)
        return gain, masked_pool(states, graph.real, (1,))

    def visible(self, neighbours: Array, real: Bool[Array, "batch tokens"]) -> Visible:
        """A local head sees a node's neighbours in the graph, and a global head every node."""
        heads = self.config.corrector_heads
        is_local = jnp.arange(heads) + 0.5 < self.config.local * heads
        return jnp.where(is_local[None, :, None, None], neighbours[:, None], real[:, None, None])

    def nodes(self, graph: Subgraph) -> Int32[Array, "batch tokens"]:
        return jnp.concatenate([graph.titles, graph.actors + self.catalogue.titles], axis=1)

    def learned(self, graph: Subgraph) -> Float[Array, "batch tokens width"]:
        nodes = self.nodes(graph)
        is_actor = (jnp.arange(nodes.shape[1]) >= graph.titles.shape[1])[None]
        return take(self.table, nodes) + take(self.kinds, is_actor * 1)

    def described(self, graph: Subgraph) -> Float[Array, "batch tokens width"]:
        """Nodes by their place in the graph and not by name, which holds for any title or actor."""
        holds, billing = graph.billing >= 0, jnp.maximum(graph.billing, 0)
        size = jnp.maximum(self.catalogue.cast_of(graph.titles)[1], 1)
        hits, seen = holds.sum(-1), jnp.maximum((graph.actors >= 0).sum(-1, keepdims=True), 1)
        billed = jnp.log1p(billing).sum(-1) / jnp.maximum(hits, 1)
        titles = [jnp.log(size), jnp.log1p(hits), hits / seen, hits / size, billed]
        films = self.catalogue.films_of(graph.actors)[1]
        actors = [jnp.log1p(films), jnp.broadcast_to(jnp.log(seen), films.shape)]
        tokens = self.of_titles(jnp.stack(titles, -1)), self.of_actors(jnp.stack(actors, -1))
        return jnp.concatenate(tokens, axis=1)

    def with_hidden(
        self, graph: Subgraph, hidden: Bool[Array, "batch tokens"]
    ) -> Float[Array, "batch tokens width"]:
        """The states where some nodes are masked. Those lose their edges, which would name them."""
        tokens = jnp.where(hidden[..., None], self.kinds[2][None, None], self.learned(graph))
        neighbours = graph.neighbours & ~hidden[:, None] & ~hidden[:, :, None]
        return self.encoder(tokens.astype(self.dtype), self.visible(neighbours, graph.real))

    def masked_nodes(self, graph: Subgraph, seed: Seeds) -> LossTerm:
        """Each masked node is told from random others, at a cost that no catalogue raises."""
        nodes = self.nodes(graph)
        hidden = graph.real & happens(seed, Stream.MASKED, nodes.shape[1], self.config.masked)
        states = self.with_hidden(graph, hidden).astype(jnp.float32)
        others = integers(seed, Stream.NEGATIVES, self.config.negatives, len(self.table))
        right = (states * take(self.table, nodes)).sum(-1)
        wrong = states @ take(self.table, others).mT
        wrong = jnp.where(others[:, None] == nodes[:, :, None], -jnp.inf, wrong)
        total = nn.logsumexp(jnp.concatenate([right[..., None], wrong], axis=-1), axis=-1)
        return LossTerm(total - right, hidden * 1.0)
