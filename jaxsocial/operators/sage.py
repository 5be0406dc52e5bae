"""GraphSAGE with the mean, after Hamilton et al."""

import flax.linen as nn
import jax.numpy as jnp

from jaxsocial.operators.common import Edges, Features, Mask, without_loops


class SAGE(nn.Module):
    """Computes W x_i + W' mean_j x_j + b, where the mean over j != i is weighted by the edges."""

    hops = 1

    @nn.compact
    def __call__(self, x: Features, adjacency: Edges, mask: Mask) -> Features:
        others = without_loops(adjacency)
        degree = others.sum(-1, keepdims=True)
        mean = (others / jnp.where(degree > 0, degree, 1)).astype(x.dtype) @ x
        root = nn.Dense(x.shape[-1], use_bias=False, dtype=x.dtype, name="own")(x)
        return root + nn.Dense(x.shape[-1], dtype=x.dtype, name="neighbours")(mean)
