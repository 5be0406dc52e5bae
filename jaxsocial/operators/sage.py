"""GraphSAGE with the mean, after Hamilton et al."""

import flax.linen as nn
import jax.numpy as jnp

from jaxsocial.graph import Graph
from jaxsocial.operators.common import MessagePassing, Nodes


class SAGE(MessagePassing):
    """Computes W x_i + W' mean_j x_j + b, where the mean over j != i is weighted by the edges."""

    @nn.compact
    def __call__(self, x: Nodes, graph: Graph) -> Nodes:
        weights = jnp.where(graph.is_loop, 0, graph.weights)
        degree = graph.receivers(graph.aggregate(weights))
        mean = graph.propagate(x, weights / jnp.where(degree > 0, degree, 1))
        root = nn.Dense(x.shape[-1], use_bias=False, dtype=x.dtype, name="own")(x)
        return root + nn.Dense(x.shape[-1], dtype=x.dtype, name="neighbours")(mean)
