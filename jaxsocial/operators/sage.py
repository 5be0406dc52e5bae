"""GraphSAGE with the mean, after Hamilton et al."""

import flax.linen as nn
import jax.numpy as jnp

from jaxsocial.operators.edges import Edges, Features, Mask, without_loops


class SAGE(nn.Module):
    """W x_i + W' mean_j x_j + b, where the mean is weighted, over the other neighbours."""

    hops = 1

    @nn.compact
    def __call__(self, x: Features, adjacency: Edges, mask: Mask) -> Features:
        others = without_loops(adjacency)
        degree = others.sum(-1, keepdims=True)
        mean = (others / jnp.where(degree > 0, degree, 1)).astype(x.dtype) @ x
        own = nn.Dense(x.shape[-1], use_bias=False, dtype=x.dtype, name="own")(x)
        return own + nn.Dense(x.shape[-1], dtype=x.dtype, name="neighbours")(mean)
