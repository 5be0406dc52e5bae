"""The graph isomorphism network of Xu et al."""

import flax.linen as nn

from jaxsocial.operators.common import Edges, Features, Mask, without_loops


class GIN(nn.Module):
    """Computes MLP((1 + epsilon) x_i + sum_j A_ij x_j) over j != i, and learns epsilon."""

    hops = 1

    @nn.compact
    def __call__(self, x: Features, adjacency: Edges, mask: Mask) -> Features:
        epsilon = self.param("epsilon", nn.initializers.zeros, ())
        total = (1 + epsilon) * x + without_loops(adjacency).astype(x.dtype) @ x
        hidden = nn.relu(nn.Dense(x.shape[-1], dtype=x.dtype, name="hidden")(total))
        return nn.Dense(x.shape[-1], dtype=x.dtype, name="out")(hidden)
