"""Principal neighbourhood aggregation, after Corso et al."""

import math

import flax.linen as nn
import jax.numpy as jnp

from jaxsocial.config.fields import setting
from jaxsocial.graph import Graph
from jaxsocial.operators.common import MessagePassing, Nodes

MIN_VARIANCE = 1e-5  # below it, a deviation counts as 0, and has no gradient


class PNA(MessagePassing):
    """Mixes x_i with the mean, minimum, maximum and deviation of W x_i + W' x_j + U e_ij + b.

    Each of the four comes as it is, times s, and over s, where s = log(degree_i + 1) is in units of
    log(`usual_degree` + 1).
    """

    usual_degree: float = setting(6.0, low=1)

    @nn.compact
    def __call__(self, x: Nodes, graph: Graph) -> Nodes:
        width = x.shape[-1]
        receiver = nn.Dense(width, dtype=x.dtype, name="receiver")(x)
        sender = nn.Dense(width, use_bias=False, dtype=x.dtype, name="sender")(x)
        edge = nn.Dense(width, use_bias=False, dtype=x.dtype, name="edge")(graph.edge_features)
        messages = graph.receivers(receiver) + graph.senders(sender) + edge

        mean, low, high = (graph.aggregate(messages, how) for how in ("mean", "min", "max"))
        variance = graph.aggregate(jnp.square(messages - graph.receivers(mean)), "mean")
        deviation = jnp.sqrt(jnp.maximum(variance, MIN_VARIANCE)) * (variance > MIN_VARIANCE)
        summary = jnp.concatenate([mean, low, high, deviation], axis=-1)

        scale = jnp.log1p(jnp.maximum(graph.degree, 1)) / math.log1p(self.usual_degree)
        scale = scale[..., None].astype(x.dtype)
        parts = jnp.concatenate([x, summary, summary * scale, summary / scale], axis=-1)
        return nn.Dense(width, dtype=x.dtype, name="mix")(parts)
