from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsocial import graph
from tests.graph.reference import largest_array
from tests.models import msir_reference as reference

PEOPLE = 7


def frames(seed=0):
    """With 0 to 7 people in scattered slots, and NaN in the others."""
    rng = np.random.default_rng(seed)
    mask = rng.permuted(np.tri(PEOPLE + 1, PEOPLE, -1, bool), axis=1)
    between = rng.uniform(0.1, 1, (len(mask), PEOPLE, PEOPLE))
    between *= rng.random(between.shape) < 0.7
    x = np.where(mask[..., None], rng.normal(size=(*mask.shape, 3)), np.nan)
    return x, np.where(mask[..., None] & mask[:, None], between, np.nan), mask


@pytest.mark.parametrize("size, dilation", [(3, 1), (3, 2), (9, 1)])
def test_division_equals_a_sort(size, dilation):
    _, likeness, mask = frames()
    divide = jax.jit(partial(graph.divide_sub_groups, size=size, dilation=dilation))
    for members, scores, filled in zip(
        np.asarray(divide(likeness, mask)), likeness, mask, strict=True
    ):
        slots, expected = np.flatnonzero(filled), np.full((PEOPLE, size), -1)
        for a, group in enumerate(reference.divide(scores[np.ix_(slots, slots)], size, dilation)):
            expected[slots[a], : len(group)] = slots[group]
        np.testing.assert_array_equal(members, expected)


@pytest.mark.parametrize("pool_first", [False, True])
def test_the_gcn_equals_a_loop_over_pairs_also_for_directed_relations(pool_first):
    x, relations, mask = frames()

    @jax.jit
    def gcn(x, relations):
        members = graph.divide_sub_groups(relations, jnp.asarray(mask), 3)
        return graph.sub_group_gcn(x, relations, members, pool_first=pool_first)

    for ours, features, between, filled in zip(gcn(x, relations), x, relations, mask, strict=True):
        between, expected = between[np.ix_(filled, filled)], np.zeros_like(features)
        groups = reference.divide(between, 3)
        expected[filled] = reference.heard_by_centres(
            features[filled], between, groups, True, pool_first
        )
        np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize("pool_first", [False, True])
def test_no_array_holds_the_states_of_all_pairs(pool_first):
    people, size, width = 12, 5, 256

    def total(x, relations):
        members = graph.divide_sub_groups(relations, jnp.ones(people, bool), size)
        return graph.sub_group_gcn(x, relations, members, pool_first=pool_first).sum()

    trace = jax.make_jaxpr(jax.grad(total, (0, 1)))(np.ones((people, width)), np.eye(people))
    assert largest_array(trace.jaxpr) <= people * size * width
