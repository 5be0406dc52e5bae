"""The graph isomorphism network of Xu et al."""

import flax.linen as nn
import jax.numpy as jnp

from jaxsocial.graph import Graph
from jaxsocial.operators.common import MessagePassing, Nodes


class GIN(MessagePassing):
    """Computes MLP((1 + epsilon) x_i + sum_j A_ij x_j) over j != i, and learns epsilon."""

    @nn.compact
    def __call__(self, x: Nodes, graph: Graph) -> Nodes:
        epsilon = self.param("epsilon", nn.initializers.zeros, ())
        total = (1 + epsilon) * x + graph.propagate(x, jnp.where(graph.is_loop, 0, graph.weights))
        hidden = nn.relu(nn.Dense(x.shape[-1], dtype=x.dtype, name="hidden")(total))
        return nn.Dense(x.shape[-1], dtype=x.dtype, name="out")(hidden)
