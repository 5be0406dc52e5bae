import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import jaxsocial
from jaxsocial import UserError
from jaxsocial.data.records import LabelGroup
from jaxsocial.runs.run import Run
from tests.data import ragged
from tests.training.tiny import TINY, checkpoint


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "moved")


@pytest.fixture(scope="module")
def evaluation(tiny_run):
    return jaxsocial.evaluate(tiny_run)


def train(clips, out, *changes, **options):
    return jaxsocial.train("msgrm/demo", TINY, *changes, data=clips.path, out=out, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_evaluate_gives_the_metrics_of_training_from_each_test_clip_once(
    tiny_run, clips, evaluation
):
    result, rows = Run(tiny_run).result, np.flatnonzero(clips.index.split == "test")
    assert (evaluation["step"], evaluation["split"]) == (result["checkpoint"], "test")
    assert evaluation["metrics"] == pytest.approx(result["metrics"], abs=1e-6)
    predictions, metrics = evaluation["predictions"], evaluation["metrics"]
    assert [p["input"] for p in predictions] == [f"clip{row}" for row in rows]
    loss = 0
    for name, group in ragged.GROUPS.items():
        known = [
            (p, clips[r].labels)
            for p, r in zip(predictions, rows, strict=True)
            if name in clips[r].labels
        ]
        scores = np.array([[p["scores"][f"{name}/{n}"] for n in group.names] for p, _ in known])
        truth = np.array([labels[name] for _, labels in known])
        assert metrics[f"{name}/map"] == pytest.approx(average_precision_score(truth, scores))
        loss -= np.log(np.where(truth, scores, 1 - scores if group.multi else 1)).sum(1).mean()
    assert metrics["loss"] == pytest.approx(loss, abs=1e-5)
    assert metrics["map"] == pytest.approx((metrics["act/map"] + metrics["mood/map"]) / 2)


def test_another_datasets_labels_are_matched_by_name(run, evaluation, tmp_path):
    groups = {name: replace(g, names=g.names[::-1]) for name, g in reversed(ragged.GROUPS.items())}
    rows = [
        e._replace(scene=replace(e.scene, labels={k: v[::-1] for k, v in e.scene.labels.items()}))
        for e in ragged.entries()
    ]
    other = ragged.write(tmp_path / "data", rows, replace(ragged.SCHEMA, labels=groups))
    before = contents(run)
    assert jaxsocial.evaluate(run, data=other.path) == evaluation
    assert contents(run) == before


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"box_width": 0}, "0 box features, and the run was trained on 6"),
        ({"labels": {"act": ragged.GROUPS["act"]}}, "no label group 'mood'"),
        ({"labels": {"act": LabelGroup(("x", "q"), False)}}, "Unknown 'act' label 'q'"),
        ({"labels": {"act": LabelGroup(("x", "y"), True)}}, "several 'act' labels"),
    ],
)
def test_a_dataset_that_does_not_fit_is_refused(tiny_run, tmp_path, schema, message):
    schema, [entry] = replace(ragged.SCHEMA, **schema), ragged.entries(1)
    features = entry.scene.box_features if schema.box_width else None
    entry = entry._replace(scene=replace(entry.scene, labels={}, box_features=features))
    with pytest.raises(UserError, match=f"does not fit the run.*{message}"):
        jaxsocial.evaluate(tiny_run, data=ragged.write(tmp_path / "data", [entry], schema).path)


def test_a_finished_run_gives_its_result_again_and_is_left_alone(run, clips):
    before = contents(run)
    assert train(clips, run) == Run(run).result
    assert contents(run) == before


def test_a_changed_config_or_dataset_is_refused(run, clips, tmp_path):
    before, other = contents(run), ragged.write(tmp_path / "data", ragged.entries(59))
    with pytest.raises(UserError, match=r"model\.tau was 0\.2 and is now 0\.3.*--overwrite"):
        train(clips, run, "model.tau=0.3")
    with pytest.raises(UserError, match="is not the dataset that it was trained on"):
        train(other, run)
    assert contents(run) == before


def test_a_run_follows_its_moved_dataset(run, clips, tmp_path):
    moved = shutil.copytree(clips.path, tmp_path / "data")
    jaxsocial.train("msgrm/demo", TINY, "data.placement=stream", data=moved, out=run)
    assert jaxsocial.inspect(run)["dataset"] == str(moved)
    shutil.rmtree(moved)
    with pytest.raises(UserError, match=r"no longer at .* Pass --data"):
        jaxsocial.evaluate(run)
    ragged.write(moved, ragged.entries(3))
    with pytest.raises(UserError, match="has changed since training"):
        jaxsocial.evaluate(run)


def test_an_edited_config_neither_resumes_nor_evaluates(run, clips):
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("tau: 0.2", "tau: 0.7"))
    with pytest.raises(UserError, match=r"was edited.*model\.tau"):
        jaxsocial.train(config, data=clips.path, out=run)
    with pytest.raises(UserError, match="was edited"):
        jaxsocial.evaluate(run)


def test_overwriting_with_a_rate_that_diverges(run, clips):
    (run / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"diverged.*after step 1\..*train\.learning_rate"):
        train(clips, run, "train.learning_rate=1e30", overwrite=True)
    assert (run / "notes.txt").exists() and jaxsocial.inspect(run)["diverged"]
    with pytest.raises(UserError, match="no checkpoint"):
        jaxsocial.evaluate(run)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_that_is_no_run_is_never_written_to(clips, overwrite):
    with pytest.raises(UserError, match="is not a jaxsocial run"):
        train(clips, clips.path, overwrite=overwrite)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("jaxsocial_run.json", "{", "damaged"),
        ("jaxsocial_run.json", "[]", "damaged"),
        ("jaxsocial_run.json", json.dumps({"format_version": 99}), "Upgrade"),
        ("checkpoints/kept.json", "", "damaged"),
        ("checkpoints/kept.json", "{}", "damaged"),
        ("checkpoints/*/**/d/*", "", "is damaged .*has changed"),
    ],
)
def test_a_damaged_run_is_one_quiet_message(run, capfd, caplog, file, text, message):
    for path in run.glob(file):
        path.write_text(text)
    with pytest.raises(UserError, match=message):
        jaxsocial.evaluate(run)
    assert not capfd.readouterr().err and not caplog.text


@pytest.mark.parametrize("groups", [["subjective", "objective"], ["objective"]])
def test_srivs_label_groups_train_jointly_or_alone(tmp_path, groups):
    rng = np.random.default_rng(0)
    labels = rng.random((80, 16)) < 0.3
    np.savez(
        tmp_path / "sriv.npz",
        box_features=rng.normal(0, 0.2, (80, 4, 3, 16)) + labels[:, None, None],
        frame_features=rng.normal(size=(80, 4, 5)),
        is_person=[True, True, False],
        labels_subjective=labels[:, :8],
        labels_objective=labels[:, 8:],
    )
    jaxsocial.prepare("features", tmp_path / "sriv.npz", out=tmp_path / "data")
    small = {"model.width": 32, "model.layers": 1, "data.frames": 4, "data.labels": groups}
    result = jaxsocial.train("msgrm/sriv", small, data=tmp_path / "data", out=tmp_path / "run")
    assert result["step"] == 80 * 56 / 32
    assert checkpoint(tmp_path / "run")["params"]["head"]["bias"].shape == (8 * len(groups),)
    for prefix in ["subjective/", "objective/"] if len(groups) == 2 else [""]:
        for name in ("f1_micro", "f1_macro", "balanced_accuracy", "subset_accuracy"):
            assert 0 <= result["metrics"][prefix + name] <= 1
        assert result["metrics"][prefix + "map"] > 0.7  # chance is 0.4
