"""The control: no weights and no messages."""

from jaxsocial.graph import Graph
from jaxsocial.operators.common import MessagePassing, Nodes


class Identity(MessagePassing):
    """Returns its input, which shows what a model scores without a graph."""

    def __call__(self, x: Nodes, graph: Graph) -> Nodes:
        return x
