import jax
import numpy as np
import pytest

from jaxsocial.config.schema import DataConfig
from jaxsocial.data.augment import augmented
from jaxsocial.data.batch import SceneBatch

CLIPS, SIZE, KEPT = 64, (200, 100), (48, 40)
augment = jax.jit(lambda batch, config: augmented(batch, config, {}), static_argnums=1)


@pytest.fixture(scope="module")
def batch():
    """Two frames with a white box on black, and an empty slot. The first clip is not training."""
    rng = np.random.default_rng(0)
    low = rng.integers(0, 20, (CLIPS, 2, 2))
    cells = np.concatenate([low, low + rng.integers(10, 21, low.shape)], axis=-1)
    images = np.zeros((CLIPS, 2, KEPT[1], KEPT[0], 3), np.uint8)
    for index in np.ndindex(CLIPS, 2):
        left, top, right, bottom = cells[index]
        images[index][top:bottom, left:right] = 255
    boxes = np.full((CLIPS, 2, 2, 4), np.nan, "f4")
    boxes[:, :, 0] = cells * np.tile(np.divide(SIZE, KEPT), 2)
    mask, size = np.isfinite(boxes[..., 0]), np.tile(np.float32(SIZE), (CLIPS, 1))
    seed = np.arange(CLIPS, dtype="u4")
    return SceneBatch(mask.any(2), mask, boxes, None, size, None, None, {}, {}, seed, images=images)


def test_boxes_follow_their_pixels_and_stay_in_view(batch):
    config = DataConfig(mirror=True, zoom=0.8, shift=0.4)
    moved = jax.device_get(augment(batch, config))
    boxes = moved.boxes[:, :, 0]
    for index in np.ndindex(CLIPS, 2):
        y, x = np.nonzero(moved.images[index][..., 0] > 127)
        cells = boxes[index] * np.tile(np.divide(KEPT, SIZE), 2)
        np.testing.assert_allclose(cells, [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=1)
    assert (boxes > -1e-3).all() and (boxes < np.tile(SIZE, 2) + 1e-3).all()
    scales = (boxes[..., 2:] - boxes[..., :2]) / np.diff(
        batch.boxes[:, :, 0].reshape(CLIPS, 2, 2, 2), axis=2
    )[:, :, 0]
    assert np.ptp(scales, axis=(1, 2)).max() < 1e-4  # one for both axes, and for all frames
    assert 1 / 1.8 <= scales.min() < 0.65 and 1.4 < scales.max() <= 1.8
    np.testing.assert_array_equal(moved.images[0], batch.images[0])
    np.testing.assert_array_equal(moved.boxes[0], batch.boxes[0])

    alone = augment(
        batch._replace(images=None), DataConfig(mirror=True, zoom=0.8, shift=0.4, colour=1)
    )
    np.testing.assert_allclose(alone.boxes, moved.boxes, atol=1e-4)


def test_colour_changes_brightness_contrast_and_saturation_within_bounds(batch):
    images = np.empty_like(batch.images)
    images[:, :, :20], images[:, :, 20:] = (60, 60, 60), (140, 90, 60)
    changed = jax.device_get(augment(batch._replace(images=images), DataConfig(colour=0.3)))

    def extra_metrics(images):
        grey = images[:, 0, [0, -1], 0] @ [0.299, 0.587, 0.114]
        spread = np.diff(grey)[:, 0]
        return np.stack(
            [grey.mean(1), spread / grey.mean(1), np.ptp(images[:, 0, -1, 0], 1) / spread]
        )

    factors = extra_metrics(changed.images) / extra_metrics(images)
    assert (np.abs(factors - 1).max(1) < 0.36).all() and (np.ptp(factors, axis=1) > 0.45).all()
    assert np.abs(np.corrcoef(factors)[np.triu_indices(3, 1)]).max() < 0.4
    np.testing.assert_array_equal(changed.images[0], images[0])
    np.testing.assert_array_equal(changed.images[:, 0], changed.images[:, 1])
    np.testing.assert_array_equal(changed.boxes, batch.boxes)
