import json
import shutil
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as orbax

import jaxsocial
from jaxsocial.config.fields import parse_pairs
from jaxsocial.config.files import load_config
from jaxsocial.data.loading.loaders import ResidentLoader, StreamedLoader
from jaxsocial.data.store import Dataset
from jaxsocial.runs.run import Run
from jaxsocial.runtime import devices
from jaxsocial.sweeps import train
from jaxsocial.training.commands import make_step_fns
from jaxsocial.training.compile import MeshFns, compile_training, make_mesh_fns, step_bytes
from jaxsocial.training.loop import RunSpec, fit
from jaxsocial.training.sharding import BatchFeed

SMALL = [
    *("model.width=8", "model.layers=1", "model.scales=[2]"),
    *("train.steps=20", "train.batch_size=6", "train.checkpoint_every=10", "data.validation=0.3"),
    *("train.learning_rate=0.01", "train.precision=float32"),
]
# Five members, which fill neither four devices nor equal groups.
FIVE = """
base: msgrm/demo
sweep:
  variants:
    plain:
    slow: {train.weight_decay: 0.1, train.warmup: 0.5}
    near: {model.tau: 1.0}
    dropped: {model.dropout: 0.3}
    wild: {train.weight_decay: 1e30}
"""
CROSSED = ["seed=1,2", "data.fold=0,2", "train.learning_rate=0.003,0.02"]


def members(result):
    return [member for row in result["rows"] for member in row["members"]]


def weights(run):
    return jax.tree.leaves(orbax.load(run / "checkpoints" / "20")["params"])


def distance(one, other):
    return max(np.abs(a - b).max() for a, b in zip(weights(one), weights(other), strict=True))


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.fixture(scope="module")
def fns(data):
    return make_step_fns(load_config("msgrm/demo", parse_pairs(SMALL)), Dataset(data))


@pytest.fixture(scope="module")
def alone(data, fns, tmp_path_factory):
    """Trains a member's config by itself on one device, as `train` does."""
    dataset = Dataset(data)
    compiled = compile_training(fns, dataset, mesh=devices.make_mesh(1, jax.devices()[:1]))

    def alone(member):
        config, out = Run(member).config, tmp_path_factory.mktemp("alone")
        run = Run.begin(out, config, dataset, fns.spec, False)
        fit(compiled, [RunSpec(run, run.splits(dataset))])
        return run

    return alone


@pytest.fixture(scope="module")
def five(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("five")
    (folder / "five.yaml").write_text(FIVE)
    result = jaxsocial.sweep(folder / "five.yaml", *SMALL, data=data, out=folder / "out")
    return folder, result


@pytest.fixture(scope="module")
def crossed(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("crossed") / "out"
    return out, crossed_sweep(data, out)


def crossed_sweep(data, out, grid=CROSSED, **more):
    fixed = [setting for setting in SMALL if "learning_rate" not in setting]
    return jaxsocial.sweep("msgrm/demo", *fixed, data=data, out=out, grid=grid, **more)


def test_members_equal_runs_made_alone(five, crossed, alone):
    runs = [
        (out / member["run"], member)
        for out, result in ((five[0] / "out", five[1]), crossed)
        for member in members(result)
        if member["state"] == "done"
    ]
    assert len(runs) == 4 + 8
    for index, (path, member) in enumerate(runs):
        single = alone(path)
        assert distance(path, single.path) < 1e-5
        assert member["metrics"] == pytest.approx(single.result["metrics"], abs=1e-5)
        for other, _ in runs[:index]:  # each setting took effect
            assert distance(path, other) > 1e-4


def test_a_diverged_member_is_marked(five):
    *sound, wild = five[1]["rows"]
    assert [row["diverged"] for row in sound] == [0] * 4
    assert (wild["diverged"], wild["mean"], wild["members"][0]["state"]) == (1, {}, "diverged")
    json.dumps(five[1], allow_nan=False)


def test_groups_fit_the_memory_and_change_nothing(five, data, fns, tmp_path, monkeypatch):
    folder, whole = five
    limit = step_bytes(make_mesh_fns(fns, "device", Dataset(data), 5).compile_steps())
    monkeypatch.setattr(devices, "memory_limit", lambda: limit)
    fits, loads = spy(monkeypatch, train, "fit"), spy(monkeypatch, ResidentLoader, "load_resident")
    lowered = spy(monkeypatch, MeshFns, "jit_step")
    grouped = jaxsocial.sweep(folder / "five.yaml", *SMALL, data=data, out=tmp_path)

    compiled, sizes = fits[0][0], [len(group) for _, group, _ in fits]
    assert all(other is compiled for other, _, _ in fits)
    assert sum(sizes) == 5 > sizes[0] > sizes[-1]
    assert isinstance(compiled.feed.loader, ResidentLoader) and step_bytes(compiled.steps) < limit
    assert len(loads) == lowered.count((compiled.mesh_fns, 0)) == 1
    assert [m["state"] for m in members(grouped)] == [m["state"] for m in members(whole)]
    for member in members(whole)[:4]:
        assert distance(folder / "out" / member["run"], tmp_path / member["run"]) < 1e-5


def test_data_that_cannot_fit_streams(fns, tmp_path, monkeypatch):
    jaxsocial.prepare("synthetic", out=tmp_path, clips=400, frames=4, box_features=8)
    monkeypatch.setattr(devices, "memory_limit", lambda: 300_000)
    compiled = compile_training(fns, Dataset(tmp_path), 4, max_group=8)
    assert isinstance(compiled.feed.loader, StreamedLoader) and compiled.sharding.runs == 4


def test_steps_of_one_layout_share_the_data(data, tmp_path, monkeypatch):
    groups, held = [], []

    def record(compiled, specs, _):
        groups.append((compiled.feed.loader, jax.tree.map(np.array, compiled.resident)))
        held.append(weakref.ref(compiled))
        assert not any(earlier() for earlier in held[:-1])  # which let go of their data
        return [{"diverged": False}] * len(specs)

    monkeypatch.setattr(MeshFns, "compile_steps", lambda _: [])
    monkeypatch.setattr(MeshFns, "compile_infer", lambda _: None)
    monkeypatch.setattr("jaxsocial.training.compile.step_bytes", lambda _: 0)
    monkeypatch.setattr(train, "fit", record)
    loads = spy(monkeypatch, ResidentLoader, "load_resident")
    grid = {"data.people": [3, 2], "model.reach": [1, 2]}  # the reach changes the invariants
    jaxsocial.sweep("msgrm/demo", *SMALL, data=data, out=tmp_path, grid=grid)
    assert (len(groups), len(loads)) == (4, 2)
    loader, shared = groups[1]
    jax.tree.map(np.testing.assert_array_equal, shared, loader.load_resident())


def test_a_member_is_an_ordinary_run_of_a_sweep_that_moved(crossed, data, tmp_path):
    out, result = crossed
    moved, member = shutil.copytree(out, tmp_path / "moved"), members(result)[-1]
    run = moved / member["run"]
    evaluated = jaxsocial.evaluate(run)
    assert evaluated["metrics"] == pytest.approx(member["metrics"], abs=1e-5)
    with np.load(run / "scores.npz") as kept:
        scores = [list(p["scores"].values()) for p in evaluated["predictions"]]
        np.testing.assert_allclose(kept["scores0"], scores, atol=1e-5)

    dataset = Dataset(data)
    scene = dataset[int(np.flatnonzero(dataset.index.group == member["fold"])[0])]
    slots = Run(run).spec.arrange(scene.num_frames, scene.frame, scene.is_person, scene.score)
    boxes = {k: getattr(scene, k)[slots] for k in ("boxes", "is_person", "track", "box_features")}
    clip = {"mask": slots >= 0, "size": scene.size, "frame_features": scene.frame_features}
    np.savez(tmp_path / "clip.npz", **boxes, **clip)
    [predicted] = jaxsocial.predict(run, tmp_path / "clip.npz")["predictions"]
    assert predicted["scores"] == pytest.approx(evaluated["predictions"][0]["scores"], abs=1e-4)
    assert jaxsocial.report(moved)["rows"] == result["rows"]
    assert jaxsocial.inspect(moved)["finished"] == 8


def test_a_stopped_sweep_resumes_and_then_grows(crossed, data, tmp_path, monkeypatch, logged):
    out, whole = crossed
    real = BatchFeed.training_inputs

    def stopping(self, *args):
        for step, inputs in enumerate(real(self, *args)):
            if step == 15:
                raise KeyboardInterrupt
            yield inputs

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BatchFeed, "training_inputs", stopping)
        crossed_sweep(data, tmp_path)
    assert [row["unfinished"] for row in jaxsocial.report(tmp_path)["rows"]] == [4, 4]

    started = spy(monkeypatch, BatchFeed, "training_inputs")
    assert crossed_sweep(data, tmp_path) == whole
    assert [list(starts) for _, _, _, starts, _ in started] == [[10] * 8]

    started.clear()
    grown = crossed_sweep(data, tmp_path, [*CROSSED, "model.tau=0.2,0.9"])
    assert "16 runs in 4 rows, 8 done already, 8 to train, 1 compilation" in logged.text
    assert [list(starts) for _, _, _, starts, _ in started] == [[0] * 8]
    assert grown["rows"][0]["members"] == whole["rows"][0]["members"]
    assert len(list((tmp_path / "runs").iterdir())) == 2 * len(list((out / "runs").iterdir()))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_nothing_is_deleted_unasked_and_overwrite_spares_the_users_files(
    crossed, data, tmp_path, monkeypatch
):
    out = shutil.copytree(crossed[0], tmp_path / "[a] *?")
    runs = [out / member["run"] for member in members(crossed[1])]
    jaxsocial.report(out), jaxsocial.report(runs[0])
    folders = [
        out,
        out / "report",
        out / "runs",
        *(runs[0] / n for n in (".", "report", "checkpoints")),
    ]
    mine = {folder / "notes.txt" for folder in folders}
    for file in mine:
        file.write_text("mine")
    (runs[1] / "checkpoints/kept.json").unlink()
    shutil.rmtree(runs[2] / "checkpoints")
    (runs[3] / "checkpoints/kept.json").unlink(), (runs[3] / "result.json").unlink()
    weights_before = contents(runs[3] / "checkpoints/20")
    before = {
        file: content for file, content in contents(out).items() if runs[3] not in file.parents
    }
    monkeypatch.setattr(train, "_fit_in_groups", lambda *args: None)

    crossed_sweep(data, out)
    assert weights_before and (before | weights_before).items() <= contents(out).items()
    crossed_sweep(data, out, overwrite=True)
    left = contents(out)
    assert all(left[file] == b"mine" for file in mine)
    assert {file for file in left if file.parent.name == "report"} <= mine
    assert not any(Run(run).has_trained for run in runs)


def test_the_command_trains_nothing_twice(five, data):
    folder, result = five
    line = ["sweep", folder / "five.yaml", *SMALL, "--data", data, "--out", folder / "out"]
    done = subprocess.run(
        [sys.executable, "-m", "jaxsocial", *line, "--json"], capture_output=True, check=True
    )
    assert json.loads(done.stdout) == result
    assert b"5 done already, 0 to train, 0 compilations" in done.stderr
