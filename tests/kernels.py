"""Kernels run in Pallas's interpreter, or for real with JAX_PLATFORMS=cuda on an H100."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsocial.core.backend import Backend, has_triton

ON_GPU = jax.default_backend() == "gpu"
KERNELS = Backend(jax.default_backend(), jnp.bfloat16, kernels=True)
needs_triton = pytest.mark.skipif(
    not has_triton(), reason=f"Pallas has no Triton backend in JAX {jax.__version__}"
)
gpu_only = pytest.mark.skipif(not ON_GPU, reason="too large or too parallel for the interpreter")


def large(*values):
    return pytest.param(*values, marks=gpu_only)


def normal(seed, *shape, scale=1.0, dtype=jnp.bfloat16):
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * scale).astype(dtype)


def assert_matches_formula(function, values, *fixed, kernel, tolerance=1e-2):
    """`function(backend, values, *fixed)` with kernels equals it without, and so do gradients."""

    def with_gradients(backend, values, *fixed):
        out, vjp_fn = jax.vjp(lambda values: function(backend, values, *fixed), values)
        return out, vjp_fn(jax.tree.map(lambda x: jnp.cos(_ramp(x)).astype(x.dtype), out))

    run = jax.jit(with_gradients, static_argnums=0)
    traced = run.trace(KERNELS, values, *fixed)
    assert kernel in str(traced.jaxpr)
    got = traced.lower().compile()(values, *fixed)
    want = run(Backend(dtype=jnp.bfloat16), values, *fixed)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


def _ramp(x):
    return (jnp.arange(x.size) % 1009).reshape(x.shape)
