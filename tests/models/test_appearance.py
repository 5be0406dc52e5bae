import jax
import numpy as np

from jaxsocial.models.msgrm.appearance import with_features_dropped
from tests.models.scenes import random_batch


def test_feature_dropout_takes_the_same_features_from_all_of_a_training_clip():
    batch, _ = random_batch(box_width=400)
    batch = batch._replace(seed=np.arange(len(batch.mask), dtype=np.uint32))
    dropped = jax.jit(with_features_dropped, static_argnums=1)(batch, 0.25)
    before, after = (np.asarray(b.box_features.take()) for b in (batch, dropped))
    evaluated, trained = (after[c][batch.mask[c]] / before[c][batch.mask[c]] for c in (0, 1))
    np.testing.assert_allclose(evaluated, 1, rtol=1e-6)
    kept = trained[0] > 0
    assert 0.65 < kept.mean() < 0.85
    np.testing.assert_allclose(trained, np.broadcast_to(kept / 0.75, trained.shape), rtol=1e-6)
