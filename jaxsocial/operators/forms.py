"""The three forms in which an operator can be given a piece of a clip."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import jraph
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Shaped

from jaxsocial.core.backend import Backend
from jaxsocial.graph.band import Band, band_to_dense, reach_of
from jaxsocial.graph.edge_features import edge_features
from jaxsocial.graph.edge_layout import EdgeLayout
from jaxsocial.graph.message_passing import Graph
from jaxsocial.graph.sparse import to_graphs_tuple
from jaxsocial.graph.windows import zero_outside
from jaxsocial.operators.common import NodeAttrs, Nodes


class Piece(NamedTuple):
    """Some frames of a clip with their subgraph. Empty slots have zeros and no edges."""

    band: Band  # for a dense adjacency, of one frame that has all the nodes
    built_features: Float[Array, "*band features"] | None  # the builder's own, for each edge
    mask: Bool[Array, "frames slots"]
    attrs: NodeAttrs
    weight: Float[Array, " frames"]  # of each frame's outputs; 0 where a frame is only read


class Form(struct.PyTreeNode):
    """A piece, arranged as an operator takes it. As a pytree, it may be stacked with others.

    Attributes:
        slot_mask: the piece's `mask`.
        frame_weights: the piece's `weight`.
        optional: the arguments that an operator may ask for: node attributes and `edge_features`.
        node_weights: how much each node counts in statistics and losses. Empty slots have 0.
        edge_weights: the same for each edge. It is its receiver's weight.
    """

    slot_mask: Array  # [frames, slots]
    frame_weights: Array  # [frames]
    optional: dict[str, Array]
    node_weights: Array  # [*nodes]
    edge_weights: Array  # [*edges]

    @classmethod
    def of(cls, piece: Piece, people: int | None, dtype: DTypeLike, backend: Backend) -> Self:
        """Arranges a piece. `people` is given if its graph lies within the person-object graph."""
        raise NotImplementedError

    def arguments(self, x: Nodes) -> tuple[Any, ...]:
        """Returns the operator's required arguments."""
        raise NotImplementedError

    def restore(self, out: Any, x: Nodes) -> Nodes:
        """Returns the output in the shape of `x`, with zeros for the nodes that do not count."""
        shape = (*self.node_weights.shape, x.shape[-1])
        if getattr(out, "shape", None) != shape:
            got = getattr(out, "shape", type(out).__name__)
            raise ValueError(f"it must return its input's [nodes, width], {shape}, and gave {got}.")
        return self._in_order(zero_outside(self.node_weights > 0, out)).reshape(x.shape)

    def within_frames(self, edges: Array, slots: int) -> Float[Array, "frames slots slots"]:
        """Returns, from a value for each edge, those of the edges inside each frame."""
        blocks = self._blocks(jnp.where(self.edge_weights > 0, edges, 0))
        frames = blocks.shape[1] // slots
        blocks = blocks.reshape(len(blocks), frames, slots, frames, slots)
        return jnp.einsum("bfifj->bfij", blocks).reshape(-1, slots, slots)

    def _in_order(self, nodes: Array) -> Array:
        return nodes

    def _blocks(self, edges: Array) -> Float[Array, "blocks nodes nodes"]:
        """Returns the adjacencies of runs of whole frames."""
        raise NotImplementedError


class EdgeForm(Form):
    """`(x, graph)`, for `MessagePassing`."""

    graph: Graph

    @classmethod
    def of(cls, piece: Piece, people: int | None, dtype: DTypeLike, backend: Backend) -> Self:
        leading = piece.band.shape[:2]
        layout = EdgeLayout(leading[1], people or leading[1], reach_of(piece.band), backend)
        mask, attrs, counted = _regrouped(piece, leading)
        weights = layout.from_band(piece.band)
        receivers, senders = (
            jax.tree.map(end, attrs) for end in (layout.receivers, layout.senders)
        )
        built = None if piece.built_features is None else layout.from_band(piece.built_features)
        features = _joined(edge_features(receivers, senders, weights), built, dtype)
        edge_weights = layout.receivers(counted) * (weights != 0)
        graph = Graph(mask, weights, features, layout)
        return cls(piece.mask, piece.weight, attrs, counted, edge_weights, graph)

    def arguments(self, x: Nodes) -> tuple[Any, ...]:
        return x.reshape(*self.graph.mask.shape, -1), self.graph

    def _blocks(self, edges: Array) -> Float[Array, "blocks nodes nodes"]:
        return self.graph.layout.to_matrix(edges)[..., : self.graph.layout.slots]


class DenseForm(Form):
    """`(x, adjacency, mask)`."""

    adjacency: Array  # [nodes, nodes]
    mask: Array  # [nodes]

    @classmethod
    def of(cls, piece: Piece, people: int | None, dtype: DTypeLike, backend: Backend) -> Self:
        adjacency, (mask, attrs, counted) = band_to_dense(piece.band), _regrouped(piece, (-1,))
        receivers = jax.tree.map(lambda values: values[:, None], attrs)
        senders = jax.tree.map(lambda values: values[None], attrs)
        features = _joined(edge_features(receivers, senders, adjacency), _dense_built(piece), dtype)
        edge_weights = counted[:, None] * (adjacency != 0)
        optional = attrs | {"edge_features": features}
        return cls(piece.mask, piece.weight, optional, counted, edge_weights, adjacency, mask)

    def arguments(self, x: Nodes) -> tuple[Any, ...]:
        return lax.collapse(x, 0, 2), self.adjacency, self.mask

    def _blocks(self, edges: Array) -> Float[Array, "blocks nodes nodes"]:
        return edges[None]


class JraphForm(Form):
    """`(graph)`, a `GraphsTuple`. Empty slots lie in its padding graph, as jraph's masks expect."""

    graph: jraph.GraphsTuple
    order: Array  # [nodes + 1]: the slot of each of the graph's nodes

    @classmethod
    def of(cls, piece: Piece, people: int | None, dtype: DTypeLike, backend: Backend) -> Self:
        adjacency, (mask, attrs, counted) = band_to_dense(piece.band), _regrouped(piece, (-1,))
        bandwidth = (reach_of(piece.band) + 1) * piece.band.shape[-1] - 1
        graph = to_graphs_tuple(counted[:, None], adjacency, mask, bandwidth=bandwidth)
        built = _dense_built(piece)
        built = None if built is None else _take(built, (graph.receivers, graph.senders))
        receivers, senders = (_take(attrs, end) for end in (graph.receivers, graph.senders))
        features = _joined(edge_features(receivers, senders, graph.edges[:, 0]), built, dtype)
        edge_weights = _take(counted, graph.receivers)

        order = jnp.argsort(~jnp.append(mask, False), stable=True)
        position = jnp.argsort(order)
        graph = graph._replace(
            nodes=None,
            senders=position[graph.senders],
            receivers=position[graph.receivers],
            n_node=jnp.stack([mask.sum(), len(order) - mask.sum()]),
        )
        optional = _take(attrs, order) | {"edge_features": features}
        return cls(
            piece.mask, piece.weight, optional, _take(counted, order), edge_weights, graph, order
        )

    def arguments(self, x: Nodes) -> tuple[Any, ...]:
        return (self.graph._replace(nodes=_take(lax.collapse(x, 0, 2), self.order)),)

    def restore(self, out: Any, x: Nodes) -> Nodes:
        return super().restore(out.nodes if isinstance(out, jraph.GraphsTuple) else out, x)

    def _in_order(self, nodes: Array) -> Array:
        return nodes[jnp.argsort(self.order)[:-1]]

    def _blocks(self, edges: Array) -> Float[Array, "blocks nodes nodes"]:
        ends = self.order[self.graph.receivers], self.order[self.graph.senders]
        return jnp.zeros((len(self.order) - 1,) * 2).at[ends].set(edges, mode="drop")[None]


def _regrouped(piece: Piece, leading: tuple[int, ...]) -> tuple[Array, NodeAttrs, Array]:
    """Returns the nodes' mask, attributes and weights, with `leading` for frames and slots."""
    nodes = piece.mask, piece.attrs, piece.mask * piece.weight[:, None]
    return jax.tree.map(lambda values: values.reshape(*leading, *values.shape[2:]), nodes)


def _dense_built(piece: Piece) -> Float[Array, "nodes nodes features"] | None:
    if piece.built_features is None:
        return None
    return jax.vmap(band_to_dense, -1, -1)(piece.built_features)


def _joined(geometry: Array, built: Array | None, dtype: DTypeLike) -> Float[Array, "*edges _"]:
    if built is None:
        return geometry.astype(dtype)
    built = zero_outside(geometry[..., -1] != 0, built)  # the last feature is the edge's weight
    return jnp.concatenate([geometry, built], axis=-1).astype(dtype)


def _take(tree: Any, index: Any) -> Any:
    """Indexes the leading axes of each array. The padding node, past the end, has zeros."""

    def take(values: Shaped[Array, "..."]) -> Array:
        return values.at[index].get(mode="fill", fill_value=0)

    return jax.tree.map(take, tree)
