"""Settings that a config accepts have their effect."""

from __future__ import annotations  # as a user's module may: its annotations are then text

from dataclasses import dataclass, replace

import flax.linen as nn
import numpy as np
import pytest

import jaxsocial
from jaxsocial.config.fields import apply, setting
from jaxsocial.data.records import LabelGroup
from jaxsocial.metrics import find_metric
from jaxsocial.models import MODELS, find_model
from jaxsocial.models.base import Model
from jaxsocial.training.evaluation import metric_names
from tests.training import toy
from tests.training.tiny import TINY, checkpoint


@dataclass(frozen=True)
class GainConfig(toy.ToyConfig):
    gain: int = setting(1, low=1, traced=True)
    shift: float | None = setting(None, traced=True)


class Gained(Model):
    Config = GainConfig
    reads_views = True

    @nn.compact
    def __call__(self, batch, context):
        x = batch.vectors["画面"].sum(1) + (self.config.shift or 0)
        return {"logits": {"kind": self.config.gain * nn.Dense(3)(x)}}


def test_annotations_that_are_text_still_convert_and_check():
    config = apply(GainConfig(), {"gain": "3", "shift": "1e-1"})
    assert (config.gain, config.shift) == (3, 0.1)
    with pytest.raises(jaxsocial.UserError, match="'gain' must be at least 1"):
        apply(GainConfig(), {"gain": "0"})


def test_a_sweep_trains_each_value_of_a_traced_setting_that_is_no_float(tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "toy", Gained)
    (config := tmp_path / "toy.yaml").write_text(
        "model.name: toy\ndata.labels: kind\ntrain.steps: 2"
    )
    data = toy.write(tmp_path / "data").path
    rows = jaxsocial.sweep(config, data=data, out=tmp_path / "s", grid=["model.gain=1,50"])["rows"]
    solo = jaxsocial.train(config, "model.gain=50", data=data, out=tmp_path / "run")
    assert rows[1]["mean"]["loss"] == pytest.approx(solo["metrics"]["loss"], rel=1e-4)
    assert rows[1]["mean"]["loss"] > 2 * rows[0]["mean"]["loss"]


def test_a_rate_of_zero_for_every_group_moves_no_weight(clips, tmp_path):
    rates = {f"train.learning_rates.{group}": 0 for group in find_model("msgrm").param_groups}
    settings = TINY | rates | {"train.steps": 2, "train.checkpoint_every": 1}
    jaxsocial.train("msgrm/demo", settings, data=clips.path, out=tmp_path)
    first, last = (checkpoint(tmp_path, step)["params"] for step in (1, 2))
    assert {"appearance", "object_head"} <= first.keys()
    np.testing.assert_equal(first, last)


def test_the_recall_of_any_class_can_choose_a_checkpoint():
    groups = {"relation": LabelGroup(("friends", "family", "Couple"), False, "pair")}
    names = metric_names(groups, find_model("dual_glance"))
    assert find_metric("recall_couple", names) == "recall_Couple"
    many = {"relation": replace(groups["relation"], names=tuple(map(str, range(10_000))))}
    assert len(metric_names(many, find_model("dual_glance"))) < 20
