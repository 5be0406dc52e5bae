"""The graph transformer of Shi et al."""

import flax.linen as nn

from jaxsocial.config.fields import setting
from jaxsocial.operators.common import Edges, Features, Mask, attend, split_heads


class Transformer(nn.Module):
    """Computes W x_i + sum_j softmax_j(q_i k_j / sqrt(d)) v_j over the edges, for each head.

    It ignores the weights of edges.
    """

    heads: int = setting(4, low=1)
    hops = 1

    @nn.compact
    def __call__(self, x: Features, adjacency: Edges, mask: Mask) -> Features:
        root, *parts = (
            nn.Dense(x.shape[-1], dtype=x.dtype, name=name)(x)
            for name in ("own", "query", "key", "value")
        )
        query, key, value = (split_heads(part, self.heads) for part in parts)
        return root + attend(query @ key.mT * key.shape[-1] ** -0.5, value, adjacency)
