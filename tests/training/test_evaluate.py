"""No clip that a run has seen counts as held out. Labels are noise, which the model memorises."""

import json
import shutil

import numpy as np
import pytest

import jaxsocial
from jaxsocial import UserError
from jaxsocial.data.store import Dataset
from jaxsocial.runs.run import Run

SETTINGS = "model.width=8", "model.layers=1", "model.scales=[1]", "train.steps=4"
FEATURES = np.random.default_rng(0).normal(size=(80, 1, 2, 16)).astype("f4")
LABELS = np.arange(80) % 4


def prepare(path, rows, *settings, prefix="clip", labels=LABELS, **columns):
    rows = np.asarray(rows)
    names = [f"{prefix}{row}_{n}" for n, row in enumerate(rows)]
    source = path.with_suffix(".npz")
    np.savez(source, box_features=FEATURES[rows], labels=labels[rows], name=names, **columns)
    jaxsocial.prepare("features", source, *settings, out=path, overwrite=True)
    return path


def rows_of(names):
    return {int(name.removeprefix("clip").removeprefix("copy").split("_")[0]) for name in names}


def scored(result):
    return rows_of(prediction["input"] for prediction in result["predictions"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seen")
    data = prepare(folder / "data", range(40), group=[f"g{n // 8}" for n in range(40)])
    jaxsocial.train("msgrm/demo", *SETTINGS, "data.fold=g0", data=data, out=folder / "run")
    return folder / "run"


def test_renamed_relabelled_and_rounded_copies_are_left_out(run, tmp_path):
    data = prepare(
        tmp_path / "d", range(60), "dtype=bfloat16", prefix="copy", labels=(LABELS + 1) % 4
    )
    result = jaxsocial.evaluate(run, data=data, split="all")
    assert scored(result) == {*range(8), *range(40, 60)}
    assert (result["trained_on"], result["left_out"]) == (0, 32)
    index = Dataset(data).index
    unseen = rows_of(index.name[index.split == "test"]) - set(range(8, 40))
    assert scored(jaxsocial.evaluate(run, data=data)) == unseen


def test_a_fold_is_tested_again_after_a_label_was_mended(run, tmp_path):
    labels = np.concatenate([[1], LABELS[1:]])
    groups = [f"g{n // 8}" for n in range(40)]
    data = prepare(tmp_path / "d", range(40), labels=labels, group=groups)
    assert scored(jaxsocial.evaluate(run, data=data)) == set(range(8))


def test_data_that_was_all_seen_is_refused_and_training_clips_are_counted(run, tmp_path):
    with pytest.raises(UserError, match="trained or validated on every clip"):
        jaxsocial.evaluate(run, data=prepare(tmp_path / "d", range(8, 40)))
    assert jaxsocial.evaluate(run, split="all")["trained_on"] == 24


def test_a_released_run_asks_its_dataset_what_it_has_seen(run, tmp_path):
    old = shutil.copytree(run, tmp_path / "old")
    (old / "splits.npz").unlink()
    manifest = json.loads((old / "jaxsocial_run.json").read_text()) | {"format_version": 2}
    (old / "jaxsocial_run.json").write_text(json.dumps(manifest))
    data = prepare(tmp_path / "d", range(50))
    assert scored(jaxsocial.evaluate(old, data=data, split="all")) == {*range(8), *range(40, 50)}
    (old / "jaxsocial_run.json").write_text(json.dumps(manifest | {"dataset": str(data)}))
    with pytest.raises(UserError, match="prepared again"):
        jaxsocial.evaluate(old, data=data)


def test_given_test_clips_that_are_copies_leave_no_score(tmp_path):
    data = prepare(tmp_path / "d", [*range(24), *range(8)], split=["train"] * 24 + ["test"] * 8)
    settings = (*SETTINGS, "data.validation=0")
    result = jaxsocial.train("msgrm/demo", *settings, data=data, out=tmp_path / "run")
    assert (result["split"], result["metrics"], result["left_out"]) == (None, {}, 8)
    again = jaxsocial.evaluate(tmp_path / "run")
    assert (again["split"], again["metrics"], again["predictions"]) == (None, {}, [])
    assert jaxsocial.evaluate(tmp_path / "run", split="train")["trained_on"] == 24


def test_an_undefined_metric_chooses_no_checkpoint(tmp_path):
    splits = ["validation" if n % 4 == 0 and n > 20 else "train" for n in range(40)]
    data = prepare(tmp_path / "d", range(40), split=splits)
    settings = (*SETTINGS, "train.best_by=map", "train.checkpoint_every=1")
    result = jaxsocial.train("msgrm/demo", *settings, data=data, out=tmp_path / "run")
    assert (result["validation"]["map"], result["checkpoint"]) == (None, 4)
    assert Run(tmp_path / "run").result == result
