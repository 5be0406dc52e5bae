"""`train.init_from`. At a learning rate of 0, a run's checkpoint shows what it began with."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import jaxsocial
from jaxsocial import UserError
from jaxsocial.data.records import LabelGroup
from jaxsocial.data.store import Dataset, Entry, write_dataset
from jaxsocial.runs.run import Run
from tests.training import toy
from tests.training.tiny import TINY, assert_close, assert_same_run, checkpoint, kept, terminate_at

STILL = "train.learning_rate=0", "seed=1"


@pytest.fixture
def source(plain, tmp_path):
    """A run whose best checkpoint is not its last."""
    settings = {"checkpoint_every": 3, "best_by": "loss", "learning_rate": 0.5}
    plain.train("data.validation=0.3", {"train": settings}, out=tmp_path / "source")
    assert kept(tmp_path / "source")["best"] == 3
    return tmp_path / "source"


def write(path, splits, schema=toy.SCHEMA):
    """Some of the toy's records, under other names."""
    entries = [
        Entry(f"copy{n}", split, "", toy.record(n)) for split in splits for n in splits[split]
    ]
    write_dataset(path, schema, entries, total=len(entries))
    return Dataset(path)


def scored(result):
    return {int(prediction["input"].removeprefix("copy")) for prediction in result["predictions"]}


def test_the_same_model_takes_all_the_best_weights(plain, source, tmp_path, logged):
    plain.train(*STILL, f"train.init_from={source}", out=tmp_path / "run")
    want = checkpoint(source, "best")["params"]
    np.testing.assert_equal(checkpoint(tmp_path / "run")["params"], want)
    assert "loaded 4 of 4 arrays" in logged.text and "Not loaded" not in logged.text


def test_classes_of_other_names_get_a_new_head_of_the_same_shape(plain, source, tmp_path, logged):
    labels = toy.SCHEMA.labels | {"kind": LabelGroup(("c", "b", "a"), False)}
    splits = {"train": range(40, 65), "test": range(65, 70)}
    data = write(tmp_path / "data", splits, replace(toy.SCHEMA, labels=labels))
    plain.train(*STILL, f"train.init_from={source}", data=data, out=tmp_path / "run")
    body, head = checkpoint(source, "best")["params"]["body"], plain.build(seed=1).params["head"]
    assert_close(checkpoint(tmp_path / "run")["params"], {"body": body, "head": head}, 1e-7)
    assert "Not loaded (new, since the labels differ): head." in logged.text


def test_another_width_takes_what_fits_and_names_the_rest(plain, source, tmp_path, logged):
    wider = "model.width=6", f"train.init_from={source}"
    plain.train(*STILL, *wider, out=tmp_path / "run")
    want = plain.build("model.width=6", seed=1).params
    want["head"]["bias"] = checkpoint(source, "best")["params"]["head"]["bias"]
    assert_close(checkpoint(tmp_path / "run")["params"], want, 1e-7)
    assert "Not loaded (new, since their shapes differ): body, head/kernel." in logged.text
    with pytest.raises(UserError, match=r"no weight of \S+ fits"):
        plain.train(*wider, "data.labels=kind", out=tmp_path / "other")


def test_clips_that_any_ancestor_saw_are_never_tested_on(plain, source, views, tmp_path):
    validated = set(Run(source).splits(views)["validation"].tolist())
    splits = {"train": range(40, 65), "validation": range(12), "test": range(12, 30)}
    data, parent = write(tmp_path / "data", splits), source
    # The source's validation clips may choose a checkpoint again.
    validation = validated & set(range(12))
    for run in (tmp_path / "child", tmp_path / "grandchild"):
        result = plain.train(f"train.init_from={parent}", "data.validation=0.1", data=data, out=run)
        assert result["left_out"] == 25 - len(validation) and len(validation) > 0
        assert scored(jaxsocial.evaluate(run)) == set(range(25, 30))
        assert scored(jaxsocial.evaluate(run, split="validation")) == validation
        shutil.rmtree(parent)
        parent = run
    other = write(tmp_path / "other", {"test": range(45)})
    assert scored(jaxsocial.evaluate(parent, data=other)) == set(range(25, 40))


def test_a_resume_needs_no_source(plain, source, tmp_path):
    settings = f"train.init_from={source}", "train.steps=30", "train.checkpoint_every=10"
    plain.train(*settings, out=tmp_path / "unbroken")
    with pytest.raises(SystemExit):
        plain.train(*settings, out=tmp_path / "run", callbacks=[terminate_at(2)])
    assert kept(tmp_path / "run")["latest"] < 30
    shutil.rmtree(source)
    plain.train(*settings, out=tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_source_that_was_overwritten_with_the_test_clips_is_refused(plain, source, tmp_path):
    settings, run = [f"train.init_from={source}"], tmp_path / "run"
    plain.train(*settings, out=run)
    (run / "result.json").unlink()
    shutil.rmtree(run / "checkpoints/6")  # so it must start again
    data = write(tmp_path / "data", {"train": range(5, 30)})
    plain.train(data=data, out=source, overwrite=True)
    with pytest.raises(UserError, match="was trained again, on clips that"):
        plain.train(*settings, out=run)
    result = plain.train(*settings, out=run, overwrite=True)
    assert (result["split"], result["left_out"]) == (None, 5)


def test_a_sweep_trains_runs_with_and_without_a_source_together(plain, source, tmp_path):
    grid, out = {"train.init_from": [None, source]}, tmp_path / "sweep"
    rows = plain.sweep(*STILL, grid=grid, out=out)["rows"]
    got = [checkpoint(out / row["members"][0]["run"])["params"] for row in rows]
    assert_close(got, [plain.build(seed=1).params, checkpoint(source, "best")["params"]], 1e-7)


def test_mistakes_are_refused_and_spare_the_source(plain, source, tiny_run, views, tmp_path):
    for path, message in (
        (tmp_path / "absent", "train.init_from: .* does not exist"),
        (views.path, "is not a jaxsocial run"),
        (tiny_run, "is a run of msgrm, and this is one of plain"),
    ):
        with pytest.raises(UserError, match=message):
            plain.train(f"train.init_from={path}", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match="names the run itself"):
        plain.train(f"train.init_from={source}", out=source, overwrite=True)
    assert Run(source).result


def test_the_weights_keep_the_statistics_that_they_expect(tiny_run, clips, tmp_path):
    settings = TINY | {"train.init_from": tiny_run, "data.fold": "g9", "train.steps": 1}
    jaxsocial.train("msgrm/demo", settings, *STILL, data=clips, out=tmp_path)
    for part in ("params", "moments"):  # though the fold trains on other clips
        np.testing.assert_equal(checkpoint(tmp_path)[part], checkpoint(tiny_run, "best")[part])


def test_build_begins_as_train_does_and_holds_out_no_clip_that_the_source_saw(
    plain, source, views, tmp_path
):
    validated = set(Run(source).splits(views)["validation"].tolist())
    splits = {"train": range(40, 65), "validation": range(12), "test": range(12, 30)}
    data = write(tmp_path / "data", splits)
    built = plain.build(f"train.init_from={source}", data=data)
    assert_close(built.params, checkpoint(source, "best")["params"], 0)
    for split, unseen in ("validation", validated & set(range(12))), ("test", range(25, 30)):
        [batch] = jaxsocial.batches(data, built, split)
        names = data.index.name[batch.example[batch.example >= 0]]
        assert set(names) == {f"copy{n}" for n in unseen}
