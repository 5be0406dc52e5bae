"""Runs a network on random weights, without the trainer."""

from functools import partial

import jax
import numpy as np

from jaxsocial.layers.standardized import FeatureStats
from tests.graph.reference import assert_gradients, largest_array, random_like
from tests.models import reference

SMALL = {"width": 4, "layers": 1, "scales": (2,), "tau": 0.9}


def weights_and_moments(model, batch):
    rng, stats = np.random.default_rng(1), {}
    for name, (values, _) in jax.eval_shape(model.inputs_to_normalize, batch).items():
        stats[name] = FeatureStats(*rng.uniform(0.5, 1.5, (2, values.shape[-1])))

    def init(batch, stats):
        batch = batch._replace(precomputed=model.precompute(batch))
        return model.init(jax.random.key(0), batch, stats)["params"]

    return random_like(jax.eval_shape(init, batch, stats)), stats


def gradients_scores_loss(model, params, stats, batch):
    batch = batch._replace(precomputed=model.precompute(batch))

    def total(params):
        outputs = model.apply({"params": params}, batch, stats)
        terms = model.loss(outputs, batch).values()
        loss = sum((values * weights).sum() / weights.sum() for values, weights in terms)
        return loss, (outputs["scores"], loss)

    gradients, (scores, loss) = jax.grad(total, has_aux=True)(params)
    return gradients, scores, loss


def run(model, *arguments):
    return jax.jit(partial(gradients_scores_loss, model))(*arguments)


def assert_close(ours, theirs, atol=2e-5):
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.device_get(ours)))
    jax.tree.map(partial(np.testing.assert_allclose, atol=atol), ours, theirs)


def assert_equals_the_loop(model, batch):
    params, stats = weights_and_moments(model, batch)

    def loop(params):
        return reference.scores_and_loss(model.config, model.spec, params, stats, batch)

    gradients, scores, loss = run(model, params, stats, batch)
    assert_close((scores, loss), loop(params))
    assert_gradients(lambda params: loop(params)[1], params, gradients)


def largest_array_of(model, batch):
    trace = jax.make_jaxpr(partial(gradients_scores_loss, model))
    return largest_array(trace(*weights_and_moments(model, batch), batch).jaxpr)
