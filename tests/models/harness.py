"""Runs a network on random weights, without the trainer."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxsocial.data.loading.collate import SceneCollator, ViewsCollator
from jaxsocial.data.loading.sampler import BatchIndices
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.models.base import Context
from tests.graph.reference import assert_gradients, largest_array, random_like
from tests.models import reference

SMALL = {"width": 4, "layers": 1, "scales": (2,), "tau": 0.9}


def collate(dataset, spec, config, rows):
    """A batch of these rows with seed 0. A row of -1 is padding, which holds the last record."""
    kind = ViewsCollator if spec.schema.is_views else SceneCollator
    collator = kind(dataset.schema, spec, config, np.float32)
    arrays = {k: np.zeros((len(rows), *c.shape), c.dtype) for k, c in collator.streamed().items()}
    for index, row in enumerate(rows.tolist()):
        buffers = {key: x[index, ...] for key, x in arrays.items()}
        collator.fill(buffers, dataset[row % len(dataset)], np.zeros((), "u4"))
    indices = BatchIndices(rows, np.zeros(len(rows), "u4"))
    return jax.device_get(jax.jit(collator.assemble)(arrays, indices))


def random_stats(model, batch):
    rng, inputs = np.random.default_rng(1), jax.eval_shape(model.inputs_to_normalize, batch)
    return {
        name: FeatureStats(*jnp.asarray(rng.uniform(0.5, 1.5, (2, values.shape[-1]))))
        for name, (values, _) in inputs.items()
    }


def random_weights(model, batch, context):
    def init(batch):
        batch = batch._replace(precomputed=model.precompute(batch))
        return model.init(jax.random.key(0), batch, context)["params"]

    return random_like(jax.eval_shape(init, batch))


def weights_and_moments(model, batch):
    stats = random_stats(model, batch)
    as_float64 = jax.tree.map(lambda x: np.asarray(x, np.float64), stats)
    return random_weights(model, batch, Context(stats)), as_float64


def total_loss(terms):
    return sum(
        (values * weights).sum(where=weights > 0) / jnp.maximum(weights.sum(), 1e-9)
        for values, weights in terms.values()
    )


def gradients_scores_loss(model, params, stats, batch):
    context = Context(stats, deterministic=True)

    def total(params):
        outputs = model.forward(params, batch, context)
        loss = total_loss(model.loss(outputs, batch, context))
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
