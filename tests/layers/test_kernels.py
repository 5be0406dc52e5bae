import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsocial.layers import lstm_kernel
from jaxsocial.layers.attention import gated_sums
from jaxsocial.layers.lstm import recurrence
from tests.kernels import KERNELS, assert_matches_formula, large, needs_triton, normal

pytestmark = needs_triton


@pytest.mark.parametrize(
    ("runs", "clips", "frames", "width"),
    [
        (2, 9, 6, 64),
        large(1, 32, 128, 512),
        large(1, 7, 101, 512),
        large(1, 3, 1, 256),
        # More programs than the GPU holds at once.
        large(6, 128, 20, 512),
        large(32, 32, 16, 128),
    ],
)
def test_the_lstm_kernel_matches_the_scan(runs, clips, frames, width):
    def grid(backend, values):
        return jax.vmap(lambda inputs, weights: recurrence(inputs, weights, backend))(*values)

    inputs = normal(0, runs, clips, frames, 4 * width)
    weights = normal(1, runs, width, 4 * width, scale=width**-0.5)
    assert_matches_formula(grid, (inputs, weights), kernel="lstm_backward")


@pytest.mark.parametrize(("posted", "awaited"), [(0, 0), (3, 3), (0, 2), (3, 5), (None, 1)])
def test_the_mailbox_gives_only_the_step_that_is_awaited(posted, awaited, monkeypatch):
    monkeypatch.setattr(lstm_kernel, "MAX_POLLS", 1000)

    def kernel(value, steps, _, out, box):
        if posted is not None:
            lstm_kernel.post(box.at[0], value[...], steps[0])
        values, scale = lstm_kernel.collect(box.at[0], steps[1])
        out[...] = values.astype(jnp.float32) * scale

    value = normal(0, 8, 16).astype(np.float32) * np.float32(2) ** np.arange(-40, 40, 5, "f4")
    box = jnp.zeros((1, 8, 16), jnp.int16)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (value, box)]
    launch = KERNELS.launch(
        kernel, out_shape=shapes, input_output_aliases={2: 1}, warps=4, stages=1
    )
    got, _ = launch(value, np.array([posted or 0, awaited], np.int32), box)
    np.testing.assert_array_equal(got, value if posted == awaited else np.nan)


@pytest.mark.parametrize(
    ("batch", "frames", "slots", "width"),
    [(2, 7, 6, 64), large(7, 101, 8, 512), large(2, 9, 45, 256), large(3, 1, 2, 128)],
)
def test_the_gate_kernel_matches_the_formula(batch, frames, slots, width):
    mask = np.random.default_rng(0).random((batch, frames, slots)) < 0.8
    people = mask & (np.arange(slots) < slots // 2)
    x, states = (
        np.where(mask[..., None], normal(seed, *mask.shape, width), jnp.bfloat16(np.nan))
        for seed in (1, 2)
    )
    kernel, bias = normal(3, width, 1, scale=width**-0.5, dtype="f4"), normal(4, 1, dtype="f4")
    assert_matches_formula(
        lambda backend, values, *masks: gated_sums(*values, *masks, backend),
        (x, states, normal(5, batch, frames, width), kernel, bias),
        people,
        mask & ~people,
        kernel="gate_backward",
    )
