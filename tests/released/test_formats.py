"""Each archive holds a synthetic dataset, a run and its scores, as a release wrote them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxsocial
from jaxsocial.data.folds import stored_splits
from jaxsocial.data.store import Dataset
from jaxsocial.runs.migrations import upgrade_result
from jaxsocial.runs.run import Run


@pytest.mark.parametrize("archive", ["version1.tar.gz", "version2.tar.gz"])
def test_a_released_run_gives_the_scores_that_it_gave_then(archive, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(archive), tmp_path, filter="data")
    then = json.loads((tmp_path / "scores.json").read_text())
    now = jaxsocial.evaluate(tmp_path / "run", data=tmp_path / "dataset", split="all")
    # Of single-label groups, it had another definition.
    same = [name for name in then["metrics"] if not name.endswith("balanced_accuracy")]
    assert now["metrics"].keys() == then["metrics"].keys()
    assert all(now["metrics"][k] == pytest.approx(then["metrics"][k], abs=1e-5) for k in same)
    for got, want in zip(now["predictions"], then["predictions"], strict=True):
        assert got["input"] == want["input"]
        assert got["scores"] == pytest.approx(want["scores"], abs=1e-5)


def test_a_released_run_trains_on_with_the_clips_that_it_had(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("version2.tar.gz"), tmp_path, filter="data")
    run, dataset = Run(tmp_path / "run"), Dataset(tmp_path / "dataset")
    stored = json.loads((run.path / "result.json").read_text())["metrics"]
    today = jaxsocial.evaluate(run.path, data=dataset.path)["metrics"]
    assert run.result["metrics"] == pytest.approx(today, abs=1e-5) != stored
    splits = run.splits(dataset)
    config = run.path / "config.yaml"
    assert jaxsocial.train(config, "train.steps=6", data=dataset.path, out=run.path)["step"] == 6
    np.testing.assert_equal(Run(run.path).splits(dataset), splits)
    np.testing.assert_equal(splits, stored_splits(dataset.index))


def test_a_released_score_on_training_clips_is_no_result():
    old = {"split": "train", "metrics": {"accuracy": 1.0}, "validation": {}}
    assert upgrade_result(old, {}, {}) == old | {
        "split": None,
        "metrics": {},
        "training": old["metrics"],
    }
