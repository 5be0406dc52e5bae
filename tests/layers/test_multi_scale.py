import jax
import numpy as np
import pytest

from jaxsocial.graph import Scale
from jaxsocial.layers.multi_scale import MultiScaleGCN
from tests.graph import reference

CASES = {
    "short last window, overlap": (7, 1, 2, [(3, 3), (4, 2)]),
    "reach 2, stride 1, window 1, window past the clip": (6, 2, 1, [(3, 1), (1, 1), (9, 4)]),
    "one frame": (1, 1, 1, [(1, 1)]),
}


@pytest.mark.parametrize("propagation", ["band", "dense", "jraph"])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_equal_the_loop(case, propagation):
    frames, reach, layers, scales = CASES[case]
    x, band, mask = reference.random_graph(frames, reach=reach)
    module = MultiScaleGCN(layers, tuple(Scale(*scale) for scale in scales), propagation)
    names = [[f"layer{i}_scale{k}" for k in range(len(scales))] for i in range(layers)]
    params = reference.random_like({n: {"kernel": np.eye(4)} for row in names for n in row})
    probe = reference.random_like(x, seed=1)

    def loop(params, x):
        weights = [[params[name]["kernel"] for name in row] for row in names]
        return reference.multi_scale_gcn(x, reference.dense_of(band), mask, weights, scales)

    def total(params, x, band, mask):
        out = module.apply({"params": params}, x[None], band[None], mask[None])[0]
        return (out * probe).sum(), out

    run = jax.jit(jax.grad(total, (0, 1), has_aux=True))
    gradients, out = run(params, x, band, mask)
    np.testing.assert_allclose(out, loop(params, x), atol=1e-5)
    reference.assert_gradients(lambda point: (loop(*point) * probe).sum(), (params, x), gradients)

    for nothing in (run(params, x, np.zeros_like(band), mask), run(params, x, band, mask & False)):
        assert not any(np.any(leaf) for leaf in jax.device_get(jax.tree.leaves(nothing)))
