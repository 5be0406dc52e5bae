"""Conversion to jraph's `GraphsTuple`, and propagation along its edges."""

import jax.numpy as jnp
import jraph
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsocial.graph.band import inverse_sqrt


def to_graphs_tuple(
    x: Float[Array, "nodes width"],
    adjacency: Float[Array, "nodes nodes"],
    mask: Bool[Array, " nodes"],
    *,
    bandwidth: int | None = None,
) -> jraph.GraphsTuple:
    """Returns the graph with its weights as `edges`, followed by a padding graph of one node.

    Shapes must be static, so each pair of nodes at most `bandwidth` apart (by default, every pair)
    has an edge slot. Slots without an edge come last, as loops of weight 0 on the padding node.
    Masked nodes keep their index, with zero features and no edges.

    >>> adjacency = jnp.array([[0.0, 0.5], [0.0, 0.0]])
    >>> graph = to_graphs_tuple(jnp.ones((2, 1)), adjacency, jnp.array([True, True]))
    >>> graph.senders.tolist(), graph.receivers.tolist(), graph.n_edge.tolist()
    ([1, 2, 2, 2], [0, 2, 2, 2], [1, 3])
    """
    nodes = len(x)
    apart = np.abs(np.arange(nodes)[:, None] - np.arange(nodes))
    receivers, senders = np.nonzero(apart <= (nodes if bandwidth is None else bandwidth))
    weights = jnp.where(mask[receivers] & mask[senders], adjacency[receivers, senders], 0)
    order = jnp.argsort(weights == 0, stable=True)
    weights = weights[order]
    is_edge = weights != 0
    return jraph.GraphsTuple(
        nodes=jnp.pad(jnp.where(mask[:, None], x, 0), ((0, 1), (0, 0))),
        edges=weights[:, None],
        senders=jnp.where(is_edge, jnp.asarray(senders)[order], nodes),
        receivers=jnp.where(is_edge, jnp.asarray(receivers)[order], nodes),
        globals=None,
        n_node=jnp.array([nodes, 1]),
        n_edge=jnp.stack([is_edge.sum(), (~is_edge).sum()]),
    )


def propagate_jraph(graph: jraph.GraphsTuple) -> Float[Array, "nodes width"]:
    """Returns D^-1/2 A D^-1/2 X. Unlike `jraph.GraphConvolution`, it honours edge weights.

    >>> x, mask = jnp.array([[1.0], [3.0]]), jnp.array([True, True])
    >>> propagate_jraph(to_graphs_tuple(x, jnp.ones((2, 2)), mask)).round(3).tolist()
    [[2.0], [2.0], [0.0]]
    """
    nodes = len(graph.nodes)
    scale = inverse_sqrt(jraph.segment_sum(graph.edges, graph.receivers, nodes))
    messages = (scale * graph.nodes)[graph.senders] * graph.edges
    return (scale * jraph.segment_sum(messages, graph.receivers, nodes)).astype(graph.nodes.dtype)
