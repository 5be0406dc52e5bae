import jax
import numpy as np
from scipy.stats import kstest

from jaxsocial.core import rng
from jaxsocial.layers.pooling import dropout


def test_dropout_keeps_the_mean_and_follows_each_examples_seed():
    drop = jax.jit(dropout)
    x, seeds = np.ones((4, 4000), "f4"), np.array([0, 7, 7, 8], "u4")
    off, first, again, other = np.asarray(drop(x, 0.25, seeds, 0))
    assert (off == 1).all() and (first == again).all() and (first != other).any()
    np.testing.assert_allclose([(first == 0).mean(), first.mean()], [0.25, 1], atol=0.03)
    assert (np.asarray(drop(x, 0.25, seeds, 1))[1] != first).any()
    assert (np.asarray(drop(x, 0.0, seeds, 0)) == 1).all()


def test_hash_draws_are_the_same_in_numpy_and_jax_and_have_their_distributions():
    seeds = np.arange(1, 41, dtype="u4")

    def draw(seeds):
        return (
            rng.uniform(seeds, 0, (10, 50)),
            rng.randint(seeds, 1, 500, 4),
            rng.bernoulli(seeds, 2, 500, 0.3),
        )

    floats, integers, booleans = draws = draw(seeds)
    jax.tree.map(np.testing.assert_array_equal, draws, jax.jit(draw)(seeds))
    assert kstest(floats.ravel(), "uniform").pvalue > 0.01
    np.testing.assert_allclose(np.bincount(integers.ravel()) / integers.size, [0.25] * 4, atol=0.01)
    np.testing.assert_allclose(booleans.mean(), 0.3, atol=0.01)
