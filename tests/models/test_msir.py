from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest

import jaxsocial
from jaxsocial.config.files import load_config, presets
from jaxsocial.core.backend import PORTABLE
from jaxsocial.core.rows import Rows
from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError
from jaxsocial.models.base import Context
from jaxsocial.models.msir import MSIR, MSIRConfig
from jaxsocial.models.msir.boxes_only import sample_frames
from jaxsocial.models.msir.cues import People, box_cues
from jaxsocial.models.msir.network import drop_nodes
from jaxsocial.sweeps.spec import read_grid
from tests.graph.reference import assert_gradients
from tests.models import msir_reference, tiny_msir
from tests.models.harness import assert_close, run, weights_and_moments

SPEC = BatchSpec(3, 6, 1, tiny_msir.SCHEMA)
SMALL = {"width": 4, "position_width": 3, "reach": 0.3, "threshold": 0.6}
BOXES = SMALL | {
    "inputs": "geometry",
    "cues": ("x", "count", "crowd", "sides", "neighbours", "motion"),
    "scales": (3,),
    "team_layers": 1,
    "pool_first": True,
    "pooling": "soft",
}


@cache
def scenes():
    """Frames of 0 to 6 people, an empty clip, untracked people, and tracks with several labels."""
    rng = np.random.default_rng(0)
    counts = np.array([[6, 4, 5], [1, 0, 2], [0, 0, 0], [3, 6, 6]])
    mask = np.arange(7) < counts[..., None]
    mask[0, :, 6] = True  # an object
    corner = rng.uniform(0, 100, (*mask.shape, 2))
    track = rng.permuted(np.broadcast_to([-1, -1, 3, 10, 11, 500, 7], mask.shape), axis=-1)
    labelled = mask & (rng.random(mask.shape) < 0.6) & (np.arange(7) < 6)
    return SceneBatch(
        frame_mask=np.ones((4, 3), bool),
        mask=mask,
        boxes=np.float32(np.concatenate([corner, corner + rng.uniform(20, 50, corner.shape)], -1)),
        track=track.astype(np.int32),
        size=np.float32([[200, 150]] * 4),
        box_features=Rows(
            rng.random((mask.size, 6), "f4"), np.arange(mask.size).reshape(mask.shape)
        ),
        frame_features=None,
        labels={
            "activity": np.eye(3, dtype=bool)[[0, 1, 2, 1]],
            "action": np.eye(2, dtype=bool)[rng.integers(2, size=mask.shape)],
        },
        labelled={"activity": np.array([True, True, True, False]), "action": labelled},
        seed=np.zeros(4, np.uint32),
    )


def model_of(settings, spec=SPEC):
    return MSIR.create(MSIRConfig(**settings), spec, PORTABLE, {})


def of_people(scores, batch):
    return scores | {"action": np.asarray(scores["action"])[:, :, :6][batch.mask[..., :6]]}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scales": (3,), "division": "distance", "dilation": 2, "relations": "geometry"}
        | {"pool_first": True, "residual": True, "pooling": "soft"},
        {"scales": (8,), "relations": "similarity", "normalize": False, "pooling": "mean"},
    ],
)
def test_scores_loss_and_gradients_equal_the_loops(settings):
    model, batch = model_of(SMALL | settings), scenes()
    params, stats = weights_and_moments(model, batch)
    stats["centre"] = stats["centre"]._replace(std=np.array([0.2, 0.3]))

    def loop(params):
        return msir_reference.scores_and_loss(model.config, 6, params, stats, batch)

    gradients, scores, loss = run(model, params, stats, batch)
    expected, expected_loss = loop(params)
    assert_close((of_people(scores, batch), loss), (of_people(expected, batch), expected_loss))
    assert_gradients(lambda params: loop(params)[1], params, gradients)


def test_more_slots_and_garbage_in_them_change_nothing():
    settings, batch = BOXES | {"inputs": "both"}, scenes()
    params, stats = weights_and_moments(model_of(settings), batch)

    def wider(x, garbage):
        spoilt = np.where(batch.mask.reshape(*x.shape[:3], *[1] * (x.ndim - 3)), x, garbage)
        return np.insert(spoilt, [6, 6], garbage, axis=2)

    table = np.where(batch.mask.reshape(-1, 1), batch.box_features.table, np.nan)
    padded = batch._replace(
        mask=wider(batch.mask, False),
        boxes=wider(batch.boxes, np.nan),
        track=wider(batch.track, 10),
        box_features=Rows(table, wider(batch.box_features.at, len(table) - 1)),
        labels=batch.labels | {"action": wider(batch.labels["action"], True)},
        labelled=batch.labelled | {"action": wider(batch.labelled["action"], False)},
    )
    plain, other = (
        run(model_of(settings, replace(SPEC, people=people)), params, stats, inputs)
        for people, inputs in ((6, batch), (8, padded))
    )
    assert_close(
        (plain[0], of_people(plain[1], batch)), (other[0], of_people(other[1], batch)), 1e-3
    )


def test_a_mirror_image_with_people_in_another_order_gets_the_mirrored_answer():
    model, batch = model_of(BOXES | {"mirror_average": True}), scenes()
    params, stats = weights_and_moments(model, batch)
    order = [3, 5, 0, 4, 1, 2, 6]
    boxes = batch.boxes[..., [2, 1, 0, 3]] * [-1, 1, -1, 1] + [200, 0, 200, 0]
    moved = {"boxes": np.float32(boxes), "mask": batch.mask, "track": batch.track}

    @jax.jit
    def scores(batch):
        return model.forward(params, batch, Context(stats))["scores"]

    plain = scores(batch)
    mirrored = scores(batch._replace(**{key: x[:, :, order] for key, x in moved.items()}))
    assert np.ptp(plain["activity"][:, 0] - plain["activity"][:, 1]) > 0.01
    np.testing.assert_allclose(mirrored["activity"][:, [1, 0, 2]], plain["activity"], atol=1e-4)
    np.testing.assert_allclose(mirrored["action"], plain["action"][:, :, order], atol=1e-4)


def test_training_on_one_frame_weighs_only_the_people_in_it_and_each_once():
    model, batch = model_of(SMALL | {"scales": (), "train_frames": 1}), scenes()
    params, stats = weights_and_moments(model, batch)
    batch = batch._replace(seed=np.uint32([1, 3, 5, 7]))

    @jax.jit
    def weights(batch):
        context = Context(stats, stage=0)
        outputs = model.forward(params, batch, context)
        frames = sample_frames(batch.mask[..., :6], 1, batch.seed)
        return model.loss(outputs, batch, context)["action"].weights.sum((1, 2)), frames[:, 0]

    totals, frames = jax.device_get(weights(batch))
    for c, t in enumerate(frames):
        mask, track, known = (
            x[c, :, :6] for x in (batch.mask, batch.track, batch.labelled["action"])
        )
        assert mask[t].any() == mask.any()
        tracked = set(track[t, mask[t]]) & set(track[known]) - {-1}
        assert totals[c] == pytest.approx(len(tracked) + (known[t] & (track[t] < 0)).sum())


def test_random_draws_have_their_rates_and_spare_the_seed_0():
    seed, mask = np.arange(400, dtype=np.uint32), np.ones((400, 5, 10), bool)
    draw = jax.jit(lambda: (drop_nodes(mask, 0.3, seed), sample_frames(mask, 2, seed)))
    kept, frames = jax.device_get(draw())
    assert kept[0].all() and kept.mean() == pytest.approx(0.7, abs=0.02)
    assert (frames[:, 0] != frames[:, 1]).all() and np.bincount(frames.ravel()).min() > 120


def test_speed_is_in_heights_a_frame_and_follows_tracks_across_slots_and_gaps():
    x = np.stack([100 + 5.0 * np.arange(5), np.full(5, 300)], axis=1)
    boxes = x[None, ..., None] * [1, 0, 1, 0] + [0, 0, 20, 100]
    track, mask = np.tile([7, 2], (1, 5, 1)), np.ones((1, 5, 2), bool)
    boxes[0, 3], track[0, 3], mask[0, 1, 0] = boxes[0, 3, ::-1], [2, 7], False
    config = MSIRConfig(cues=("motion",), spans=(2,))
    batch = scenes()._replace(boxes=boxes, mask=mask, track=track, size=np.full((1, 2), 400.0))
    cues = jax.jit(lambda: box_cues(People.from_batch(batch), None, config))
    across = np.sinh(cues()[..., 2]) / 30
    np.testing.assert_allclose(across[mask], np.where(track == 7, 0.05, 0)[mask], atol=1e-5)


def test_mirror_average_is_refused_on_appearance():
    with pytest.raises(UserError, match="mirror_average"):
        model_of({"mirror_average": True})


@pytest.mark.parametrize("preset", [name for name in presets() if name.startswith("msir/")])
def test_every_variant_of_a_preset_is_a_config_of_its_own(preset):
    variants = read_grid(preset, {}, {"seed": [0]}, None).variants or {"": {}}
    assert len({repr(load_config(preset, changes)) for changes in variants.values()}) == len(
        variants
    )


@pytest.mark.parametrize("labels", ["activity", "action"])
def test_either_kind_of_label_is_enough(labels):
    schema = replace(tiny_msir.SCHEMA, labels={labels: tiny_msir.GROUPS[labels]})
    model = model_of(SMALL, replace(SPEC, schema=schema))
    shapes = jax.eval_shape(
        lambda *a: run(model, *a), *weights_and_moments(model, scenes()), scenes()
    )
    assert {k: x.shape for k, x in shapes[1].items()} == {labels: scenes().labels[labels].shape}


def test_a_run_scores_clips_and_counts_each_labelled_person(tmp_path):
    data = tiny_msir.dataset(tmp_path / "data")
    result = jaxsocial.train(*tiny_msir.CONFIG, data=data.path, out=tmp_path / "run")
    people = sum((data[row].labels["action"] >= 0).sum() for row in range(20, 24))
    right = result["metrics"]["action/accuracy"] * people
    assert 0 < right < people and right == pytest.approx(round(right))
    assert result["metrics"]["accuracy"] == result["metrics"]["activity/accuracy"]


def test_balance_gives_each_activity_the_same_weight():
    labels = {"activity": np.eye(3)[[0, 0, 0, 1]], "action": np.ones((4, 2))}
    assert MSIR.sample_weights(MSIRConfig(), labels) is None
    np.testing.assert_allclose(
        MSIR.sample_weights(MSIRConfig(balance=True), labels), [1 / 3] * 3 + [1]
    )
