"""Graph attention, after Velickovic et al."""

import flax.linen as nn

from jaxsocial.config.fields import setting
from jaxsocial.operators.common import Edges, Features, Mask, attend, split_heads


class GAT(nn.Module):
    """Computes sum_j softmax_j(LeakyReLU(a W x_i + a' W x_j)) W x_j + b for each head.

    It ignores the weights of edges.
    """

    heads: int = setting(4, low=1)
    slope: float = 0.2
    hops = 1

    @nn.compact
    def __call__(self, x: Features, adjacency: Edges, mask: Mask) -> Features:
        width = x.shape[-1]
        projected = nn.Dense(width, use_bias=False, dtype=x.dtype, name="project")(x)
        values = split_heads(projected, self.heads)
        init, shape = nn.initializers.glorot_uniform(), (self.heads, width // self.heads)
        receiver, sender = (
            (values * self.param(name, init, shape)[:, None]).sum(-1)
            for name in ("receiver", "sender")
        )
        scores = nn.leaky_relu(receiver[:, :, None] + sender[:, None, :], self.slope)
        bias = self.param("bias", nn.initializers.zeros, (width,))
        return attend(scores, values, adjacency) + bias.astype(x.dtype)
