"""MSIR's two branches. Each reasons within a frame."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32

from jaxsocial import graph
from jaxsocial.core.backend import Backend
from jaxsocial.graph.sub_groups import squash
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.models.msir.config import MSIRConfig
from jaxsocial.models.msir.dense import Dense

Nodes = Float[Array, "batch frames people width"]
Centres = Float32[Array, "batch frames people 2"]  # in frame widths
Mask = Bool[Array, "batch frames people"]


class SubGroups(nn.Module):
    """Section 3.2. Gives each person's state, and the `groups` and `relations` behind it."""

    config: MSIRConfig
    backend: Backend

    @nn.compact
    def __call__(
        self, x: Nodes, centres: Centres, usual: FeatureStats, mask: Mask, kept: Mask
    ) -> tuple[Nodes, dict[str, Any]]:
        config, dtype = self.config, self.backend.dtype
        positions = (centres - usual.mean) / usual.std
        hidden = nn.relu(Dense(config.position_width, dtype=dtype, name="position")(positions))
        features = x + Dense(config.width, dtype=dtype, name="position_out")(hidden)
        similarity = graph.cosine_similarities(features, mask)

        by_distance = config.division == "distance"
        likeness = -graph.squared_distances(centres, mask) if by_distance else similarity
        largest = graph.divide_sub_groups(likeness, mask, max(config.scales), config.dilation)
        divisions = [largest[..., :size] for size in config.scales]
        relations = self.relate(similarity, positions, kept)

        projected = Dense(config.width, use_bias=False, dtype=dtype, name="between")(x)
        options: dict[str, Any] = {"normalize": config.normalize, "pool_first": config.pool_first}
        options["unroll"] = self.backend.platform != "cpu"
        heard = [graph.sub_group_gcn(projected, relations, own, **options) for own in divisions]
        star = Dense(config.width, use_bias=False, dtype=dtype, name="star")
        groups = {
            f"k={size}": (own[..., None] == jnp.arange(mask.shape[-1])).any(-2)
            for size, own in zip(config.scales, divisions, strict=True)
        }
        states = nn.relu(star(jnp.stack(heard))).mean(0)
        return states, {"groups": groups, "relations": relations}

    def relate(self, similarity: Array, positions: Centres, mask: Mask) -> Array:
        """Equations 1 to 4. A node that is dropped loses its row and its column."""
        config = self.config
        if config.relations == "ones":
            return (mask[..., :, None] & mask[..., None, :]).astype(jnp.float32)
        alpha: Any = float(config.relations == "similarity")
        if config.relations == "both":
            alpha = squash(self.param("theta", nn.initializers.zeros, ()))
        return graph.relation_matrix(
            similarity, positions, mask, alpha=alpha, threshold=config.threshold
        )


class Individuals(nn.Module):
    """Section 3.3. Gives each person's state, and the graph."""

    config: MSIRConfig
    backend: Backend

    @nn.compact
    def __call__(self, x: Nodes, centres: Centres, mask: Mask) -> tuple[Nodes, Array]:
        near = graph.squared_distances(centres, mask) <= self.config.reach**2
        near &= mask[..., :, None] & mask[..., None, :]
        # A softmax, which needs no shift: a cosine is at most 1.
        weights = jnp.where(near, jnp.exp(graph.cosine_similarities(x, mask)), 0)
        weights /= jnp.maximum(weights.sum(-1, keepdims=True), 1e-6)
        layer = Dense(self.config.width, use_bias=False, dtype=self.backend.dtype, name="gcn")
        return nn.relu(layer(weights.astype(x.dtype) @ x)), weights


class Teams(nn.Module):
    """Not in the paper: each person hears all of their own team, and all of the other."""

    backend: Backend

    @nn.compact
    def __call__(self, x: Nodes, right: Mask, mask: Mask) -> Nodes:
        teams = jnp.stack([mask & right, mask & ~right], axis=2)
        shares = teams / jnp.maximum(teams.sum(-1, keepdims=True), 1)
        most = masked_max(x[:, :, None], teams)
        summary = jnp.concatenate([most, shares.astype(x.dtype) @ x], axis=-1)
        both = jnp.concatenate([summary, summary[:, :, ::-1]], axis=-1)
        dense = partial(Dense, x.shape[-1], dtype=self.backend.dtype)
        heard = teams.mT.astype(x.dtype) @ dense(name="teams")(both)
        return jnp.where(mask[..., None], x + nn.relu(dense(name="own")(x) + heard), 0)


def masked_max(x: Float[Array, "... people width"], mask: Array) -> Float[Array, "... width"]:
    """Over people, of states that are never negative."""
    return jnp.where(mask[..., None], x, 0).max(-2)
