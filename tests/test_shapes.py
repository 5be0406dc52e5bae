"""The shapes in the source's annotations are checked while the tests run."""

from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import TypeCheckError

from jaxsocial.layers.convolution import convolve
from jaxsocial.metrics.classification import average_precision
from tests.shapes import PACKAGES


def test_arguments_that_disagree_on_an_axis_fail():
    assert average_precision(np.ones(3), np.ones(3, bool)) == 1
    with pytest.raises(TypeCheckError, match="parameter 'truth'"):
        average_precision(np.ones(3), np.ones(4, bool))


def test_a_wrong_shape_fails_while_jax_traces():
    def trace(channels):
        x, kernel = jnp.ones((1, 4, 4, channels)), jnp.ones((1, 1, 3, 2))
        return jax.eval_shape(lambda x, kernel: convolve(x, kernel, 1, (0, 0)), x, kernel)

    assert trace(3).shape == (1, 4, 4, 2)
    with pytest.raises(TypeCheckError, match="parameter 'kernel'"):
        trace(5)


@pytest.mark.parametrize("name", PACKAGES)
def test_no_package_was_imported_before_the_checks_began(name):
    loader = import_module(f"jaxsocial.{name}").__loader__
    assert type(loader).__module__.startswith("jaxtyping")
