import jax
import jax.numpy as jnp
import numpy as np

from jaxsocial.layers.filled import map_filled


def test_values_and_gradients_are_those_of_all_slots_masked():
    rng = np.random.default_rng(0)
    weights, x = rng.normal(size=(3, 2)), rng.normal(size=(7, 3))
    masks = np.array([[0] * 7, [1] * 7, [0, 1, 1, 0, 1, 0, 1], [0, 0, 0, 0, 0, 0, 1]], bool)

    def embed(weights, x, slots):
        return jnp.tanh(x[slots] @ weights)

    def packed(weights, filled):
        return map_filled(embed, 3, weights, jnp.asarray(x), filled)

    def plain(weights, filled):
        return jnp.tanh(x @ weights) * filled[:, None]

    def measured(f):
        def one(filled):
            return f(weights, filled), jax.grad(lambda w: jnp.exp(f(w, filled)).sum())(weights)

        return jax.jit(jax.vmap(one))(masks)

    for got, expected in zip(measured(packed), measured(plain), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)
