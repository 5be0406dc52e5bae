import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
import pytest

from jaxsocial.errors import UserError
from jaxsocial.operators import GCN, OPERATORS
from jaxsocial.testing import CHECKS, check_operator

pytestmark = pytest.mark.usefixtures("quick_compilation")

UNTIMED = CHECKS[:-1]


@pytest.mark.parametrize("name", OPERATORS)
def test_built_in_operators_pass(name):
    report = check_operator(name, width=8, checks=UNTIMED)
    assert report and tuple(report.findings) == UNTIMED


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
