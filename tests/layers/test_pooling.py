import jax
import numpy as np

from jaxsocial.layers.pooling import dropout


def test_dropout_keeps_the_mean_and_follows_each_examples_seed():
    drop = jax.jit(dropout)
    x, seeds = np.ones((4, 4000), "f4"), np.array([0, 7, 7, 8], "u4")
    off, first, again, other = np.asarray(drop(x, 0.25, seeds, 0))
    assert (off == 1).all() and (first == again).all() and (first != other).any()
    np.testing.assert_allclose([(first == 0).mean(), first.mean()], [0.25, 1], atol=0.03)
    assert (np.asarray(drop(x, 0.25, seeds, 1))[1] != first).any()
    assert (np.asarray(drop(x, 0.0, seeds, 0)) == 1).all()
