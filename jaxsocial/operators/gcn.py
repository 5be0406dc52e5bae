"""The graph convolution of Kipf and Welling, and of MSGRM's equation 3."""

import flax.linen as nn

from jaxsocial.graph import propagate_dense
from jaxsocial.operators.common import Edges, Features, Mask


class GCN(nn.Module):
    """Computes D^-1/2 A D^-1/2 X W."""

    hops = 1

    @nn.compact
    def __call__(self, x: Features, adjacency: Edges, mask: Mask) -> Features:
        kernel = self.param("kernel", nn.initializers.he_normal(), (x.shape[-1], x.shape[-1]))
        return propagate_dense(x @ kernel.astype(x.dtype), adjacency, mask)
