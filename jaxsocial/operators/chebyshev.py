"""The spectral convolution of Defferrard et al."""

import flax.linen as nn
import jax.numpy as jnp

from jaxsocial.config.fields import setting
from jaxsocial.graph import Graph
from jaxsocial.operators.common import MessagePassing, Nodes


class Chebyshev(MessagePassing):
    """Computes sum_k T_k(L) X W_k + b for k = 0 .. order.

    L = -D^-1/2 A D^-1/2, without self-loops, is the Laplacian scaled for a largest eigenvalue of 2.
    """

    order: int = setting(2, low=1, high=64)

    @nn.compact
    def __call__(self, x: Nodes, graph: Graph) -> Nodes:
        laplacian = -graph.normalize(jnp.where(graph.is_loop, 0, graph.weights))
        terms = [x, graph.propagate(x, laplacian)]
        for _ in range(self.order - 1):
            terms.append(2 * graph.propagate(terms[-1], laplacian) - terms[-2])
        return nn.Dense(x.shape[-1], dtype=x.dtype, name="mix")(jnp.concatenate(terms, axis=-1))
