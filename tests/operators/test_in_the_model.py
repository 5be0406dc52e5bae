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
from jaxsocial.operators import GCN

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
    [states] = apply({"params": params}, batch, Context(stats))[1]["intermediates"]["graph"][
        "__call__"
    ]
    _, frame, slot = np.indices(batch.mask.shape)
    attrs = np.stack([slot >= 2, frame, batch.boxes[..., 2], batch.track + 1], axis=-1)
    np.testing.assert_allclose(states, np.where(batch.mask[..., None], attrs, 0), rtol=1e-6)


def test_a_builders_weights_get_finite_gradients_through_the_shortcut(model_with):
    batch, spec = random_batch()
    model = model_with(spec, builder="my_ops:Learned")
    gradients, *_ = harness.run(model, *harness.weights_and_moments(model, batch), batch)
    kernel = np.asarray(gradients["builder"]["weights"]["Dense_0"]["kernel"])
    assert np.isfinite(kernel).all() and kernel.any()


@pytest.mark.parametrize("operator, linear", [("gat", True), ("my_ops:Subclass", False)])
def test_declared_hops_keep_memory_linear(model_with, operator, linear):
    batch, spec = random_batch(frames=4096)
    model = model_with(spec, operator=operator, scales=(1,))
    assert (harness.largest_array_of(model, batch) < (4096 * 4) ** 2) == linear
