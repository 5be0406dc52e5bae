"""The hidden layer of MSGRM's head for pairs of people. It is ours, and not the paper's."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsocial.core.backend import Backend
from jaxsocial.data.batch import SceneBatch
from jaxsocial.graph.edge_features import edge_features
from jaxsocial.layers.dense import FeatureStats, StandardizedDense
from jaxsocial.operators.common import node_attrs


class PairLayer(nn.Module):
    """Computes ReLU(W x_i + W' x_j + U e_ij + V f_ij + b) for each pair (i, j) of a frame.

    e holds the features of the edge to i from j, and f the pair's stored features, if it has any.
    """

    width: int
    people: int
    backend: Backend

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch frames slots features"],
        batch: SceneBatch,
        stats: FeatureStats | None,
    ) -> Float[Array, "batch frames pairs width"]:
        assert batch.pairs is not None
        is_pair, (first, second) = batch.pairs[..., 0] >= 0, jnp.unstack(batch.pairs, axis=-1)

        def of(slot: Array, values: Array) -> Array:
            slot = jnp.expand_dims(jnp.where(is_pair, slot, 0), range(3, values.ndim))
            return jnp.take_along_axis(values, slot, axis=2)

        attrs = node_attrs(batch.boxes, batch.track, batch.mask, self.people)
        receivers, senders = (jax.tree.map(partial(of, slot), attrs) for slot in (first, second))
        edges = edge_features(receivers, senders, is_pair.astype(jnp.float32))
        total = nn.Dense(self.width, precision="highest", name="edge")(edges)
        for name, slot in (("first", first), ("second", second)):
            total += of(slot, nn.Dense(self.width, use_bias=False, dtype=x.dtype, name=name)(x))
        if batch.pair_features is not None:
            dense = StandardizedDense(self.width, self.backend, name="appearance")
            total += dense(batch.pair_features, stats)
        return jnp.where(is_pair[..., None], nn.relu(total), 0)
