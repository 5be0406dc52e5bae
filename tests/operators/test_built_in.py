"""Each built-in operator against PyTorch Geometric, with the same weights."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxsocial.operators import OPERATORS
from tests.graph.reference import float32, random_like

torch = pytest.importorskip("torch")
pyg = pytest.importorskip("torch_geometric.nn")
WIDTH = 8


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


@pytest.mark.parametrize("peer", [gcn, gat, sage, gin, chebyshev, appnp, transformer])
def test_values_and_gradients_equal_pytorch_geometrics(peer):
    rng = np.random.default_rng(0)
    x, probe = rng.standard_normal((2, 9, WIDTH), "f4")
    adjacency = np.float32((rng.random((9, 9)) < 0.3) | np.eye(9, dtype=bool))
    adjacency[4] = 0  # a node without incoming edges
    weighted = peer in (gcn, chebyshev, appnp)
    if weighted:
        adjacency *= rng.uniform(0.5, 2, (9, 9))
    if peer is chebyshev:  # whose peer sums degrees by sender
        adjacency = adjacency + adjacency.T

    module = OPERATORS[peer.__name__](**({"order": 3} if peer is chebyshev else {}))
    graph = jax.device_put({"adjacency": adjacency, "mask": np.ones(9, bool)})
    variables = float32(random_like(jax.eval_shape(module.init, jax.random.key(0), x, **graph)))

    @jax.jit
    def ours(x):
        out, vjp_fn = jax.vjp(partial(module.apply, variables, **graph), x)
        return out, *vjp_fn(probe)

    layer, weights = peer(variables["params"])
    layer.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    # These two add a node's own features themselves, and take a graph without loops.
    receivers, senders = np.nonzero(adjacency * (1 - np.eye(9) * (peer in (sage, gin))))
    edges = [np.stack([senders, receivers])]
    if weighted:
        edges.append(adjacency[receivers, senders])
    nodes = torch.tensor(x, requires_grad=True)
    expected = layer(nodes, *map(torch.tensor, edges))
    expected.backward(torch.tensor(probe))

    out, gradient = ours(x)
    np.testing.assert_allclose(out, expected.detach(), atol=2e-5)
    np.testing.assert_allclose(gradient, nodes.grad, atol=2e-5)
