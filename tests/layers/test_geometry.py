import jax
import numpy as np

from jaxsocial.layers.geometry import box_geometry
from tests.models.scenes import random_batch


def test_is_unchanged_by_the_frames_scale_and_shift():
    batch, _ = random_batch()
    track, mask = jax.device_put((batch.track, batch.mask))
    geometry = jax.jit(lambda boxes: box_geometry(boxes, track, mask, 2))
    plain = geometry(batch.boxes)
    assert np.isfinite(plain).all()
    np.testing.assert_allclose(geometry(3.5 * batch.boxes + [400, -90] * 2), plain, atol=1e-4)
    assert not np.allclose(geometry(batch.boxes * [2, 1, 2, 1]), plain, atol=0.1)
    assert np.isfinite(geometry(np.zeros_like(batch.boxes))).all(), "boxes without area"
