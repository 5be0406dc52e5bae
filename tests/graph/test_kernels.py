import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsocial.core.rows import Rows, project_rows
from jaxsocial.graph.banded_gcn import multi_scale_gcn
from jaxsocial.graph.windows import Scale
from tests.kernels import KERNELS, assert_matches_formula, gpu_only, large, needs_triton, normal

pytestmark = needs_triton


def graph_case(batch, frames, slots, reach, width, scales):
    rng = np.random.default_rng(0)
    mask = rng.random((batch, frames, slots)) < 0.8
    band = rng.random((batch, frames, slots, 2 * reach + 1, slots), np.float32)
    x = np.where(mask[..., None], normal(1, *mask.shape, width), jnp.bfloat16(np.nan))
    weights = [[normal(k, width, width, scale=width**-0.5, dtype="f4") for k in range(len(scales))]]
    return (x, band, weights), mask


@pytest.mark.parametrize(
    ("batch", "frames", "slots", "reach", "width", "scales"),
    [
        (2, 9, 6, 1, 64, [(9, 9), (5, 2), (3, 3)]),
        (1, 5, 11, 2, 64, [(3, 1)]),
        large(7, 101, 8, 1, 512, [(101, 26), (51, 13), (26, 7)]),
        large(3, 128, 32, 1, 256, [(128, 32), (64, 16), (32, 8)]),
        large(3, 1, 1, 1, 128, [(1, 1)]),
        large(2, 40, 42, 1, 192, [(40, 40), (10, 10)]),
        large(2, 64, 17, 1, 128, [(64, 64), (32, 32), (16, 16)]),
    ],
)
def test_the_band_kernel_matches_the_formula(batch, frames, slots, reach, width, scales):
    def layer(backend, values, mask):
        x, band, weights = values
        return multi_scale_gcn(x, band, mask, weights, scales=windows, backend=backend)

    windows = [Scale(*scale) for scale in scales]
    values, mask = graph_case(batch, frames, slots, reach, width, scales)
    assert_matches_formula(layer, values, mask, kernel="band_backward", tolerance=2e-2)


@pytest.mark.parametrize(("slots", "width", "scales"), [(50, 64, 1), (4, 48, 1), (4, 64, 9)])
def test_other_shapes_take_the_plain_path(slots, width, scales):
    (x, band, weights), mask = jax.device_put(graph_case(1, 4, slots, 1, width, range(scales)))
    windows = [Scale(2, 2)] * scales
    jaxpr = jax.make_jaxpr(
        lambda x: multi_scale_gcn(x, band, mask, weights, scales=windows, backend=KERNELS)
    )(x)
    assert "pallas_call" not in str(jaxpr)


@pytest.mark.parametrize(
    ("slots", "features", "width"), [(300, 128, 128), large(9001, 4096, 512), large(5000, 384, 384)]
)
def test_packed_products_drop_no_box_in_empty_sparse_or_full_batches(slots, features, width):
    def project(backend, weights, table, at):
        return jax.vmap(lambda w, at: project_rows(Rows(table, at), w, backend))(weights, at)

    rng, fills = np.random.default_rng(0), np.array([[0.0], [0.3], [1.0]])
    at = np.where(rng.random((3, slots)) < fills, rng.integers(1, 500, (3, slots)), -1)
    table = normal(1, 500, features)
    table[0] = np.nan  # where empty slots point
    weights = normal(2, 3, features, width, scale=features**-0.5)
    assert_matches_formula(project, weights, table, at.astype(np.int32), kernel="rows_gradient")


@gpu_only
def test_rows_past_the_reach_of_32_bit_offsets():
    rows, last = 1_100_000, normal(0, 256, 4096)
    table = jax.jit(lambda: jnp.zeros((rows, 4096), jnp.bfloat16).at[-256:].set(last))()
    assert_matches_formula(
        lambda backend, weights, table, at: project_rows(Rows(table, at), weights, backend),
        normal(1, 4096, 256, scale=1 / 64),
        table,
        np.arange(rows - 256, rows, dtype=np.int32),
        kernel="rows_gradient",
    )
