"""What holds for all five models outside the trainer, on random weights and seeded data."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from scipy.special import expit, softmax

from jaxsocial.config.files import load_config
from jaxsocial.core.backend import PORTABLE, Backend
from jaxsocial.core.rows import Rows
from jaxsocial.data.spec import BatchSpec
from jaxsocial.models import find_model
from jaxsocial.models.base import Context
from tests.models.harness import assert_close, collate, random_stats, random_weights, total_loss

PLAIN = Backend(custom_gradients=False)
SETTINGS = {
    "msgrm": {"model.inputs": "both", "model.links": "track"},
    "msir": {"model.inputs": "both", "model.scales": [2], "model.cues": ["place", "motion"]},
    "dual_glance": {},
    "film_tagger": {"model.tokens": "learned", "model.held_out": 0.5},
    "subspace": {},
}
ROWS = np.arange(16, dtype=np.int32)
SEEDS = 2 * ROWS.astype(np.uint32) + 1
every_model = pytest.mark.parametrize("name", SETTINGS)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    @cache
    def case(name):
        tiny, kind = import_module(f"tests.models.tiny_{name}"), find_model(name)
        dataset = tiny.dataset(tmp_path_factory.mktemp(name) / "data")
        config = load_config(tiny.CONFIG[0], tiny.CONFIG[1] | SETTINGS[name])
        spec = BatchSpec.of(config.data, dataset.schema, dataset.index, kind.levels, False, True)
        labels = {group: dataset.label_counts[group][ROWS] for group in spec.schema.labels}
        buffers = kind.fit(config.model, spec, labels, [dataset[row] for row in ROWS.tolist()])
        model = kind.create(config.model, spec, PLAIN, {})
        batch = collate(dataset, spec, config.data, ROWS)
        context = Context(random_stats(model, batch), jax.tree.map(jnp.asarray, buffers))
        params = jax.tree.map(lambda x: x / 2, random_weights(model, batch, context))
        if name == "film_tagger":  # a random calibration would make the scores all but uniform
            params["tagger"]["calibration"] = np.zeros(2, "f4")
        run = jax.jit(lambda batch: outputs_and_gradients(model, params, batch, context))
        return SimpleNamespace(
            model=model, params=params, context=context, batch=batch, run=run, result=run(batch)
        )

    return case


def float_inputs(batch):
    if hasattr(batch, "vectors"):
        return {"vectors": batch.vectors}
    return {"boxes": batch.boxes, "table": batch.box_features.table}


def with_inputs(batch, inputs):
    if "vectors" in inputs:
        return batch._replace(**inputs)
    features = Rows(inputs["table"], batch.box_features[1])
    return batch._replace(boxes=inputs["boxes"], box_features=features)


def outputs_and_gradients(model, params, batch, context):
    def loss(params, inputs):
        changed = with_inputs(batch, inputs)
        outputs = model.forward(params, changed, context)
        return total_loss(model.loss(outputs, changed, context)), outputs

    (value, outputs), gradients = jax.value_and_grad(loss, (0, 1), True)(
        params, float_inputs(batch)
    )
    kept = {key: outputs[key] for key in ("logits", "scores", "embedding")}
    return kept | {"loss": value, "gradients": gradients[0], "input_gradients": gradients[1]}


@every_model
def test_outputs_have_logits_scores_and_an_embedding(cases, name):
    case = cases(name)
    result = jax.device_get(case.result)
    assert result["embedding"].ndim == 2 and len(result["embedding"]) == len(ROWS)
    assert result["embedding"].std(0).any()
    for key, group in case.model.spec.schema.labels.items():
        logits = result["logits"][key]
        assert logits.shape == case.batch.labels[key].shape
        expected = expit(logits) if group.multi else softmax(logits, axis=-1)
        np.testing.assert_allclose(result["scores"][key], expected, atol=1e-6)


@every_model
def test_the_loss_of_a_training_batch_reaches_every_weight(cases, name):
    case = cases(name)
    gradients = flatten_dict(jax.device_get(case.run(case.batch._replace(seed=SEEDS))["gradients"]))
    assert all(np.isfinite(x).all() for x in gradients.values())
    assert [path for path, x in gradients.items() if not x.any()] == []


@every_model
def test_dropout_follows_each_examples_seed(cases, name):
    case, seeds = cases(name), SEEDS * (ROWS % 2 == 1)
    group = next(iter(case.batch.labels))
    plain, random = (
        np.asarray(result["logits"][group])
        for result in (case.result, case.run(case.batch._replace(seed=seeds)))
    )
    np.testing.assert_array_equal(random[::2], plain[::2])
    assert np.abs(random[1::2] - plain[1::2]).max() > 1e-3


@every_model
def test_the_fast_deterministic_path_gives_the_same_scores_and_loss(cases, name):
    case = cases(name)
    model, context = case.model.clone(backend=PORTABLE), case.context.replace(deterministic=True)

    def evaluate(batch):
        outputs = model.forward(case.params, batch, context)
        return outputs["scores"], total_loss(model.loss(outputs, batch, context))

    assert_close(jax.jit(evaluate)(case.batch), (case.result["scores"], case.result["loss"]))


@every_model
def test_gradients_to_the_inputs_equal_jvp_and_finite_differences(cases, name):
    case, rng = cases(name), np.random.default_rng(0)
    inputs, gradients = float_inputs(case.batch), jax.device_get(case.result["input_gradients"])
    assert all(np.isfinite(x).all() and x.any() for x in jax.tree.leaves(gradients))
    # Along the gradient's signs the change is large, so that rounding does not hide it.
    direction = jax.tree.map(lambda x: np.sign(x) * rng.random(x.shape, "f4"), gradients)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradients, direction)))

    def loss(inputs):
        batch = with_inputs(case.batch, inputs)
        outputs = case.model.forward(case.params, batch, case.context)
        return total_loss(case.model.loss(outputs, batch, case.context))

    def moved(step):
        shifted = jax.tree.map(lambda x, d: x + np.float32(step) * d, inputs, direction)
        return case.run(with_inputs(case.batch, shifted))["loss"]

    tangent = jax.jit(lambda: jax.jvp(loss, (inputs,), (direction,))[1])()
    assert tangent == pytest.approx(slope, rel=1e-3)
    assert (moved(1e-3) - moved(-1e-3)) / 2e-3 == pytest.approx(slope, rel=0.05)


def in_slots(batch, groups, order):
    """Returns the batch with slot i taken from slot `order[i]`. A -1 is a new slot of garbage."""

    def moved(x, garbage):
        real = batch.mask[:, :, order] & (order >= 0)
        return np.where(real.reshape(*real.shape, *[1] * (x.ndim - 3)), x[:, :, order], garbage)

    table, rows = batch.box_features
    table = np.concatenate([table, np.full_like(table[:1], np.nan)])
    people = [key for key, group in groups.items() if group.level == "person"]
    new_slot = np.array([order.tolist().index(slot) for slot in range(batch.mask.shape[2])] + [-1])
    return batch._replace(
        mask=moved(batch.mask, False),
        boxes=moved(batch.boxes, np.float32(np.nan)),
        track=moved(batch.track, 1),
        box_features=Rows(table, moved(rows, len(table) - 1)),
        labels=batch.labels | {key: moved(batch.labels[key], True) for key in people},
        labelled=batch.labelled | {key: moved(batch.labelled[key], False) for key in people},
        pairs=None if batch.pairs is None else new_slot[batch.pairs].astype(np.int32),
    )


def shuffled_and_padded(case, rng):
    """Returns the spec and the batch with more slots, in a random order, and NaN in the empty."""
    spec, batch = case.model.spec, case.batch
    if not spec.schema.is_views:
        people, objects = np.r_[: spec.people, -1, -1], np.r_[spec.people : spec.slots, -1]
        order = np.r_[rng.permutation(people), rng.permutation(objects)]
        wider = replace(spec, people=len(people), objects=len(objects))
        return wider, in_slots(batch, spec.schema.labels, order)

    def widened(x, empty):
        x = np.concatenate([x, np.full_like(x[:, :1], empty)], axis=1)
        return x[:, np.random.default_rng(0).permutation(x.shape[1])]

    present = {key: widened(x, False) for key, x in batch.present.items()}
    vectors = {
        key: np.where(present[key][..., None], widened(x, 0), np.nan)
        for key, x in batch.vectors.items()
    }
    ids = {key: widened(x, -1) for key, x in batch.ids.items()}
    return spec, batch._replace(vectors=vectors, present=present, ids=ids)


@every_model
def test_padding_garbage_and_the_order_of_nodes_change_no_answer_or_gradient(cases, name):
    case = cases(name)
    groups = case.model.spec.schema.labels
    spec, batch = shuffled_and_padded(case, np.random.default_rng(0))
    model = case.model.clone(spec=spec)
    changed = jax.jit(lambda: outputs_and_gradients(model, case.params, batch, case.context))()

    def comparable(result):
        scores = {k: x for k, x in result["scores"].items() if groups[k].level != "person"}
        return scores, result["embedding"], result["loss"], result["gradients"]

    assert_close(comparable(changed), comparable(case.result), atol=2e-4)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(changed["input_gradients"]))


@every_model
def test_label_smoothing_and_class_weights_reach_the_loss(cases, name):
    case = cases(name)
    batch, groups = case.batch._replace(seed=SEEDS), case.model.spec.schema.labels
    weights = {key: jnp.arange(1.0, len(group.names) + 1) for key, group in groups.items()}
    state = jnp.ones((len(ROWS), case.model.example_width(case.model.config)))
    training = case.context.replace(stage=0, state=state)

    @jax.jit
    def terms(smoothing, weights):
        context = training.replace(label_smoothing=smoothing, class_weights=weights)
        terms = case.model.loss(case.model.forward(case.params, batch, context), batch, context)
        return {key: total_loss({key: term}) for key, term in terms.items()}

    ones = jax.tree.map(jnp.ones_like, weights)
    plain = terms(0.0, ones)
    for other in (terms(0.3, ones), terms(0.0, weights)):
        assert sum(abs(other[key] - plain[key]) > 1e-5 for key in plain) == len(groups)


HEADS = {
    "msgrm": "head/kernel head/bias object_head attention/kernel attention/bias",
    "msir": "head_0/kernel head_0/bias head_1/kernel head_1/bias",
    "dual_glance": "first/head/kernel first/head/bias second/head second/head_bias",
    "film_tagger": "corrector/table tagger/calibration "
    + " ".join(f"tagger/head{n}/{leaf}" for n in range(3) for leaf in ("kernel", "bias")),
    "subspace": "bias graph/vectors",
}


@every_model
def test_heads_are_the_weights_that_depend_on_the_labels(cases, name):
    case = cases(name)
    heads = {"/".join(path) for path in flatten_dict(case.params) if case.model.is_head(path)}
    assert heads == set(HEADS[name].split())
