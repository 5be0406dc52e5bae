"""Without custom gradients, every layer has the same values and all its derivatives."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsocial import graph
from jaxsocial.core.backend import PLAIN, PORTABLE, Backend
from jaxsocial.core.rows import CPU_BLOCK, Rows, project_rows
from jaxsocial.layers.convolution import convolve
from jaxsocial.layers.dense import Dense
from jaxsocial.layers.filled import map_filled
from jaxsocial.layers.lstm import recurrence

MASK = jnp.array([True, False, True, True, False, True, False])


def rows(backend, w, x):
    return project_rows(Rows(x, jnp.arange(2 * CPU_BLOCK) % 4 - 1), w / 16, backend)


def dense(backend, w, x):
    layer = Dense(2, backend, use_bias=False, backward="rows_once")
    return layer.apply({"params": {"kernel": w}}, x)


def filled(backend, w, x):
    return map_filled(lambda w, x, slots: jnp.tanh(x[slots] @ w), 3, w, x, MASK, backend)


def sub_groups(backend, w, x):
    members = graph.divide_sub_groups(jnp.zeros((7, 7)), MASK, 2)
    return graph.sub_group_gcn(x, jnp.exp(w), members, backend=backend)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (rows, [(256, 2), (3, 256)]),
        (dense, [(3, 2), (2, 3)]),
        (filled, [(3, 2), (7, 3)]),
        (sub_groups, [(7, 7), (7, 2)]),
        (lambda backend, w, x: recurrence(x, w, backend), [(2, 8), (1, 3, 8)]),
        (lambda backend, w, x: convolve(x, w / 4, 2, (1, 1)), [(3, 3, 2, 2), (1, 4, 5, 2)]),
    ],
    ids=["rows", "dense", "filled", "sub_groups", "lstm", "convolution"],
)
def test_values_and_derivatives(function, shapes):
    rng = np.random.default_rng(0)
    w, x, dw, dx = (jnp.asarray(rng.normal(size=shape)) for shape in shapes * 2)

    def loss(backend, w, x):
        return jnp.sin(function(backend, w, x)).mean()

    @jax.jit
    def along_a_line(t):
        """The loss, its slope by reverse mode, and the derivatives of both by forward mode."""
        line = jax.value_and_grad(lambda t: loss(PLAIN, w + t * dw, x + t * dx))
        return jnp.array(jax.jvp(line, (t,), (1.0,)))

    step = 1e-3
    differences = (along_a_line(step)[0] - along_a_line(-step)[0]) / (2 * step)
    (value, slope), derivatives = along_a_line(0.0)
    np.testing.assert_allclose(derivatives, differences, rtol=2e-2, atol=1e-3)
    np.testing.assert_allclose(slope, derivatives[0], atol=1e-5)

    to_weights = jax.jit(jax.value_and_grad(loss, 1), static_argnums=0)
    custom_value, custom_gradient = to_weights(PORTABLE, w, x)
    np.testing.assert_allclose(value, custom_value, atol=1e-5)
    np.testing.assert_allclose(to_weights(PLAIN, w, x)[1], custom_gradient, atol=1e-5)


def test_kernels_need_custom_gradients():
    assert not Backend("gpu", kernels=True, custom_gradients=False).kernels


@pytest.mark.parametrize("backward", ["smaller", "rows", "rows_once"])
def test_dense_equals_flaxs(backward):
    x = jnp.asarray(np.random.default_rng(0).normal(size=(2, 2, 5)))

    def run(layer):
        params = layer.init(jax.random.key(0), x)
        loss = jax.value_and_grad(lambda *both: jnp.sin(layer.apply(*both)).sum(), (0, 1))
        return params, loss(params, x)

    ours, theirs = jax.jit(lambda: (run(Dense(3, backward=backward)), run(nn.Dense(3))))()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, theirs)


def test_dense_takes_parts_as_concatenated():
    rng = np.random.default_rng(0)
    x, kernel, bias = (jnp.asarray(rng.normal(size=shape)) for shape in [(4, 5), (5, 3), 3])
    params = {"a": kernel[:2], "b": kernel[2:], "bias": bias}
    y = Dense(3).apply({"params": params}, {"a": x[:, :2], "b": x[:, 2:]})
    np.testing.assert_allclose(y, x @ kernel + bias[None], atol=1e-5)
