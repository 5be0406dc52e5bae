"""Runs a network on random weights, without the trainer."""

from functools import partial

import jax
import numpy as np

from jaxsocial.layers.standardized import Moments
from tests.graph.reference import assert_gradients, largest_array, random_like
from tests.models import reference

SMALL = {"width": 4, "layers": 1, "scales": (2,), "tau": 0.9}


def weights_and_moments(model, batch):
    rng, moments = np.random.default_rng(1), {}
    for name, (values, _) in jax.eval_shape(model.standardized, batch).items():
        moments[name] = Moments(*rng.uniform(0.5, 1.5, (2, values.shape[-1])))

    def init(batch, moments):
        batch = batch._replace(invariants=model.invariants(batch))
        return model.init(jax.random.key(0), batch, moments)["params"]

    return random_like(jax.eval_shape(init, batch, moments)), moments


def gradients_scores_loss(model, params, moments, batch):
    batch = batch._replace(invariants=model.invariants(batch))

    def total(params):
        outputs = model.apply({"params": params}, batch, moments)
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
    params, moments = weights_and_moments(model, batch)

    def loop(params):
        return reference.scores_and_loss(model.config, model.layout, params, moments, batch)

    gradients, scores, loss = run(model, params, moments, batch)
    assert_close((scores, loss), loop(params))
    assert_gradients(lambda params: loop(params)[1], params, gradients)


def largest_array_of(model, batch):
    trace = jax.make_jaxpr(partial(gradients_scores_loss, model))
    return largest_array(trace(*weights_and_moments(model, batch), batch).jaxpr)
