"""The graph transformer of Shi et al."""

import flax.linen as nn

from jaxsocial.config.fields import setting
from jaxsocial.operators.edges import Edges, Features, Mask, attend, split_heads


class Transformer(nn.Module):
    """W x_i + sum_j softmax_j(q_i k_j / sqrt(d)) v_j over edges, by head. Edges weigh alike."""

    heads: int = setting(4, low=1)
    hops = 1

    @nn.compact
    def __call__(self, x: Features, adjacency: Edges, mask: Mask) -> Features:
        own, *parts = (
            nn.Dense(x.shape[-1], dtype=x.dtype, name=name)(x)
            for name in ("own", "query", "key", "value")
        )
        query, key, value = (split_heads(part, self.heads) for part in parts)
        return own + attend(query @ key.mT * key.shape[-1] ** -0.5, value, adjacency)
