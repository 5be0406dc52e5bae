"""Propagation by personalised PageRank, after Gasteiger et al."""

import flax.linen as nn

from jaxsocial.config.fields import setting
from jaxsocial.graph import Graph
from jaxsocial.operators.common import MessagePassing, Nodes


class APPNP(MessagePassing):
    """Repeats Z = (1 - alpha) D^-1/2 A D^-1/2 Z + alpha H, `steps` times, from Z = H = X W + b."""

    steps: int = setting(10, low=1, high=64)
    alpha: float = setting(0.1, low=0, high=1)

    @nn.compact
    def __call__(self, x: Nodes, graph: Graph) -> Nodes:
        walk = (1 - self.alpha) * graph.normalize(graph.weights)
        z = start = nn.Dense(x.shape[-1], dtype=x.dtype, name="project")(x)
        for _ in range(self.steps):
            z = graph.propagate(z, walk) + self.alpha * start
        return z
