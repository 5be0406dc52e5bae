"""The graph transformer of Shi et al."""

import flax.linen as nn

from jaxsocial.config.fields import setting
from jaxsocial.graph import Graph
from jaxsocial.operators.common import MessagePassing, Nodes, split_heads


class Transformer(MessagePassing):
    """Computes W x_i + sum_j softmax_j(q_i k_j / sqrt(d)) v_j over the edges, for each head.

    It ignores the weights and the features of edges.
    """

    heads: int = setting(4, low=1)

    @nn.compact
    def __call__(self, x: Nodes, graph: Graph) -> Nodes:
        root, *parts = (
            nn.Dense(x.shape[-1], dtype=x.dtype, name=name)(x)
            for name in ("own", "query", "key", "value")
        )
        query, key, value = (split_heads(part, self.heads) for part in parts)
        attention = graph.softmax(graph.dot(query, key) * key.shape[-1] ** -0.5)
        self.sow("edges", "attention", attention)
        return root + graph.propagate(value, attention).reshape(x.shape)
