"""The graph that a `MessagePassing` operator is given."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Float32, Shaped

from jaxsocial.graph.band import inverse_sqrt
from jaxsocial.graph.edge_layout import EdgeLayout
from jaxsocial.graph.windows import zero_outside

Aggregation = Literal["sum", "mean", "max", "min", "softmax"]
NodeValues = Shaped[Array, "..."]  # [frames, slots, *features]
EdgeValues = Shaped[Array, "..."]  # [frames, people, columns, *features]

# These mark the traced program of an operator, which shows how far it looks.
SCOPE = "jaxsocial_graph"  # of the operations in a method, which combine frames only by sending
SENT = "jaxsocial_sent"  # the name of values that are about to cross an edge
POOLED = "jaxsocial_pooled"  # the name of values that depend on the whole window
KEPT = "jaxsocial_kept"  # the name of values that a backward pass does not compute again


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Graph:
    """Moves values between the nodes of a window and their edges.

    An array of nodes begins with the axes of `mask`, and an array of edges with those of
    `edge_mask`. Any axes of features may follow. How the leading axes are arranged varies, so an
    operator treats each node and each edge alike, and combines them only through these methods.

    Attributes:
        mask: which slots hold a node.
        weights: each edge's weight, and 0 where there is no edge.
        edge_features: how each edge's sender stands to its receiver.
    """

    mask: Array  # [frames, slots]
    weights: Array  # [frames, people, columns], in float32
    edge_features: Array  # [frames, people, columns, features]
    layout: EdgeLayout = field(metadata={"static": True})

    @property
    def edge_mask(self) -> Bool[Array, "frames people columns"]:
        """Which entries of an array of edges are edges. Only those count in any method."""
        return self.weights != 0

    @property
    @jax.named_scope(SCOPE)
    def is_loop(self) -> Bool[Array, "frames people columns"]:
        """Which edges lead from a node to itself."""
        node = jnp.arange(1, self.mask.size + 1).reshape(self.mask.shape)
        return self.edge_mask & (self.layout.receivers(node) == self.layout.senders(node))

    @property
    def degree(self) -> Float32[Array, "frames slots"]:
        """The number of edges that lead to each node, with its self-loop."""
        return self.aggregate(jnp.ones(self.weights.shape), "sum")

    @jax.named_scope(SCOPE)
    def receivers(self, x: NodeValues) -> EdgeValues:
        """Returns, for each edge, the value of the node that it leads to."""
        return self.layout.receivers(self._nodes(x, "receivers"))

    @jax.named_scope(SCOPE)
    def senders(self, x: NodeValues) -> EdgeValues:
        """Returns, for each edge, the value of the node that it comes from."""
        return self.layout.senders(checkpoint_name(self._nodes(x, "senders"), SENT))

    @jax.named_scope(SCOPE)
    def aggregate(self, messages: EdgeValues, how: Aggregation = "sum") -> NodeValues:
        """Combines the messages that each node receives. A node without edges gets zeros.

        Every edge counts alike, whatever its weight. "softmax" is sum_j softmax_j(m_ij) m_ij, for
        each feature by itself.
        """
        messages = self._edges(messages, "aggregate")
        if how == "sum":
            return self.layout.sum(messages)
        if how == "mean":
            scale = 1 / jnp.maximum(self.degree, 1)
            return self.layout.sum(messages) * _like(scale, messages, messages.ndim - 1)
        if how == "max":
            return self._max(messages)
        if how == "min":
            return -self._max(-messages)
        if how == "softmax":
            return self.layout.sum(self.softmax(messages) * messages)
        raise ValueError(f"aggregate takes one of {', '.join(get_args(Aggregation))}, not {how!r}.")

    @jax.named_scope(SCOPE)
    def softmax(self, scores: EdgeValues) -> EdgeValues:
        """Returns weights that sum to 1 over each node's incoming edges, for each feature."""
        scores = self._edges(scores, "softmax")
        wide = scores.astype(jnp.float32)
        peaks = self.layout.receivers(_peak(self.layout, wide, self.edge_mask))
        shifted = zero_outside(self.edge_mask, wide - peaks)
        weights = zero_outside(self.edge_mask, jnp.exp(shifted))
        # The largest score gives 1, so only a node without edges has a smaller total.
        total = self.layout.sum(weights)
        scale = 1 / jnp.where(total > 0, total, 1)
        return (weights * self.layout.receivers(scale)).astype(scores.dtype)

    @jax.named_scope(SCOPE)
    def propagate(self, x: NodeValues, weights: EdgeValues) -> NodeValues:
        """Returns sum_j weights_ij x_j, with a weight for each edge, or for each edge and head.

        Each head weighs its equal part of the features. No message is made for each edge.
        """
        x = _floating(self._nodes(x, "propagate"))
        matrix = lax.collapse(self.layout.to_matrix(self._edges(weights, "propagate")), 3)
        frames, slots, senders, heads = matrix.shape
        if math.prod(x.shape[2:]) % heads:
            raise ValueError(f"graph.propagate cannot divide {x.shape[2:]} among {heads} heads.")
        near = self.layout.near_nodes(checkpoint_name(x, SENT)).reshape(frames, senders, heads, -1)
        if self.layout.backend.platform != "cpu":
            return jnp.einsum("frsh,fshw->frhw", matrix.astype(x.dtype), near).reshape(x.shape)
        # One product for all heads does more work, and saves a CPU the transposes that cost more.
        blocks = matrix.swapaxes(2, 3)[..., None] * jnp.eye(heads)[:, None]
        blocks = blocks.reshape(frames, slots * heads, senders * heads).astype(x.dtype)
        return (blocks @ lax.collapse(near, 1, 3)).reshape(x.shape)

    @jax.named_scope(SCOPE)
    def dot(
        self,
        receivers: Float[Array, "frames slots *heads width"],
        senders: Float[Array, "frames slots *heads width"],
    ) -> Float[Array, "frames people columns *heads"]:
        """Returns, for each edge, the dot product of its receiver's vector and its sender's.

        It equals `(receivers(a) * senders(b)).sum(-1)`, and makes no vector for each edge.
        """
        receivers, senders = (self._nodes(x, "dot") for x in (receivers, senders))
        near = self.layout.near_nodes(checkpoint_name(senders, SENT))
        return self.layout.from_matrix(jnp.einsum("fr...w,fs...w->frs...", receivers, near))

    def normalize(self, weights: EdgeValues) -> EdgeValues:
        """Returns weights_ij / sqrt(d_i d_j), where d sums a node's incoming `weights`."""
        scale = inverse_sqrt(self.aggregate(weights))
        return self.receivers(scale) * weights * self.senders(scale)

    def pool(self, x: NodeValues) -> Float[Array, "*features"]:
        """Returns the mean over all nodes of the window. The operator then gets whole windows."""
        total = _floating(self._nodes(x, "pool")).sum((0, 1))
        return checkpoint_name(total / jnp.maximum(self.mask.sum(), 1).astype(total.dtype), POOLED)

    def _nodes(self, x: NodeValues, method: str) -> NodeValues:
        """Clears the empty slots, where an operator may have divided by a degree of 0."""
        return zero_outside(self.mask, _checked(x, self.mask, method, "node"))

    def _edges(self, values: EdgeValues, method: str) -> EdgeValues:
        values = _floating(_checked(values, self.weights, method, "edge"))
        return zero_outside(self.edge_mask, values)

    def _max(self, messages: EdgeValues) -> NodeValues:
        if self.layout.backend.custom_gradients:
            return _maximum(self.layout, messages, self.edge_mask)
        # The mean of the messages that equal the peak has the maximum's value and gradient.
        peak = _peak(self.layout, messages, self.edge_mask)
        is_peak, ties = _peaks(self.layout, messages, self.edge_mask, peak)
        return self.layout.sum(jnp.where(is_peak, messages, 0)) / ties


def _peak(layout: EdgeLayout, messages: EdgeValues, mask: Array) -> NodeValues:
    """Returns each node's largest message, without a gradient, or 0 if it has none."""
    masked = jnp.where(_like(mask, mask, messages.ndim), lax.stop_gradient(messages), -jnp.inf)
    peak = layout.max(masked)
    return checkpoint_name(jnp.where(peak == -jnp.inf, 0, peak), KEPT)


def _peaks(layout: EdgeLayout, messages: Array, mask: Array, peak: Array) -> tuple[Array, Array]:
    """Returns which messages equal their receiver's `peak`, and how many do, but at least 1."""
    is_peak = zero_outside(mask, messages == layout.receivers(peak)).astype(messages.dtype)
    return is_peak, jnp.maximum(layout.sum(is_peak), 1)


def _maximum_forward(layout: EdgeLayout, messages: Array, mask: Array) -> tuple[Array, Any]:
    peak = _peak(layout, messages, mask)
    return peak, (messages, mask, peak)


def _maximum_backward(layout: EdgeLayout, residuals: Any, d: Array) -> tuple[Array, None]:
    is_peak, ties = _peaks(layout, *residuals)
    return is_peak * layout.receivers(d / ties), None


_maximum = jax.custom_vjp(_peak, nondiff_argnums=(0,))
_maximum.defvjp(_maximum_forward, _maximum_backward)


def _floating(x: Array) -> Array:
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)


def _like(values: Array, other: Array, ndim: int) -> Array:
    """Returns `values` in the type of `other`, with trailing axes of length 1 up to `ndim`."""
    return jnp.expand_dims(values, range(values.ndim, ndim)).astype(other.dtype)


def _checked(values: Array, leading: Array, method: str, each: str) -> Array:
    if values.shape[: leading.ndim] != leading.shape:
        raise ValueError(
            f"graph.{method} needs a value for each {each}, in a shape that begins with "
            f"{leading.shape}, and got {values.shape}."
        )
    return values
