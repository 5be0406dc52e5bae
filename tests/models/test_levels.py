"""One operator on labels of clips, people and pairs, which follow from who stands near whom."""

import itertools
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import jaxsocial
from jaxsocial.core.backend import PORTABLE
from jaxsocial.data.records import LabelGroup, Scene, Schema
from jaxsocial.data.store import Entry
from jaxsocial.models.base import Context
from jaxsocial.models.msgrm import MSGRM, MSGRMConfig
from jaxsocial.runs.run import Run
from tests.data import ragged
from tests.models import harness
from tests.models.scenes import random_batch

GROUPS = {
    "crowded": LabelGroup(("no", "yes"), False),
    "alone": LabelGroup(("no", "yes"), False, level="person"),
    "near": LabelGroup(("no", "yes"), False, level="pair"),
}
PAIRS = np.array(list(itertools.combinations(range(3), 2)), np.int32)
SMALL = {"model.width": 16, "model.layers": 1, "model.scales": 1, "model.lstm": False}


def scene(seed):
    """Three boxes of one size, at any scale, each at one of three spots."""
    rng = np.random.default_rng(seed)
    spot = rng.integers(3, size=3)
    left = 4 * spot + rng.uniform(0, 0.5, 3)
    boxes = np.stack([left, 0 * left, left + 1, 0 * left + 2], -1) * rng.uniform(5, 40)
    near = spot[PAIRS[:, 0]] == spot[PAIRS[:, 1]]
    labels = {"alone": np.bincount(spot)[spot] == 1, "near": near}
    return Scene(
        size=(640, 100),
        source_frames=np.zeros(1, np.int32),
        frame=np.zeros(3, np.int32),
        boxes=boxes.astype(np.float32),
        is_person=np.ones(3, bool),
        category=np.zeros(3, np.int32),
        track=np.arange(3, dtype=np.int32),
        score=np.ones(3, np.float32),
        box_features=None,
        frame_features=None,
        pairs=PAIRS,
        labels={name: np.int32(value) for name, value in labels.items()}
        | {"crowded": np.arange(2) == near.any()},
    )


@pytest.fixture(scope="module")
def spots(tmp_path_factory):
    entries = [Entry(f"c{i}", "train" if i < 200 else "test", "", scene(i)) for i in range(260)]
    schema = Schema(GROUPS, 0, 0, "float32")
    return ragged.write(tmp_path_factory.mktemp("spots") / "data", entries, schema)


def test_edge_features_answer_all_three_levels_with_blind_nodes(spots, tmp_path):
    settings = SMALL | {"model.blind": True, "model.operator": "edgeconv", "train.steps": 400}
    settings |= {"model.operator_args.aggregation": "mean", "data.validation": 0}
    metrics = jaxsocial.train("msgrm/demo", settings, data=spots, out=tmp_path)["metrics"]
    assert all(metrics[f"{group}/accuracy"] > 0.95 for group in GROUPS), metrics

    [answer] = jaxsocial.load(tmp_path).predict(spots[0])
    near = [pair["scores"]["yes"] > 0.5 for pair in answer["pairs"]]
    assert near == (spots[0].labels["near"] == 1).tolist() and len(answer["people"]) == 3


def test_msir_takes_an_operator(spots, tmp_path):
    settings = {"model.name": "msir", "model.width": 16, "model.scales": [], "model.reach": 9}
    settings |= {"model.operator": "gated", "model.dropout": 0, "train.steps": 300}
    settings |= {"data.labels": "alone", "data.validation": 0}
    metrics = jaxsocial.train("msgrm/demo", settings, data=spots, out=tmp_path)["metrics"]
    assert metrics["accuracy"] > 0.95
    assert "gcn" not in jaxsocial.load(tmp_path).params["individuals"]


def test_a_run_that_began_on_clips_alone_trains_on_so(spots, tmp_path, monkeypatch):
    arguments = {"data": spots, "out": tmp_path}
    with monkeypatch.context() as release:
        release.setattr(MSGRM, "levels", ("clip",))
        jaxsocial.train("msgrm/demo", SMALL, "train.steps=2", "data.people=2", **arguments)
    result = jaxsocial.train("msgrm/demo", SMALL, "train.steps=3", "data.people=2", **arguments)
    assert result["step"] == 3 and list(Run(tmp_path).spec.schema.labels) == ["crowded"]


@pytest.mark.parametrize("blind", [True, False])
def test_without_a_graph_a_blind_node_knows_nothing_of_the_others(blind):
    batch, spec = random_batch(box_width=0)
    labels = {"alone": GROUPS["alone"]}
    spec = replace(spec, schema=replace(spec.schema, labels=labels))
    model = MSGRM.create(MSGRMConfig(**harness.SMALL, blind=blind, graph=False), spec, PORTABLE, {})
    params, stats = harness.weights_and_moments(model, batch)
    others = (batch.track != 0)[..., None]

    @jax.jit
    def logits(boxes, params):
        outputs = model.forward(params, batch._replace(boxes=boxes), Context(stats))
        return outputs["logits"]["alone"][batch.mask & (batch.track == 0)]

    logits = partial(logits, params=params)
    moved = logits(np.where(others, 2 * batch.boxes + 70, batch.boxes))
    assert np.allclose(moved, logits(batch.boxes), atol=1e-5) == blind
    np.testing.assert_allclose(logits(3 * batch.boxes - 20), logits(batch.boxes), atol=1e-4)
