"""Each built-in operator against PyTorch Geometric, with the same weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsocial.core.backend import PORTABLE
from jaxsocial.graph import EDGE_FEATURES, mask_band, person_object_graph
from jaxsocial.operators import OPERATORS
from jaxsocial.operators.adapter import Operator
from jaxsocial.operators.forms import Piece
from tests.graph.reference import dense_of, float32, random_like
from tests.operators.clips import PEOPLE, attrs_of, edge_features_of, random_clip

torch = pytest.importorskip("torch")
pyg = pytest.importorskip("torch_geometric.nn")
WIDTH, FEATURES = 8, len(EDGE_FEATURES)


def linear(name, layer):
    return {f"{name}.{key.replace('kernel', 'weight')}": value.T for key, value in layer.items()}


def gcn(p):
    return pyg.GCNConv(WIDTH, WIDTH, add_self_loops=False, bias=False), linear("lin", p)


def gat(p):
    vectors = {"att_src": p["sender"][None], "att_dst": p["receiver"][None], "bias": p["bias"]}
    return pyg.GATConv(WIDTH, 2, 4, add_self_loops=False), linear("lin", p["project"]) | vectors


def sage(p):
    return pyg.SAGEConv(WIDTH, WIDTH), linear("lin_l", p["neighbours"]) | linear("lin_r", p["own"])


def gin(p):
    first, second = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)
    layer = pyg.GINConv(torch.nn.Sequential(first, torch.nn.ReLU(), second))
    weights = linear("nn.0", p["hidden"]) | linear("nn.2", p["out"])
    return layer, weights | {"eps": p["epsilon"][None]}


def chebyshev(p):
    parts = enumerate(np.split(p["mix"]["kernel"], 4))
    weights = {f"lins.{k}.weight": kernel.T for k, kernel in parts}
    return pyg.ChebConv(WIDTH, WIDTH, K=4), weights | {"bias": p["mix"]["bias"]}


class ProjectedAPPNP(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lin, self.walk = (
            torch.nn.Linear(WIDTH, WIDTH),
            pyg.APPNP(10, 0.1, add_self_loops=False),
        )

    def forward(self, x, *edges):
        return self.walk(self.lin(x), *edges)


def appnp(p):
    return ProjectedAPPNP(), linear("lin", p["project"])


def transformer(p):
    weights = linear("lin_skip", p["own"])
    for name in ("query", "key", "value"):
        weights |= linear(f"lin_{name}", p[name])
    return pyg.TransformerConv(WIDTH, 2, 4), weights


def gatv2(p):
    layer = pyg.GATv2Conv(WIDTH, 2, 4, add_self_loops=False, edge_dim=FEATURES)
    weights = linear("lin_l", p["sender"]) | linear("lin_r", p["receiver"])
    return layer, weights | linear("lin_edge", p["edge"]) | {
        "att": p["attention"][None],
        "bias": p["bias"],
    }


class EdgeConvWithFeatures(pyg.EdgeConv):
    """Theirs reads no edge features, so its network gets them too."""

    def forward(self, x, edge_index, edge_attr):
        self.edge_attr = edge_attr
        return super().forward(x, edge_index)

    def message(self, x_i, x_j):
        return self.nn(torch.cat([x_i, x_j - x_i, self.edge_attr], -1))


def stacked(p, *names):
    """Returns the layer on concatenated inputs that equals the sum of these layers."""
    kernel = np.concatenate([p[name]["kernel"] for name in names])
    return {"kernel": kernel, "bias": p[names[0]]["bias"]}


def edgeconv(p):
    network = torch.nn.Sequential(torch.nn.Linear(2 * WIDTH + FEATURES, WIDTH), torch.nn.ReLU())
    return EdgeConvWithFeatures(network), linear("nn.0", stacked(p, "centre", "difference", "edge"))


def gated(p):
    p = p | {"none": {"kernel": np.zeros((FEATURES, WIDTH), "f4")}}
    weights = {"lin_skip.weight": p["root"]["kernel"].T, "bias": p["root"]["bias"]}
    for name, edge in (("key", "edge"), ("query", "none"), ("value", "none")):
        weights |= linear(f"lin_{name}", stacked(p, name, edge))
    return pyg.ResGatedGraphConv(WIDTH, WIDTH, edge_dim=FEATURES), weights


def pna(p):
    aggregators, scalers = (
        ["mean", "min", "max", "std"],
        ["identity", "amplification", "attenuation"],
    )
    degrees = torch.tensor([0, 0, 0, 0, 0, 0, 1])  # a histogram with the usual degree, 6
    layer = pyg.PNAConv(WIDTH, WIDTH, aggregators, scalers, degrees, edge_dim=FEATURES)
    # It has a linear layer more before the edges' and after the last one.
    identity = {"kernel": np.eye(WIDTH, dtype="f4"), "bias": np.zeros(WIDTH, "f4")}
    weights = linear("edge_encoder", identity | p["edge"]) | linear("lin", identity)
    weights |= linear("pre_nns.0.0", stacked(p | {"edge": identity}, "receiver", "sender", "edge"))
    buffers = {name: value.numpy() for name, value in layer.named_buffers()}
    return layer, weights | linear("post_nns.0.0", p["mix"]) | buffers


PEERS = [gcn, gat, gatv2, sage, gin, chebyshev, appnp, transformer, edgeconv, gated, pna]


def test_every_operator_has_a_peer():
    assert {peer.__name__ for peer in PEERS} == OPERATORS.keys() - {"identity"}


@pytest.mark.parametrize("peer", PEERS)
def test_values_and_gradients_equal_pytorch_geometrics(peer):
    rng, clip = np.random.default_rng(0), random_clip(frames=3, width=WIDTH)
    mask, band = np.ones_like(clip.mask), clip.band.copy()
    band[1, 2] = 0  # a node without incoming edges
    weighted = peer in (gcn, chebyshev, appnp)
    if not weighted:
        band = np.float32(band > 0)
    if peer is chebyshev:  # whose peer sums degrees by sender
        band = np.float32(person_object_graph(np.ones((3, 1, 2, 2), bool), mask))
    adjacency, attrs = dense_of(band).astype("f4"), attrs_of(clip._replace(mask=mask))
    x, probe = rng.standard_normal((2, *mask.shape, WIDTH), "f4")

    operator = Operator(
        OPERATORS[peer.__name__](**{"order": 3} if peer is chebyshev else {}), WIDTH
    )
    variables = float32(random_like(jax.eval_shape(operator.init, jax.random.key(0))))

    @jax.jit
    def ours(x):
        piece = Piece(mask_band(band, mask), None, mask, attrs, np.ones(3, "f4"))
        form = operator.form.of(jax.tree.map(jnp.asarray, piece), PEOPLE, x.dtype, PORTABLE)
        out, vjp_fn = jax.vjp(lambda x: operator.apply(variables, x, form, is_alone=True).nodes, x)
        return out, *vjp_fn(probe)

    layer, weights = peer(variables["params"])
    layer.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    # These two add a node's own features themselves, and take a graph without loops.
    receivers, senders = np.nonzero(adjacency * (1 - np.eye(mask.size) * (peer in (sage, gin))))
    edges = [np.stack([senders, receivers])]
    if weighted:
        edges.append(adjacency[receivers, senders])
    if peer in (gatv2, edgeconv, gated, pna):
        edges.append(edge_features_of(attrs, adjacency)[receivers, senders].astype("f4"))
    nodes = torch.tensor(x.reshape(-1, WIDTH), requires_grad=True)
    expected = layer(nodes, *map(torch.tensor, edges))
    expected.backward(torch.tensor(probe.reshape(-1, WIDTH)))

    out, gradient = (values.reshape(-1, WIDTH) for values in ours(x))
    np.testing.assert_allclose(out, expected.detach(), atol=5e-5, rtol=1e-4)
    np.testing.assert_allclose(gradient, nodes.grad, atol=5e-5, rtol=1e-4)
