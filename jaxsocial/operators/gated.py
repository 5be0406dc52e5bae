"""The residual gated graph convolution of Bresson and Laurent, with edge features in its gates."""

import flax.linen as nn

from jaxsocial.graph import Graph
from jaxsocial.graph.message_passing import Aggregation
from jaxsocial.operators.common import MessagePassing, Nodes


class Gated(MessagePassing):
    """Computes W x_i + sum_j sigmoid(K x_i + Q x_j + U e_ij) * V x_j, with biases."""

    aggregation: Aggregation = "sum"

    @nn.compact
    def __call__(self, x: Nodes, graph: Graph) -> Nodes:
        width = x.shape[-1]
        root, key, query, value = (
            nn.Dense(width, dtype=x.dtype, name=name)(x)
            for name in ("root", "key", "query", "value")
        )
        edge = nn.Dense(width, use_bias=False, dtype=x.dtype, name="edge")(graph.edge_features)
        gates = nn.sigmoid(graph.receivers(key) + graph.senders(query) + edge)
        self.sow("edges", "gates", gates)
        return root + graph.aggregate(gates * graph.senders(value), self.aggregation)
