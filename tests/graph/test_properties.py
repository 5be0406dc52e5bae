"""Neither empty slots nor the order of nodes change a graph function's values or derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsocial import graph
from tests.graph.properties import WIDTH, assert_ignores_padding_and_order, quick
from tests.graph.test_propagation import through_dense, through_jraph

SCALES = [graph.Scale(2, 1), graph.Scale(3, 3)]


def shortcut(x, band, mask):
    weights = [[jnp.eye(WIDTH), -jnp.eye(WIDTH)]]
    return graph.multi_scale_gcn(x[None], band[None], mask[None], weights, scales=SCALES)[0]


def windows(x, band, mask):
    return graph.multi_scale([graph.propagate_dense] * 2, x, band, mask, scales=SCALES, hops=1)


def linked_people(x, band, mask):
    distances = graph.cosine_distances(x, reach=1)
    links = graph.link_people(distances, jnp.zeros(mask.shape, int), rule="different", tau=1.0)
    return graph.propagate_band(x, graph.person_object_graph(links, mask), mask)


def sub_groups(x, band, mask, pool_first=False):
    members = graph.divide_sub_groups(-graph.squared_distances(x, mask), mask, 3)
    relations = graph.relation_matrix(graph.cosine_similarities(x, mask), x, mask, threshold=0.3)
    return graph.sub_group_gcn(x, relations, members, pool_first=pool_first)


def pooled_sub_groups(x, band, mask):
    return sub_groups(x, band, mask, pool_first=True)


@pytest.mark.parametrize(
    "function",
    [
        graph.propagate_band,
        through_dense,
        through_jraph,
        shortcut,
        windows,
        linked_people,
        sub_groups,
        pooled_sub_groups,
    ],
)
def test_padding_and_order_change_nothing(function):
    assert_ignores_padding_and_order(function)


def test_cosines_of_a_zero_vector_have_finite_derivatives():
    def total(x):
        similarities = graph.cosine_similarities(x, jnp.ones((2, 2), bool))
        return similarities.sum() + graph.cosine_distances(x, 1).sum()

    x = jnp.array([[[0.0, 0], [1, 2]], [[3, 1], [0, 0]]])
    assert np.isfinite(jax.jit(jax.hessian(total))(x)).all()


@quick
@given(frames=st.integers(1, 50), window=st.integers(1, 60), data=st.data())
def test_windows_cover_every_frame_and_only_the_last_is_short(frames, window, data):
    spans = graph.Scale(window, data.draw(st.integers(1, window))).spans(frames)
    assert set().union(*spans) == set(range(frames))
    assert all(len(span) == window and span.stop < frames for span in spans[:-1])
