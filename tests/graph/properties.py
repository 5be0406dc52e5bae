"""Random clips, and the same clips with their slots shuffled and empty slots of NaN added."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

# Shapes are fixed, so that each function compiles twice and no more.
FRAMES, SLOTS, PADDED, WIDTH = 3, 4, 6, 4
quick = settings(max_examples=25, derandomize=True, database=None, deadline=None)


class Clip(NamedTuple):
    x: np.ndarray
    band: np.ndarray
    mask: np.ndarray
    probe: np.ndarray  # a tangent of x and a cotangent of the output


def random_clip(mask, seed):
    rng = np.random.default_rng(seed)
    shape = (FRAMES, SLOTS, 3, SLOTS)
    band = rng.uniform(0.1, 2, shape) * (rng.random(shape) < 0.7)
    x, probe = rng.normal(size=(2, FRAMES, SLOTS, WIDTH))
    return Clip(x, band, mask, probe)


def scattered(clip, slots):
    """Moves slot i of frame t to `slots[t, i]`. All that is not a filled slot's becomes NaN."""
    x, probe = np.full((FRAMES, PADDED, WIDTH), np.nan), np.zeros((FRAMES, PADDED, WIDTH))
    band, mask = np.full((FRAMES, PADDED, 3, PADDED), np.nan), np.zeros((FRAMES, PADDED), bool)
    for t, i in np.argwhere(clip.mask):
        node = t, slots[t, i]
        x[node], probe[node], mask[node] = clip.x[t, i], clip.probe[t, i], True
        for s, j in np.argwhere(clip.mask):
            if abs(s - t) <= 1:
                band[*node, s - t + 1, slots[s, j]] = clip.band[t, i, s - t + 1, j]
    return Clip(x, band, mask, probe)


def assert_ignores_padding_and_order(function):
    """`function(x, band, mask)` gives each node the same output, tangent and gradient in both."""

    @jax.jit
    def run(clip):
        def outputs(x):
            return jnp.where(clip.mask[..., None], function(x, clip.band, clip.mask), 0)

        out, tangent = jax.jvp(outputs, (clip.x,), (clip.probe,))
        return jnp.stack([out, tangent, *jax.vjp(outputs, clip.x)[1](clip.probe)], axis=2)

    @quick
    @given(
        mask=arrays(bool, (FRAMES, SLOTS), fill=st.nothing()),
        orders=st.tuples(*[st.permutations(range(PADDED))] * FRAMES),
        seed=st.integers(0, 2**16),
    )
    def check(mask, orders, seed):
        clip, slots = random_clip(mask, seed), np.array(orders)[:, :SLOTS]
        expected, got = np.asarray(run(clip)), np.asarray(run(scattered(clip, slots)))
        assert np.isfinite(got).all()
        got = got[np.arange(FRAMES)[:, None], slots]
        np.testing.assert_allclose(got[mask], expected[mask], rtol=1e-3, atol=1e-4)

    check()
