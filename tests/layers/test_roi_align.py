import itertools

import jax
import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from jaxsocial.layers.roi_align import roi_align


def test_bins_are_means_of_bilinear_samples():
    features = np.random.default_rng(0).normal(size=(5, 7, 1)).astype(np.float32)
    x1, y1, x2, y2 = box = [0.2, 1.1, 6.9, 4.3]
    expected = np.zeros((2, 3))
    for i, j in itertools.product(range(4), range(6)):
        point = [y1 + (i + 0.5) * (y2 - y1) / 4 - 0.5], [x1 + (j + 0.5) * (x2 - x1) / 6 - 0.5]
        sample = map_coordinates(features[..., 0], point, order=1, mode="nearest")
        expected[i // 2, j // 2] += sample[0] / 4
    got = jax.jit(roi_align, static_argnums=2)(features, np.array([box]), (2, 3))
    np.testing.assert_allclose(got[0, ..., 0], expected, atol=1e-5)


@pytest.mark.parametrize(("size", "samples"), [((7, 7), 2), ((1, 3), 5)])
def test_values_and_gradients_match_torchvision_also_past_the_edges(size, samples):
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    rng = np.random.default_rng(0)
    features = rng.normal(size=(6, 9, 4)).astype(np.float32)
    boxes = np.sort(rng.uniform(-3, 12, (50, 2, 2)), 1).reshape(-1, 4).astype(np.float32)
    boxes[0] = 2.5  # no area
    maps = torch.tensor(features, requires_grad=True)
    expected = ops.roi_align(
        maps.permute(2, 0, 1)[None], [torch.tensor(boxes)], size, 1, samples, aligned=True
    ).permute(0, 2, 3, 1)
    (expected**2).sum().backward()
    pool = jax.jit(lambda x, boxes: roi_align(x, boxes, size, samples=samples))
    got, vjp_fn = jax.vjp(pool, features, boxes)
    np.testing.assert_allclose(got, expected.detach(), atol=1e-5)
    np.testing.assert_allclose(vjp_fn(2 * got)[0], maps.grad, atol=1e-3)
