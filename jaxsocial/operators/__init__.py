"""Graph operators: Flax modules on one window's `(x, adjacency, mask)`. See docs/operators.md.

They return values before the ReLU. Empty slots must be finite and without edges, as
`sliding_windows` leaves them.
"""

import flax.linen as nn

from jaxsocial.operators.appnp import APPNP
from jaxsocial.operators.chebyshev import Chebyshev
from jaxsocial.operators.gat import GAT
from jaxsocial.operators.gcn import GCN
from jaxsocial.operators.gin import GIN
from jaxsocial.operators.identity import Identity
from jaxsocial.operators.sage import SAGE
from jaxsocial.operators.transformer import Transformer

OPERATORS: dict[str, type[nn.Module]] = {
    operator.__name__.lower(): operator
    for operator in (GCN, GAT, SAGE, GIN, Chebyshev, APPNP, Transformer, Identity)
}
