"""The control: no weights and no messages."""

import flax.linen as nn

from jaxsocial.operators.common import Edges, Features, Mask


class Identity(nn.Module):
    """Returns its input, which shows what a model scores without a graph."""

    hops = 0

    def __call__(self, x: Features, adjacency: Edges, mask: Mask) -> Features:
        return x
