"""The edge convolution of Wang et al., with edge features."""

import flax.linen as nn

from jaxsocial.graph import Graph
from jaxsocial.graph.message_passing import Aggregation
from jaxsocial.operators.common import MessagePassing, Nodes


class EdgeConv(MessagePassing):
    """Computes max_j ReLU(W x_i + W' (x_j - x_i) + U e_ij + b), or another aggregation."""

    aggregation: Aggregation = "max"

    @nn.compact
    def __call__(self, x: Nodes, graph: Graph) -> Nodes:
        width = x.shape[-1]
        centre = nn.Dense(width, dtype=x.dtype, name="centre")(x)
        difference = nn.Dense(width, use_bias=False, dtype=x.dtype, name="difference")(x)
        edge = nn.Dense(width, use_bias=False, dtype=x.dtype, name="edge")(graph.edge_features)
        messages = graph.receivers(centre - difference) + graph.senders(difference) + edge
        return graph.aggregate(nn.relu(messages), self.aggregation)
