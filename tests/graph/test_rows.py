import jax
import numpy as np
import pytest

from jaxsocial.core.rows import CPU_BLOCK, Rows, project_rows


@jax.jit
def product_and_gradient(rows, weights, probe):
    out, vjp_fn = jax.vjp(lambda weights: project_rows(rows, weights), weights)
    return out, *vjp_fn(probe)


@pytest.mark.parametrize("filled", [0, 0.01, 0.6, 1])
@pytest.mark.parametrize("slots, width", [(5, 3), (CPU_BLOCK + 7, 256)], ids=["plain", "packed"])
def test_equals_the_gathered_product(slots, width, filled):
    rng = np.random.default_rng(0)
    table, weights = rng.normal(size=(9, width)), rng.normal(size=(width, 2))
    at = np.where(rng.random((2, slots)) < filled, rng.integers(1, 9, (2, slots)), -1)
    table[0] = table[-1, 0] * np.nan  # no slot points here
    probe, x = rng.normal(size=(2, slots, 2)), np.where(at[..., None] >= 0, table[at], 0)

    out, gradient = product_and_gradient(Rows(table, at), weights, probe)
    np.testing.assert_allclose(out, x @ weights, atol=1e-3)
    np.testing.assert_allclose(gradient, np.einsum("bsi,bso->io", x, probe), atol=1e-3)


def test_runs_of_a_grid_may_fill_different_numbers_of_blocks():
    rng = np.random.default_rng(0)
    table, weights = rng.normal(size=(9, 256)), rng.normal(size=(2, 256, 2))
    at = rng.integers(9, size=(2, 2 * CPU_BLOCK))
    at[0, 3:] = -1
    out = jax.jit(jax.vmap(lambda at, w: project_rows(Rows(table.astype("f4"), at), w)))(
        at, weights
    )
    np.testing.assert_allclose(out, np.where(at[..., None] >= 0, table[at], 0) @ weights, atol=1e-3)
