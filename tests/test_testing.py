import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
import pytest

from jaxsocial.errors import UserError
from jaxsocial.operators import GCN, OPERATORS, MessagePassing
from jaxsocial.testing import CHECKS, check_operator

pytestmark = pytest.mark.usefixtures("quick_compilation")

UNTIMED = CHECKS[:-1]


@pytest.mark.parametrize("name", OPERATORS)
def test_built_in_operators_pass(name):
    # Each check compiles a program, and three operators use all that the others do.
    checks = UNTIMED if name in ("gcn", "gatv2", "pna") else ("padding", "order", "empty")
    report = check_operator(name, width=8, checks=checks)
    assert report and tuple(report.findings) == checks


class WithGlobals(nn.Module):
    def __call__(self, graph, frame):
        is_real = jraph.get_node_padding_mask(graph)[:, None]
        mean = (graph.nodes * is_real).sum(0) / jnp.maximum(graph.n_node[0], 1)
        return graph._replace(nodes=graph.nodes + mean * jnp.cos(frame)[:, None])


def test_a_jraph_operator_passes_and_is_timed():
    report = check_operator(WithGlobals, width=4)
    assert re.search(r"speed +ok +[\d.]+ ms .* [\d.]+ times gcn's", str(report))


def through_the_host(x):
    return jax.pure_callback(abs, jax.ShapeDtypeStruct(x.shape, x.dtype), jax.lax.stop_gradient(x))


BROKEN = {
    "jit": lambda x, adjacency: x if adjacency.sum() > 0 else -x,
    "padding": lambda x, adjacency: x / len(x),
    "order": lambda x, adjacency: jnp.tril(adjacency) @ x,
    "empty": lambda x, adjacency: jnp.sqrt(jnp.square(x).sum(-1, keepdims=True)) * x,
    "hops": lambda x, adjacency: adjacency @ adjacency @ x,
    "vmap": lambda x, adjacency: x + through_the_host(adjacency) @ x,
    "bf16": lambda x, adjacency: jnp.log(jnp.exp(x / 100)) * 100,
}


@pytest.mark.parametrize("fault", BROKEN)
def test_each_fault_fails_its_own_check_alone(fault):
    class Broken(nn.Module):
        hops = 1

        def __call__(self, x, adjacency, mask):
            return BROKEN[fault](x, adjacency)

    report = check_operator(Broken(), width=8, checks=UNTIMED, strict=False)
    assert not report and report.failed == (fault,)


def by_hand(module, x, graph, train):
    """Right on a dense adjacency, where a row of edges is a receiver's."""
    rows = (graph.senders(x) * graph.edge_mask[..., None]).sum(-2)
    return x.at[:, : rows.shape[1]].add(rows.astype(x.dtype))


def fixed_draws(module, x, graph, train):
    return x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape[-1:]) if train else x


def mean_with_padding(module, x, graph, train):
    module.sow("losses", "size", jnp.square(x).mean())
    return x


def log_of_no_edge(module, x, graph, train):
    module.sow("losses", "spread", jnp.log(graph.mask.sum() - 100.0))
    return x


def entropy(module, x, graph, train):
    attention = graph.softmax(nn.Dense(1)(graph.edge_features))[..., 0]
    module.sow("losses", "entropy", -attention * jnp.log(attention))
    return x


BROKEN_ON_EDGES = [
    ("sown", entropy),
    ("jit", lambda module, x, graph, train: nn.Dropout(0.5, deterministic=train)(x)),
    ("jit", lambda module, x, graph, train: nn.BatchNorm(use_running_average=False)(x)),
    ("jit", lambda module, x, graph, train: graph.aggregate(x)),
    ("padding", lambda module, x, graph, train: x - x.mean((0, 1))),
    (
        "empty",
        lambda module, x, graph, train: graph.aggregate(graph.senders(x)) / graph.degree[..., None],
    ),
    ("band", by_hand),
    ("train", fixed_draws),
    ("sown", mean_with_padding),
    ("sown", log_of_no_edge),
]


@pytest.mark.parametrize("check, function", BROKEN_ON_EDGES)
def test_each_fault_of_message_passing_fails_its_check(check, function):
    class Broken(MessagePassing):
        @nn.compact
        def __call__(self, x, graph, train):
            return function(self, x, graph, train)

    assert check_operator(Broken, width=8, checks=[check], strict=False).failed == (check,)


def test_an_operator_with_all_of_flax_passes():
    class Everything(MessagePassing):
        @nn.compact
        def __call__(self, x, graph, train):
            weights = graph.softmax(nn.Dense(1)(graph.edge_features))[..., 0]
            self.sow("edges", "attention", weights)
            self.sow("losses", "sharpness", jnp.square(weights))
            x = nn.BatchNorm(use_running_average=not train)(graph.propagate(x, weights))
            return nn.Dropout(0.5, deterministic=not train)(x) + graph.pool(x)

    report = check_operator(Everything, width=8, checks=UNTIMED)
    assert "follow the example's seed" in report.findings["train"]
    assert report.findings["sown"].startswith("1 loss")


def test_a_weight_that_starts_at_zero_hides_nothing():
    class Gated(nn.Module):
        @nn.compact
        def __call__(self, x, adjacency, mask):
            return x + self.param("gate", nn.initializers.zeros, ()) * x.mean(0)

    with pytest.raises(AssertionError, match=r"padding +FAIL"):
        check_operator(Gated, checks=["padding"])


def test_reading_far_edges_breaks_the_declared_hops():
    class ByAllEdges(nn.Module):
        hops = 1

        def __call__(self, x, adjacency, mask):
            return x / (1 + adjacency.sum())

    assert check_operator(ByAllEdges, checks=["hops"], strict=False).failed == ("hops",)


def test_an_unknown_check_is_refused():
    with pytest.raises(UserError, match="Did you mean 'padding'"):
        check_operator(GCN, checks=["pading"])
