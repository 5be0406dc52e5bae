"""The spectral convolution of Defferrard et al."""

import flax.linen as nn
import jax.numpy as jnp

from jaxsocial.config.fields import setting
from jaxsocial.graph import normalize
from jaxsocial.operators.common import Edges, Features, Mask, without_loops


class Chebyshev(nn.Module):
    """Computes sum_k T_k(L) X W_k + b for k = 0 .. order.

    L = -D^-1/2 A D^-1/2, without self-loops, is the Laplacian scaled for a largest eigenvalue of 2.
    """

    order: int = setting(2, low=1, high=64)

    @property
    def hops(self) -> int:
        """Each order looks one edge further."""
        return self.order

    @nn.compact
    def __call__(self, x: Features, adjacency: Edges, mask: Mask) -> Features:
        laplacian = -normalize(without_loops(adjacency), mask).astype(x.dtype)
        terms = [x, laplacian @ x]
        for _ in range(self.order - 1):
            terms.append(2 * (laplacian @ terms[-1]) - terms[-2])
        return nn.Dense(x.shape[-1], dtype=x.dtype, name="mix")(jnp.concatenate(terms, axis=-1))
