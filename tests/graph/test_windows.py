from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsocial import graph
from jaxsocial.graph import banded_gcn, windows
from tests.graph import reference


def two_hops(x, adjacency, mask):
    return graph.propagate_dense(
        jnp.tanh(graph.propagate_dense(x, adjacency, mask)), adjacency, mask
    )


def two_hops_loop(x, adjacency):
    return reference.propagate(np.tanh(reference.propagate(x, adjacency)), adjacency)


@pytest.mark.parametrize("reach, window, stride", [(1, 40, 40), (2, 31, 7)])
def test_long_windows_are_cut_into_pieces_with_the_same_result(monkeypatch, reach, window, stride):
    monkeypatch.setattr(windows, "PIECE_NODES", 6)
    x, band, mask = reference.random_graph(40, reach=reach)
    sizes = []

    def operator(x, adjacency, mask):
        sizes.append(len(x))
        return two_hops(x, adjacency, mask)

    slide = partial(graph.sliding_windows, operator, scale=graph.Scale(window, stride), hops=2)
    expected = reference.in_windows(
        two_hops_loop, x, reference.dense_of(band), mask, window, stride
    )
    np.testing.assert_allclose(jax.jit(slide)(x, band, mask), expected, atol=1e-5)
    assert sizes[0] < window * 3


def test_an_operator_without_hops_sees_its_whole_window_and_its_extras(monkeypatch):
    monkeypatch.setattr(windows, "PIECE_NODES", 6)
    x, band, mask = reference.random_graph(11)

    def operator(x, adjacency, mask, extras):
        return x + extras["double"].sum(0) / jnp.maximum(mask.sum(), 1)

    slide = jax.jit(partial(graph.sliding_windows, operator, scale=graph.Scale(8, 2)))
    adjacency = reference.dense_of(band)
    expected = reference.in_windows(lambda x, _: x + 2 * x.mean(0), x, adjacency, mask, 8, 2)
    np.testing.assert_allclose(slide(x, band, mask, {"double": 2 * x}), expected, atol=1e-5)


def test_a_dense_adjacency_may_link_any_frames(monkeypatch):
    monkeypatch.setattr(windows, "PIECE_NODES", 6)
    x, _, mask = reference.random_graph(20)
    adjacency = np.random.default_rng(0).random((60, 60))
    slide = partial(graph.sliding_windows, two_hops, scale=graph.Scale(17, 2), hops=2)
    expected = reference.in_windows(two_hops_loop, x, adjacency, mask, 17, 2)
    np.testing.assert_allclose(jax.jit(slide)(x, adjacency, mask), expected, atol=1e-5)


@pytest.mark.parametrize("reach", [1, 2])
def test_the_shortcut_holds_for_every_window_and_stride(reach):
    """All scales at once, so that it compiles once. Each is then read out by itself."""
    frames = 9
    x, band, mask = reference.random_graph(frames, reach=reach)
    scales = [graph.Scale(w, s) for w in range(1, frames + 2) for s in range(1, w + 1)]
    contexts = banded_gcn.frame_contexts(frames, scales, reach)
    normalize = jax.jit(
        lambda b: banded_gcn.normalized_variants(
            graph.mask_band(b, jnp.asarray(mask)[None]), contexts
        )
    )
    variants, nodes = np.asarray(normalize(band[None])[0]), np.nan_to_num(x).reshape(mask.size, -1)
    for index, scale in enumerate(scales):
        bands = variants[np.equal(contexts.scale, index)]
        out = sum(np.maximum(reference.dense_of(v) @ nodes, 0) for v in bands) * len(scales)
        expected = reference.multi_scale_gcn(
            x, reference.dense_of(band), mask, [[np.eye(4)]], [(scale.window, scale.stride)]
        )
        np.testing.assert_allclose(out.reshape(x.shape), expected, atol=1e-5, err_msg=str(scale))


@pytest.mark.parametrize("window, stride", [(2, 3), (2, 0), (0, 0)])
def test_a_stride_that_skips_frames_or_stands_still_is_refused(window, stride):
    with pytest.raises(ValueError, match="stride"):
        graph.Scale(window, stride)
