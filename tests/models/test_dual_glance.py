"""Dual-Glance against its formulas, and what its answers must not depend on."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import average_precision_score, recall_score

from jaxsocial.core.backend import PORTABLE
from jaxsocial.core.rows import Rows
from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.loading.sampler import training_plans
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.models.base import Context
from jaxsocial.models.dual_glance import DualGlance, DualGlanceConfig, sampling
from tests.models import dual_glance_reference as reference
from tests.models.tiny_dual_glance import GROUP, SCHEMA, photo

PHOTOS = [photo(number) for number in range(24)]
PAPER = DualGlanceConfig(parts=("people", "boxes", "union"), width=8, box_width=4, tau=0.3)
BOXES = replace(PAPER, parts=("boxes",), relative=True, layers=2, first_share=0, pairs=3)
WEIGHTS = {"tie": np.array([1, 2, 3], "f4")}


def spec_for(config, people=4, objects=2, pairs=6, **changes):
    schema = (
        replace(SCHEMA, box_width=0, frame_width=0, pair_width=0) if config == BOXES else SCHEMA
    )
    return BatchSpec(1, people, objects, replace(schema, **changes), pairs)


def slots_of(scene, spec):
    people = scene.is_person.sum()
    return np.r_[:people, spec.people : spec.people + len(scene.frame) - people]


def batch_of(scenes, spec, junk=0.0):
    def padded(shape, empty, values):
        out = np.full((len(scenes), 1, *shape), empty)
        for row, scene in enumerate(scenes):
            at = slots_of(scene, spec) if values in per_box else np.arange(len(scene.pairs))
            out[row, 0, at] = values(scene)
        return out

    def rows(features, mask):
        at = np.where(mask, np.arange(mask.size).reshape(mask.shape), -1)
        return Rows(features.reshape(mask.size, -1), at) if spec.schema.box_width else None

    per_box = [lambda s: True, lambda s: s.boxes, lambda s: s.box_features]
    mask = padded([spec.slots], False, per_box[0])
    pairs = padded([spec.pairs, 2], -1, lambda s: s.pairs)
    classes = padded([spec.pairs], -1, lambda s: s.labels["tie"])
    return SceneBatch(
        frame_mask=np.ones((len(scenes), 1), bool),
        mask=mask,
        boxes=padded([spec.slots, 4], junk, per_box[1]),
        track=None,
        size=np.array([scene.size for scene in scenes], "f4"),
        box_features=rows(padded([spec.slots, 6], junk, per_box[2]), mask),
        frame_features=np.stack([s.frame_features for s in scenes])
        if spec.schema.box_width
        else None,
        labels={"tie": classes[..., None] == np.arange(3)},
        labelled={"tie": classes >= 0},
        seed=np.arange(1, 2 * len(scenes), 2, dtype="u4"),
        pairs=pairs,
        pair_features=rows(
            padded([spec.pairs, 5], junk, lambda s: s.pair_features), pairs[..., 0] >= 0
        ),
    )


@cache
def weights_for(config):
    """Random ones throughout: the second glance begins at zero, which would hide it."""
    spec, rng = spec_for(config), np.random.default_rng(0)
    network, batch = DualGlance.create(config, spec, PORTABLE, {}), batch_of(PHOTOS, spec)
    measured = jax.eval_shape(network.inputs_to_normalize, batch)
    stats = {
        k: FeatureStats(*rng.uniform(0.5, 1, (2, x.shape[-1]))) for k, (x, _) in measured.items()
    }
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), batch, Context(stats)))
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape), shapes["params"]), stats


@cache
def inference(config, *slots, **changes):
    spec, (params, stats) = spec_for(config, *slots, **changes), weights_for(config)
    network = DualGlance.create(config, spec, PORTABLE, {})
    infer = jax.jit(lambda batch: network.apply({"params": params}, batch, Context(stats)))
    return lambda scenes, junk=0.0: jax.device_get(infer(batch_of(scenes, spec, junk)))


@pytest.mark.parametrize(
    "config",
    [
        PAPER,
        BOXES,
        replace(PAPER, parts=("people", "image"), second_glance=False),
        replace(PAPER, first_glance=False, attention=False),
    ],
    ids=["paper", "boxes", "global", "rcnn"],
)
def test_it_follows_the_formulas(config):
    outputs, (params, stats) = inference(config)(PHOTOS), weights_for(config)
    contexts = []
    for row, scene in enumerate(PHOTOS):
        scene = replace(scene, box_features=None) if config == BOXES else scene
        for index in range(len(scene.pairs)):
            logits, attention = reference.pair(params, config, stats, scene, index)
            np.testing.assert_allclose(outputs["logits"]["tie"][row, 0, index], logits, atol=2e-4)
            if config.second_glance:
                ours = outputs["attention"][row, 0, index, slots_of(scene, spec_for(config))]
                np.testing.assert_allclose(ours, attention, atol=1e-5)
                contexts.append((np.count_nonzero(attention), len(attention) - 2))
    if config.second_glance:  # pairs with no regions, with all, and with some that overlap too much
        assert {(0, 0), (1, 2), (2, 2)} <= set(contexts)


def test_neither_a_pairs_order_nor_its_label_nor_the_other_pairs_count():
    def last_pair_turned(scene):
        changes = {"pairs": scene.pairs[-1:, ::-1], "pair_features": scene.pair_features[-1:]}
        return replace(scene, **changes, labels={"tie": np.full(len(changes["pairs"]), -1)})

    plain, turned = map(inference(PAPER), (PHOTOS, list(map(last_pair_turned, PHOTOS))))
    for row, scene in enumerate(PHOTOS):
        if len(scene.pairs):
            ours, theirs = turned["scores"]["tie"][row, 0, 0], plain["scores"]["tie"][row, 0]
            np.testing.assert_allclose(ours, theirs[len(scene.pairs) - 1], atol=1e-6)


def test_a_batch_without_pairs_gives_finite_outputs():
    outputs = inference(PAPER)([PHOTOS[0]] * len(PHOTOS))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(outputs))


def test_padding_changes_neither_the_loss_nor_its_gradient():
    config = replace(PAPER, relative=True, first_share=0, pairs=3)

    def step(spec, junk):
        network, (params, stats) = (
            DualGlance.create(config, spec, PORTABLE, {}),
            weights_for(config),
        )

        context = Context(stats, WEIGHTS, stage=0)

        def loss(params, batch):
            outputs = network.apply({"params": params}, batch, context)
            values, weights = network.loss(outputs, batch, context)["tie"]
            return (values * weights).sum()

        return jax.jit(jax.value_and_grad(loss))(params, batch_of(PHOTOS, spec, junk))

    tight, loose = step(spec_for(config), 0.0), step(spec_for(config, 7, 5, 11), np.nan)
    for ours, theirs in zip(*map(jax.tree.leaves, (tight, loose)), strict=True):
        assert np.any(ours)
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3, equal_nan=False)


def test_a_run_without_image_sizes_ignores_them_and_the_padding():
    infer = inference(BOXES, 7, 5, 11, sized=False)
    moved = [replace(scene, size=(999, 400), boxes=scene.boxes * 2 + 30) for scene in PHOTOS]
    ours, theirs = infer(PHOTOS), infer(moved, np.nan)
    np.testing.assert_allclose(ours["scores"]["tie"], theirs["scores"]["tie"], atol=1e-4)


@pytest.mark.parametrize("balance", [0, 1])
def test_batches_are_balanced_and_half_of_their_pairs_swapped(balance):
    batch, config = batch_of(PHOTOS, spec_for(BOXES)), replace(BOXES, balance=balance)
    counts = {"tie": batch.labels["tie"].sum((1, 2))}
    total = np.cumsum(sampling.image_weights(config, counts), dtype=float)
    [plan] = training_plans(
        [np.arange(24)], [0], np.zeros((1, 1), int), 12_000, [total / total[-1]]
    )
    batch = jax.tree.map(lambda x: x[plan.example[0]], batch)._replace(seed=plan.seed[0])
    drawn = jax.jit(sampling.draw_pairs, static_argnums=2)(
        batch, sampling.class_weights(config, counts), 2
    )
    labels = jnp.take_along_axis(batch.labels["tie"], drawn.indices[..., None], axis=2)
    frequencies = np.full(3, 1 / 3) if balance else counts["tie"].sum(0) / counts["tie"].sum()
    assert labels.any(-1).all()
    np.testing.assert_allclose(labels.mean((0, 1, 2)), frequencies, atol=0.015)
    assert np.mean(drawn.pairs[..., 0] > drawn.pairs[..., 1]) == pytest.approx(0.5, abs=0.015)


def test_recall_and_map_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    scores, true = rng.random((90, 3)), rng.integers(0, 3, 90)
    metrics = DualGlance.metrics(scores, np.eye(3, dtype=bool)[true], GROUP)
    recalls = recall_score(true, scores.argmax(1), average=None)
    assert [metrics[f"recall_{name}"] for name in GROUP.names] == pytest.approx(recalls)
    assert metrics["mean_recall"] == pytest.approx(recalls.mean())
    assert metrics["map"] == pytest.approx(average_precision_score(np.eye(3)[true], scores))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parts": ("union",)}, "Nothing describes 'union'"),
        ({"parts": ("scene",)}, "scene_backbone.weights"),
        ({"first_glance": False, "second_glance": False}, "model.first_glance or"),
    ],
)
def test_a_model_that_cannot_be_built_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        DualGlance.create(replace(BOXES, **changes), spec_for(BOXES), PORTABLE, {})
