"""Graph attention, after Velickovic et al., and its second version, after Brody et al."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsocial.config.fields import setting
from jaxsocial.graph import Graph
from jaxsocial.operators.common import MessagePassing, Nodes, split_heads


class GAT(MessagePassing):
    """Computes sum_j softmax_j(LeakyReLU(a W x_i + a' W x_j)) W x_j + b for each head.

    It ignores the weights and the features of edges.
    """

    heads: int = setting(4, low=1)
    slope: float = 0.2

    @nn.compact
    def __call__(self, x: Nodes, graph: Graph) -> Nodes:
        projected = nn.Dense(x.shape[-1], use_bias=False, dtype=x.dtype, name="project")(x)
        values = split_heads(projected, self.heads)
        receiver, sender = jnp.split(_scores(self, values, "receiver", "sender"), 2, axis=-1)
        scores = nn.leaky_relu(graph.receivers(receiver) + graph.senders(sender), self.slope)
        return _attend(self, scores, values, graph)


class GATv2(MessagePassing):
    """Computes sum_j softmax_j(a LeakyReLU(W x_i + W' x_j + U e_ij)) W' x_j + b for each head."""

    heads: int = setting(4, low=1)
    slope: float = 0.2

    @nn.compact
    def __call__(self, x: Nodes, graph: Graph) -> Nodes:
        width = x.shape[-1]
        receiver, sender = (
            nn.Dense(width, dtype=x.dtype, name=name)(x) for name in ("receiver", "sender")
        )
        edge = nn.Dense(width, use_bias=False, dtype=x.dtype, name="edge")(graph.edge_features)
        hidden = nn.leaky_relu(graph.receivers(receiver) + graph.senders(sender) + edge, self.slope)
        scores = _scores(self, split_heads(hidden, self.heads), "attention")
        return _attend(self, scores, split_heads(sender, self.heads), graph)


def _scores(
    module: nn.Module, x: Float[Array, "*batch heads part"], *names: str
) -> Float[Array, "*batch names_x_heads"]:
    """Multiplies each head's part by its vector in each named parameter, in a single product."""
    heads, part = x.shape[-2:]
    vectors = [module.param(n, nn.initializers.glorot_uniform(), (heads, part)) for n in names]
    blocks = jnp.concatenate([v[:, :, None] * jnp.eye(heads)[:, None] for v in vectors], axis=-1)
    return x.reshape(*x.shape[:-2], -1) @ blocks.reshape(heads * part, -1).astype(x.dtype)


def _attend(module: nn.Module, scores: Array, values: Array, graph: Graph) -> Nodes:
    attention = graph.softmax(scores)
    module.sow("edges", "attention", attention)
    out = graph.propagate(values, attention).reshape(*values.shape[:-2], -1)
    return out + module.param("bias", nn.initializers.zeros, out.shape[-1:]).astype(out.dtype)
