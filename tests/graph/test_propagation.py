import doctest
import importlib

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest

from jaxsocial import graph
from tests.graph import reference


def through_jraph(x, band, mask):
    nodes = x.reshape(mask.size, -1)
    edges = graph.to_graphs_tuple(nodes, graph.band_to_dense(band), mask.ravel())
    return graph.propagate_jraph(edges)[:-1].reshape(x.shape)


def through_dense(x, band, mask):
    nodes = x.reshape(mask.size, -1)
    return graph.propagate_dense(nodes, graph.band_to_dense(band), mask.ravel()).reshape(x.shape)


@pytest.mark.parametrize("path", [graph.propagate_band, through_dense, through_jraph])
def test_values_and_gradients_equal_the_loop(path):
    x, band, mask = reference.random_graph(frames=6, reach=2)
    probe, edges = reference.random_like(x, seed=1), band != 0

    def loop(x, band):
        adjacency = reference.dense_of(band * edges)
        return reference.in_windows(reference.propagate, x, adjacency, mask, 6, 6)

    def total(x, band):
        out = path(x, band * edges, jnp.asarray(mask))
        return (out * probe).sum(), out

    gradients, out = jax.jit(jax.grad(total, (0, 1), has_aux=True))(*reference.float32((x, band)))
    np.testing.assert_allclose(out, loop(x, band), atol=1e-5)
    reference.assert_gradients(lambda point: (loop(*point) * probe).sum(), (x, band), gradients)


def test_equals_jraphs_graph_convolution():
    rng = np.random.default_rng(0)
    x, upper = rng.normal(size=(7, 3)).astype("f4"), np.triu(rng.random((7, 7)) < 0.4, 1)
    receivers, senders = np.nonzero(upper | upper.T)
    theirs = jraph.GraphsTuple(x, None, receivers, senders, None, np.array([7]), np.array([0]))
    expected = jax.jit(jraph.GraphConvolution(lambda x: x, add_self_edges=True))(theirs).nodes

    adjacency, mask = (upper | upper.T) + np.eye(7, dtype="f4"), np.ones(7, bool)
    ours = jax.jit(graph.to_graphs_tuple)(x, adjacency, mask)
    for out in (
        jax.jit(graph.propagate_dense)(x, adjacency, mask),
        jax.jit(graph.propagate_jraph)(ours)[:-1],
        jax.jit(jraph.GraphConvolution(lambda x: x))(ours).nodes[:-1],
    ):
        np.testing.assert_allclose(out, expected, atol=1e-5)
    assert jax.jit(jraph.get_edge_padding_mask)(ours).sum() == adjacency.sum()


@pytest.mark.parametrize("frames, reach", [(1, 1), (2, 3), (5, 2)])
def test_band_to_dense(frames, reach):
    band = np.random.default_rng(0).random((frames, 2, 2 * reach + 1, 2), "f4")
    np.testing.assert_array_equal(jax.jit(graph.band_to_dense)(band), reference.dense_of(band))


@pytest.mark.parametrize("name", sorted({*graph.__all__} - {"EDGE_FEATURES", "Graph"}))
def test_docstring_examples(name):
    public = getattr(graph, name)
    names = vars(importlib.import_module(public.__module__)) | vars(graph)
    examples = doctest.DocTestFinder().find(public, globs=names)
    results = [doctest.DocTestRunner().run(example) for example in examples]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
