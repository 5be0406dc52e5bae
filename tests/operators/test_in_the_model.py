"""Plugged-in operators and builders inside MSGRM's windows."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxsocial.core.backend import PORTABLE
from jaxsocial.models.base import Context
from jaxsocial.models.msgrm.config import MSGRMConfig
from jaxsocial.models.msgrm.network import MSGRM
from jaxsocial.plugins.source import read_sources
from tests.models import harness
from tests.models.scenes import random_batch

PLUGINS = """
import flax.linen as nn
import jax.numpy as jnp
import jraph
from jaxsocial.graph import band_to_dense
from jaxsocial.operators import GCN, MessagePassing

class Subclass(GCN):
    pass

class Jraph(nn.Module):
    hops = 1

    @nn.compact
    def __call__(self, graph):
        kernel = self.param("kernel", nn.initializers.ones, (4, 4))
        return jraph.GraphConvolution(lambda x: x @ kernel)(graph)

class Attrs(nn.Module):
    def __call__(self, x, adjacency, mask, kind, frame, box, track):
        return jnp.stack([kind, frame, box[:, 2], track + 1], axis=-1)

class JraphAttrs(nn.Module):
    @nn.compact
    def __call__(self, graph, *, kind, frame, box, track):
        return Attrs()(graph.nodes, None, None, kind, frame, box, track)

class Dense(nn.Module):
    def __call__(self, x, mask, band):
        return band_to_dense(band)

class WithFeatures(nn.Module):
    dense: bool = False

    @nn.compact
    def __call__(self, x, mask, band, frame):
        features = self.param("gain", nn.initializers.ones, ()) * frame[..., None, None] * band
        if self.dense:
            return band_to_dense(band), band_to_dense(features)[..., None]
        return band, features[..., None]

class SumOfLast(MessagePassing):
    def __call__(self, x, graph):
        return x * 0 + graph.aggregate(graph.edge_features[..., -1:])

class DenseSumOfLast(nn.Module):
    def __call__(self, x, adjacency, mask, edge_features):
        return x * 0 + edge_features[..., -1:].sum(1)

class JraphSumOfLast(nn.Module):
    def __call__(self, graph, edge_features):
        total = jraph.segment_sum(edge_features[:, -1:], graph.receivers, len(graph.nodes))
        return graph.nodes * 0 + total

class Learned(nn.Module):
    @nn.compact
    def __call__(self, x, mask, band, box):
        return band * nn.softplus(nn.Dense(1)(box / 100))[..., None]
"""
SMALL = harness.SMALL | {"lstm": False, "overlap": 2}


def build(config, spec):
    return MSGRM.create(config, spec, PORTABLE, read_sources(MSGRM.plugins(config)))


@pytest.fixture
def model_with(write):
    write("my_ops.py", PLUGINS)
    return lambda spec, **settings: build(MSGRMConfig(**SMALL | settings), spec)


@pytest.mark.parametrize(
    "settings",
    [
        {"operator": "my_ops:Subclass", "builder": "my_ops:Dense"},
        {"operator": "my_ops:Jraph"},
        {"builder": "my_ops:Dense"},
    ],
    ids=str,
)
def test_the_gcn_written_as_a_plug_in_equals_the_papers_loop(model_with, settings):
    batch, spec = random_batch()
    harness.assert_equals_the_loop(model_with(spec, **settings), batch)


@pytest.mark.parametrize("name", ["Attrs", "JraphAttrs"])
def test_an_operator_is_told_of_each_node(model_with, name):
    batch, spec = random_batch()
    model = model_with(spec, operator=f"my_ops:{name}", graph=False)
    params, stats = harness.weights_and_moments(model, batch)
    apply = jax.jit(partial(model.apply, capture_intermediates=True))
    captured = apply({"params": params}, batch, Context(stats))[1]["intermediates"]
    states = captured["graph"]["__call__"][0].states
    _, frame, slot = np.indices(batch.mask.shape)
    attrs = np.stack([slot >= 2, frame, batch.boxes[..., 2], batch.track + 1], axis=-1)
    np.testing.assert_allclose(states, np.where(batch.mask[..., None], attrs, 0), rtol=1e-6)


def test_a_builders_weights_get_finite_gradients_through_the_shortcut(model_with):
    batch, spec = random_batch()
    model = model_with(spec, builder="my_ops:Learned")
    gradients, *_ = harness.run(model, *harness.weights_and_moments(model, batch), batch)
    kernel = np.asarray(gradients["builder"]["weights"]["Dense_0"]["kernel"])
    assert np.isfinite(kernel).all() and kernel.any()


@pytest.mark.parametrize(
    "name, dense", [("", False), ("", True), ("Dense", False), ("Jraph", True)], ids=str
)
def test_a_builders_edge_features_reach_each_form(model_with, name, dense):
    batch, spec = random_batch()
    settings = {"builder": "my_ops:WithFeatures", "builder_args": {"dense": str(dense)}}
    model = model_with(spec, operator=f"my_ops:{name}SumOfLast", scales=(1,), **settings)
    params, stats = harness.weights_and_moments(model, batch)
    params["builder"]["weights"]["gain"] = 2.0

    def states_and_band(params):
        whole = batch._replace(precomputed=model.precompute(batch))
        context = Context(stats, deterministic=True)
        _, captured = model.apply({"params": params}, whole, context, capture_intermediates=True)
        return captured["intermediates"]["graph"]["__call__"][0].states, model.adjacency(whole)

    states, band = jax.jit(states_and_band)(params)
    expected = 2 * np.arange(spec.frames)[:, None] * band.sum((-2, -1))
    np.testing.assert_allclose(states[..., 0], expected, rtol=1e-6)


@pytest.mark.parametrize("operator, linear", [("gat", True), ("my_ops:Subclass", False)])
def test_declared_hops_keep_memory_linear(model_with, operator, linear):
    batch, spec = random_batch(frames=4096)
    model = model_with(spec, operator=operator, scales=(1,))
    assert (harness.largest_array_of(model, batch) < (4096 * 4) ** 2) == linear
