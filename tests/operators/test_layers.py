"""Operators in pieces, against the same operators on one whole window at a time."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest

from jaxsocial.core.backend import PLAIN, PORTABLE, Backend
from jaxsocial.graph import Scale, mask_band, propagate_dense, windows
from jaxsocial.layers import operator_layers
from jaxsocial.layers.operator_layers import ClipGraphs, MultiScaleOperator
from jaxsocial.operators import GAT, Chebyshev, EdgeConv, MessagePassing
from jaxsocial.operators.adapter import Operator
from jaxsocial.operators.forms import Piece
from tests.graph.reference import float32, largest_array, random_like
from tests.operators.clips import PEOPLE, attrs_of, random_clip

WIDTH, FRAMES, SCALE = 4, 23, Scale(14, 3)


class Sketch(MessagePassing):
    @nn.compact
    def __call__(self, x, graph, train):
        a, b, edge = (nn.Dense(x.shape[-1])(values) for values in (x, x, graph.edge_features))
        return x + graph.aggregate(nn.relu(graph.receivers(a) + graph.senders(b) + edge), "mean")


class Pooled(MessagePassing):
    hops = 0  # which `pool` overrules

    def __call__(self, x, graph):
        return x * graph.pool(x)


class Dense(nn.Module):
    hops = 1

    @nn.compact
    def __call__(self, x, adjacency, mask, edge_features):
        return propagate_dense(x, adjacency, mask) + nn.Dense(WIDTH)(edge_features.sum(1))


class Jraph(nn.Module):
    hops = 1

    @nn.compact
    def __call__(self, graph, edge_features):
        messages = graph.nodes[graph.senders] * nn.Dense(WIDTH)(edge_features)
        return jraph.segment_sum(messages, graph.receivers, len(graph.nodes))


def graphs_of(clips):
    stack = lambda values: jax.tree.map(lambda *x: np.stack(x), *values)  # noqa: E731
    clip = stack(clips)
    return clip.x, ClipGraphs(clip.band, clip.mask, stack(map(attrs_of, clips)))


def window_by_window(operator, params, x, graphs):
    """Returns the mean over the windows, each of which is cut out by itself."""

    def in_window(x, graphs, start, stop):
        inside = jnp.arange(SCALE.window) < stop - start
        x, band, mask, attrs = jax.tree.map(
            lambda values: jnp.roll(values, -start, 0)[: SCALE.window], (x, *graphs[:3])
        )
        mask &= inside[:, None]
        attrs = {name: windows.zero_outside(mask, values) for name, values in attrs.items()}
        piece = Piece(mask_band(band, mask), None, mask, attrs, jnp.ones(SCALE.window))
        form = operator.form.of(piece, None, x.dtype, Backend("gpu", custom_gradients=False))
        variables = {"params": params, "batch_stats": {}}
        out = nn.relu(operator.apply(variables, windows.zero_outside(mask, x), form).nodes)
        return jnp.roll(jnp.pad(out, ((0, FRAMES - SCALE.window), (0, 0), (0, 0))), start, 0)

    spans = SCALE.spans(FRAMES)
    starts, stops = np.array([(span.start, span.stop) for span in spans]).T
    all_windows = jax.vmap(in_window, (None, None, 0, 0))
    total = jax.vmap(all_windows, (0, 0, None, None))(x, graphs, starts, stops).sum(1)
    return total / np.bincount(np.concatenate(spans))[:, None, None]


@pytest.mark.parametrize(
    "module, halo, backend",
    [
        (Sketch(), 1, PORTABLE),
        (EdgeConv(), 1, Backend("gpu")),
        (GAT(heads=2), 1, PORTABLE),
        (Chebyshev(order=2), 3, PLAIN),
        (Pooled(), None, PORTABLE),
        (Dense(), 2, PORTABLE),
        (Jraph(), 2, PORTABLE),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_and_gradients_equal_those_of_whole_windows(monkeypatch, module, halo, backend):
    # So that these tiny clips are cut up, taken in turn and computed again, as large ones are.
    monkeypatch.setattr(operator_layers, "PIECE_VALUES", 1000)
    monkeypatch.setattr(operator_layers, "MIN_VALUES_ALONE", 0)
    monkeypatch.setattr(windows, "PIECE_NODES", 40)
    operator = Operator(module, WIDTH)
    assert operator.halo == halo
    x, graphs = graphs_of([random_clip(FRAMES, seed=seed) for seed in range(2)])
    x = np.where(graphs.mask[..., None], x, np.nan)
    params = float32(random_like(jax.eval_shape(operator.init, jax.random.key(0))["params"]))
    layers = MultiScaleOperator(operator, 1, (SCALE,), PEOPLE, backend)

    def in_pieces(params, x):
        return layers.apply({"params": {"layer0_scale0": params}}, x, graphs).states

    def with_gradients(function):
        out, vjp_fn = jax.vjp(function, params, x)
        return out, vjp_fn(float32(random_like(x, seed=2)))

    got = jax.jit(lambda: with_gradients(in_pieces))()
    whole = jax.jit(
        lambda: with_gradients(lambda *args: window_by_window(operator, *args, graphs))
    )()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(got))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4, rtol=1e-4), got, whole)


def test_a_loss_on_edges_may_read_the_outputs_of_both_ends():
    class Smooth(nn.Module):
        hops = 1

        def __call__(self, x, adjacency, mask):
            out = propagate_dense(x, adjacency, mask)
            self.sow("losses", "smooth", jnp.square(out[:, None] - out).sum(-1))
            return out

    class Whole(Smooth):
        pass

    x, graphs = graphs_of([random_clip(FRAMES)])
    layers = [MultiScaleOperator(Operator(kind(), WIDTH), 1, (SCALE,)) for kind in (Smooth, Whole)]
    in_pieces, whole = (
        jax.jit(layer.init_with_output)(jax.random.key(0), x, graphs)[0].losses for layer in layers
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), in_pieces, whole)


def twice(graph, x):
    step = jax.jit(lambda x: graph.aggregate(graph.senders(x)))
    return step(step(x))


@pytest.mark.parametrize(
    "function, halo",
    [
        (lambda graph, x: x, 0),
        (lambda graph, x: x * graph.degree[..., None], 1),
        (lambda graph, x: graph.aggregate(graph.senders(x * graph.degree[..., None])), 2),
        (lambda graph, x: nn.LayerNorm()(nn.gelu(graph.propagate(x, graph.weights))), 1),
        (lambda graph, x: nn.Embed(9, WIDTH)(graph.degree.astype(int)), 1),
        (lambda graph, x: x[graph.degree[:, 0].astype(int)], None),
        (lambda graph, x: x - x.max(0), None),
        (lambda graph, x: x.cumsum(0), None),
        (lambda graph, x: jnp.roll(x, 1, 0), None),
        (lambda graph, x: x[::-1], None),
        (lambda graph, x: x * jnp.arange(len(x))[:, None, None], None),
        (lambda graph, x: x * np.arange(len(x))[:, None, None], None),
        (lambda graph, x: jnp.einsum("tsw,usw,usv->tsv", x, x, x), None),
        (
            lambda graph, x: jax.lax.fori_loop(
                0, 3, lambda _, x: graph.propagate(x, graph.weights), x
            ),
            None,
        ),
        (twice, "2 or more"),
    ],
)
def test_how_far_an_operator_looks_is_read_from_its_program(function, halo):
    class Probe(MessagePassing):
        @nn.compact
        def __call__(self, x, graph):
            return function(graph, x)

    inferred = Operator(Probe(), WIDTH).halo
    assert inferred in ((2, None) if halo == "2 or more" else (halo,))


def traced(frames, scale):
    x, graphs = graphs_of([random_clip(frames)])
    layers = MultiScaleOperator(Operator(Sketch(), WIDTH), 1, (scale,), PEOPLE)
    variables = jax.eval_shape(layers.init, jax.random.key(0), x, graphs)
    return jax.make_jaxpr(jax.grad(lambda *args: layers.apply(*args).states.sum()))(
        variables, x, graphs
    )


def test_messages_need_no_gather_or_scatter_and_memory_grows_with_the_frames():
    short, long = traced(64, Scale(32, 32)), traced(256, Scale(256, 256))
    assert "gather" not in str(short) and "scatter" not in str(short)
    assert largest_array(long.jaxpr) <= 4.1 * largest_array(short.jaxpr)
