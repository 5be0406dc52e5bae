import jax
import numpy as np
import pytest

from jaxsocial.layers.convolution import convolve


@pytest.mark.parametrize(
    ("sides", "stride", "margins"), [((7, 7), 2, (3, 3)), ((3, 3), 2, (0, 0)), ((1, 7), 1, (0, 3))]
)
def test_gradients_are_those_of_automatic_differentiation(sides, stride, margins):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(2, 9, 12, 3)), rng.normal(size=(*sides, 3, 4))

    def plain(x, kernel, stride, margins):
        padding, spec = [(m, m) for m in margins], ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, [stride] * 2, padding, None, None, spec)

    def gradients(f):
        return jax.grad(lambda *both: jax.numpy.sin(f(*both, stride, margins)).sum(), (0, 1))

    for got, expected in zip(
        *(jax.jit(gradients(f))(x, kernel) for f in (convolve, plain)), strict=True
    ):
        np.testing.assert_allclose(got, expected, atol=1e-3)
