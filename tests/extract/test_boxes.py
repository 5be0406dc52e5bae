import jax
import numpy as np
import pytest
from scipy.special import softmax

from jaxsocial.extract.detect import DUPLICATE_IOU, select_boxes

GRID = 20


def covered(box):
    """The box as a set of grid cells, so that overlap is a matter of counting."""
    x1, y1, x2, y2 = np.clip(box, 0, GRID)
    return {(x, y) for x in range(x1, x2) for y in range(y1, y2)}


@pytest.mark.parametrize(("people", "objects"), [(3, 5), (40, 0)])
def test_selection_equals_greedy_suppression(people, objects):
    rng = np.random.default_rng(0)
    limits = {"person": 1, "people": people, "objects": objects, "threshold": 0.6}
    select = jax.jit(lambda logits, boxes: select_boxes(logits, boxes, **limits))
    for _ in range(20):
        corners = rng.choice([-12, 0, 3, 12], (30, 2))
        boxes = np.hstack([corners, corners + rng.choice([11, 13], (30, 2))])
        logits = rng.normal(0, 2, (30, 4)).astype(np.float32)
        chances = softmax(logits, -1)[:, :-1]
        kept = {True: [], False: []}
        for i in np.argsort(-chances.max(1)):
            cells, same_kind = covered(boxes[i]), kept[chances[i].argmax() == 1]
            others = [covered(boxes[j]) for j in same_kind]
            is_new = all(len(cells & o) / len(cells | o) <= DUPLICATE_IOU for o in others)
            if cells and is_new and chances[i].max() > 0.6:
                same_kind.append(i)
        expected = kept[True][:people] + kept[False][:objects]
        got = jax.device_get(select(logits, boxes / GRID))
        assert got.filled[:people].sum() == len(kept[True][:people])
        np.testing.assert_allclose(got.score[got.filled], chances[expected].max(1), rtol=1e-5)
        np.testing.assert_array_equal(got.category[got.filled], chances[expected].argmax(1))
        np.testing.assert_allclose(got.boxes[got.filled], np.clip(boxes[expected] / GRID, 0, 1))
