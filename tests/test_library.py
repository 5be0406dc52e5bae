"""`build`, `batches` and the model object. test_every_model.py runs them on all five models."""

import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import fsspec
import jax
import matplotlib
import numpy as np
import pytest

import jaxsocial
from jaxsocial import UserError
from jaxsocial.data.records import Views
from tests.data import ragged
from tests.training.tiny import TINY

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def model(tiny_run):
    return jaxsocial.load(tiny_run)


def rows_of(batches):
    rows = np.concatenate([batch.example for batch in batches])
    return rows[rows >= 0].tolist()


def scores_of(predictions):
    return np.array([list(prediction["scores"].values()) for prediction in predictions])


def test_the_loop_of_the_docs_learns(tmp_path, monkeypatch):
    page = (ROOT / "docs/api.md").read_text()
    loop, use = re.findall(r"^```python\n(.*?)^```", page, re.S | re.M)
    assert len(loop.splitlines()) <= 15
    monkeypatch.chdir(tmp_path)
    jaxsocial.prepare("synthetic", out="scenes")
    exec(loop + use, names := {})
    dataset, trained = names["dataset"], names["trained"]
    tested = [dataset[row] for row in np.flatnonzero(dataset.index.split == "test")]
    [truth] = np.array([list(scene.labels.values()) for scene in tested]).argmax(-1).T
    before, after = (scores_of(m.predict(*tested)).argmax(-1) for m in (names["model"], trained))
    assert (before == truth).mean() < 0.5 and (after == truth).mean() > 0.8
    assert abs(names["saliency"](names["batch"].box_features)).max() > 0


def test_names_are_imported_when_first_used():
    code = (
        "import sys, jaxsocial\n"
        "print(jaxsocial.__version__, 'batches' in dir(jaxsocial))\n"
        "print(*{'jax', 'numpy'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert re.fullmatch(r"\d+\.\d+\.\d+ True\n\n", done.stdout), done.stderr
    page = (ROOT / "docs/api.md").read_text()
    assert all(getattr(jaxsocial, name) and f"`{name}" in page for name in jaxsocial.__all__)
    assert not hasattr(jaxsocial, "Datset")


def test_build_gives_what_train_begins_with(clips, tmp_path):
    settings = TINY | {"seed": 3, "data.fold": "g1", "train.learning_rate": 0, "train.steps": 1}
    jaxsocial.train("msgrm/demo", settings, data=clips, out=tmp_path / "run")
    loaded = jaxsocial.load(tmp_path / "run")
    built = jaxsocial.build("msgrm/demo", settings, data=clips.path)
    assert type(built) is type(loaded) and built.spec == loaded.spec
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6),
        (built.params, built.stats),
        (loaded.params, loaded.stats),
    )
    for split in ("train", "validation", "test"):
        ours, theirs = (rows_of(jaxsocial.batches(clips, m, split)) for m in (built, loaded))
        assert ours == theirs
    assert set(clips.index.group[ours]) == {"g1"}


@pytest.mark.parametrize("batch_size", [5, 36, 50])
def test_an_epoch_has_each_example_once_in_batches_of_one_shape(model, clips, batch_size):
    epoch = list(jaxsocial.batches(clips, model, batch_size=batch_size))
    assert sorted(rows_of(epoch)) == np.flatnonzero(clips.index.split == "train").tolist()
    assert {len(x) for x in jax.tree.leaves(epoch)} == {batch_size}
    last = epoch[-1]
    assert (
        not last.mask[last.example < 0].any() and not last.labelled["act"][last.example < 0].any()
    )
    assert last.box_features.shape == (*last.mask.shape, 6)


def test_seed_and_epoch_decide_all_that_is_random(model, clips):
    def first(split="train", **options):
        return next(jaxsocial.batches(clips, model, split, **options))

    jax.tree.map(np.testing.assert_array_equal, first(seed=4, epoch=1), first(seed=4, epoch=1))
    orders = [first(), first(seed=4), first(epoch=1), first(training=False)]
    assert len({tuple(batch.example.tolist()) for batch in orders}) == 4
    assert first().seed.all() and not orders[-1].seed.any() and not first("test").seed.any()

    apply, batch = jax.jit(model.apply), first()
    without = batch._replace(seed=0 * batch.seed)
    assert not np.allclose(*(apply(model.params, b)["logits"]["act"] for b in (batch, without)))


def test_training_batches_are_mirrored_at_random(model, clips):
    mirrored = []
    for batch in jax.device_get(list(jaxsocial.batches(clips, model))):
        for row, boxes, mask in zip(batch.example, batch.boxes, batch.mask, strict=True):
            if mask.any():
                scene, left = clips[row], boxes[mask][0, 0]
                mirrored.append(not np.isclose(scene.boxes[:, 0], left).any())
                lefts = scene.size[0] - scene.boxes[:, 2] if mirrored[-1] else scene.boxes[:, 0]
                assert np.isclose(lefts, left, atol=1e-3).any()
    assert 0.2 < np.mean(mirrored) < 0.8


def test_the_loss_ignores_padding_and_is_that_of_evaluate(model, clips):
    [batch] = jaxsocial.batches(clips, model, "test")
    assert (batch.example < 0).any()
    noisy = batch._replace(box_features=np.where(batch.mask[..., None], batch.box_features, np.nan))
    loss = jax.jit(model.loss)(model.params, noisy)
    assert loss == pytest.approx(model.run.result["metrics"]["loss"], abs=1e-5)


def test_clips_that_a_run_has_seen_are_not_held_out_in_another_dataset(model, clips, tmp_path):
    other = ragged.write(tmp_path / "data", [e._replace(split="test") for e in ragged.entries()])
    names = other.index.name[rows_of(jaxsocial.batches(other, model, "test"))]
    assert sorted(names) == sorted(clips.index.name[clips.index.split == "test"])
    assert len(rows_of(jaxsocial.batches(other, model, "all"))) == len(clips)
    with pytest.raises(UserError, match="no 'train' examples"):
        jaxsocial.batches(other, model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "tset"}, "Did you mean 'test'"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"epoch": -1}, "epoch must be"),
        ({"seed": 0.5}, "seed must be"),
    ],
)
def test_batches_refuses_bad_options_at_once(model, clips, options, message):
    with pytest.raises(UserError, match=message):
        jaxsocial.batches(clips, model, **options)


def test_a_dataset_must_have_the_features_but_need_not_have_labels(model, clips, tmp_path):
    entries = [e._replace(scene=replace(e.scene, labels={})) for e in ragged.entries(3)]
    bare = ragged.write(tmp_path / "bare", entries, replace(ragged.SCHEMA, labels={}))
    by_name = {p["input"]: p for p in model.predict(clips)}
    want = scores_of([by_name[name] for name in bare.index.name])
    np.testing.assert_allclose(scores_of(model.predict(bare)), want, atol=1e-6)
    assert rows_of(jaxsocial.batches(bare, model, "all")) == [0, 1, 2]
    with pytest.raises(UserError, match="no label group"):
        jaxsocial.batches(bare, model, "train")

    entries = [e._replace(scene=replace(e.scene, box_features=None)) for e in ragged.entries(3)]
    other = ragged.write(tmp_path / "other", entries, replace(ragged.SCHEMA, box_width=0))
    with pytest.raises(UserError, match="0 box features"):
        jaxsocial.batches(other, model)
    with pytest.raises(UserError, match="0 box features"):
        model.predict(other)


def test_records_datasets_and_files_mix(model, clips, tmp_path):
    want = jaxsocial.evaluate(model.path, data=clips, split="all")["predictions"]
    file = ragged.save_clips(tmp_path / "clip.npz", [clips[9]])
    got = model.predict(clips[5], str(clips.path), file, [clips[7], clips[8]])
    assert [p["input"] for p in got[:61]] == ["record 0", *clips.index.name]
    want = [want[5], *want, want[9], want[7], want[8]]
    np.testing.assert_allclose(scores_of(got), scores_of(want), atol=1e-5)


def test_a_record_that_does_not_fit_fails_alone(model, clips):
    good = clips[5]
    bad = {
        "reads a Scene": Views(),
        "3 box features": replace(good, box_features=good.box_features[:, :3]),
        "NaN": replace(good, boxes=good.boxes * np.nan),
        "'track' has shape": replace(good, track=good.track[1:]),
    }
    with pytest.raises(jaxsocial.InputsFailed) as failed:
        model.predict(*bad.values(), good)
    assert [p["input"] for p in failed.value.result["predictions"]] == ["record 4"]
    assert all(part in message for part, message in zip(bad, failed.value.messages, strict=True))
    with pytest.raises(UserError, match="already prepared"):
        model.predict(good, segment=2)
    with pytest.raises(UserError, match=r"model\.apply"):
        model.predict(next(jaxsocial.batches(clips, model)))


def test_replaced_weights_change_the_copy_alone(model, clips):
    before = model.predict(clips[5])
    zeroed = model.replace(params=jax.tree.map(np.zeros_like, model.params))
    assert zeroed.predict(clips[5])[0]["scores"]["act/x"] == pytest.approx(1 / 3)
    assert model.predict(clips[5]) == before
    with pytest.raises(UserError, match="same names and shapes"):
        model.replace(params={"params": model.params})


def test_no_call_changes_a_process_wide_setting(tiny_run, clips, tmp_path):
    def settings():
        handlers = [signal.getsignal(number) for number in sorted(signal.valid_signals())]
        tables = jax.config.values, os.environ, fsspec.config.conf, dict.items(matplotlib.rcParams)
        return [*map(dict, tables), handlers, os.getcwd(), list(sys.path)]

    before = settings()
    built = jaxsocial.build("msgrm/demo", TINY, data=clips)
    epoch = jaxsocial.batches(clips, built)
    next(epoch)
    assert settings() == before  # in the middle of an epoch too
    jaxsocial.train("msgrm/demo", TINY, data=clips, out=tmp_path / "run")
    jaxsocial.evaluate(tiny_run)
    jaxsocial.report(tmp_path / "run")
    jaxsocial.predict(tiny_run, clips[5], render=tmp_path / "page")
    assert settings() == before


def test_build_takes_the_statistics_that_the_weights_of_its_source_expect(model, tiny_run, clips):
    settings = TINY | {"data.fold": "g1"}  # other training clips than the source's
    new = jaxsocial.build("msgrm/demo", settings, data=clips)
    built = jaxsocial.build("msgrm/demo", settings, {"train.init_from": tiny_run}, data=clips)
    assert not jax.tree.all(jax.tree.map(np.allclose, new.stats, model.stats))
    jax.tree.map(
        np.testing.assert_array_equal, (built.params, built.stats), (model.params, model.stats)
    )
