"""Propagation by personalised PageRank, after Gasteiger et al."""

import flax.linen as nn

from jaxsocial.config.fields import setting
from jaxsocial.graph import normalize
from jaxsocial.operators.common import Edges, Features, Mask


class APPNP(nn.Module):
    """Repeats Z = (1 - alpha) D^-1/2 A D^-1/2 Z + alpha H, `steps` times, from Z = H = X W + b."""

    steps: int = setting(10, low=1, high=64)
    alpha: float = setting(0.1, low=0, high=1)

    @property
    def hops(self) -> int:
        """Each step looks one edge further."""
        return self.steps

    @nn.compact
    def __call__(self, x: Features, adjacency: Edges, mask: Mask) -> Features:
        walk = ((1 - self.alpha) * normalize(adjacency, mask)).astype(x.dtype)
        z = start = nn.Dense(x.shape[-1], dtype=x.dtype, name="project")(x)
        for _ in range(self.steps):
            z = walk @ z + self.alpha * start
        return z
