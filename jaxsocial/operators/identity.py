"""The control: no weights and no messages."""

import flax.linen as nn

from jaxsocial.operators.edges import Edges, Features, Mask


class Identity(nn.Module):
    hops = 0

    def __call__(self, x: Features, adjacency: Edges, mask: Mask) -> Features:
        return x
