"""Graph operators: Flax modules on the graph of one window. docs/operators.md is the guide.

They return values before the ReLU. `adapter.py` checks one and turns it into pure functions, with
the help of `forms.py`, `analysis.py` and `interception.py`, and `layers/operator_layers.py` runs
those on pieces of a clip.
"""

import flax.linen as nn

from jaxsocial.operators.appnp import APPNP
from jaxsocial.operators.chebyshev import Chebyshev
from jaxsocial.operators.common import MessagePassing
from jaxsocial.operators.edge_conv import EdgeConv
from jaxsocial.operators.gat import GAT, GATv2
from jaxsocial.operators.gated import Gated
from jaxsocial.operators.gcn import GCN
from jaxsocial.operators.gin import GIN
from jaxsocial.operators.identity import Identity
from jaxsocial.operators.pna import PNA
from jaxsocial.operators.sage import SAGE
from jaxsocial.operators.transformer import Transformer

_CLASSES = (
    GCN,
    GAT,
    GATv2,
    SAGE,
    GIN,
    Chebyshev,
    APPNP,
    Transformer,
    EdgeConv,
    Gated,
    PNA,
    Identity,
)
OPERATORS: dict[str, type[nn.Module]] = {kind.__name__.lower(): kind for kind in _CLASSES}

__all__ = [
    "APPNP",
    "GAT",
    "GCN",
    "GIN",
    "OPERATORS",
    "PNA",
    "SAGE",
    "Chebyshev",
    "EdgeConv",
    "GATv2",
    "Gated",
    "Identity",
    "MessagePassing",
    "Transformer",
]
