import copy
import itertools
import time
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxsocial.runs import checkpoints
from jaxsocial.runs.run import Run
from jaxsocial.training import writer
from jaxsocial.training.compile import CompiledSteps
from jaxsocial.training.loop import fit
from tests.data import ragged
from tests.kernels import needs_triton
from tests.training.tiny import (
    assert_close,
    assert_same_run,
    begin_run,
    checkpoint,
    compile_tiny,
    kept,
    lines,
)


def train(compiled, path, changes=None):
    return fit(compiled, [begin_run(compiled, path, changes)])[0]


def with_step(compiled, wrap):
    """The same compiled steps, with `wrap(count, state, report)` after each."""
    calls, [step] = itertools.count(1), compiled.steps
    return replace(compiled, steps=[lambda *arguments: wrap(next(calls), *step(*arguments))])


def interrupted(compiled, at):
    def wrap(count, state, report):
        if count == at:
            raise KeyboardInterrupt
        return state, report

    return with_step(compiled, wrap)


def test_the_log_has_each_line_once(tiny_run):
    assert [line["step"] for line in lines(tiny_run, "train")] == list(range(2, 21, 2))
    assert [line["step"] for line in lines(tiny_run, "validation")] == [5, 10, 15, 20]
    assert lines(tiny_run, "train")[-1]["loss"] < lines(tiny_run, "train")[0]["loss"]


def test_an_interrupted_run_ends_bit_for_bit_as_an_unbroken_one(compiled, tiny_run, tmp_path):
    for at, latest in ((4, None), (10, 5), (10, 10)):
        with pytest.raises(KeyboardInterrupt):
            train(interrupted(compiled, at), tmp_path)
        assert kept(tmp_path)["latest"] == latest if latest else not Run(tmp_path).has_trained
    assert lines(tmp_path)[-1]["step"] == 12  # past the checkpoint
    # What a kill leaves: half a line and half a checkpoint.
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 14, "sp')
    (tmp_path / "checkpoints/15/state").mkdir(parents=True)
    train(compiled, tmp_path)
    assert_same_run(tmp_path, tiny_run)

    (tmp_path / "result.json").unlink()  # killed while it was being tested
    train(interrupted(compiled, 1), tmp_path)
    assert_same_run(tmp_path, tiny_run)


def test_a_failed_write_stops_the_run_and_spares_the_last_checkpoint(
    compiled, tiny_run, tmp_path, monkeypatch
):
    def save(path, tree, save=checkpoints._save_alone):
        if path.name == "10":
            raise OSError("No space left on device")
        save(path, tree)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(checkpoints, "_save_alone", save)
        train(compiled, tmp_path)
    assert kept(tmp_path)["latest"] == 5
    train(compiled, tmp_path)
    assert_same_run(tmp_path, tiny_run)


def test_the_best_checkpoint_on_validation_is_kept_and_tested(compiled, tmp_path, monkeypatch):
    merits, real = iter([0.5, 0.9, 0.9, 0.1]), writer.metrics_of
    monkeypatch.setattr(writer, "metrics_of", lambda *a: real(*a) | {"map": next(merits)})
    with pytest.raises(KeyboardInterrupt):
        train(interrupted(compiled, 17), tmp_path)
    result = train(compiled, tmp_path)
    assert (result["step"], result["checkpoint"]) == (20, 15)
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"15", "20", "kept.json"}
    losses = {line["step"]: line["loss"] for line in lines(tmp_path, "validation")}
    assert result["validation"]["loss"] == losses[15] != losses[20]


def test_without_validation_the_last_checkpoint_is_tested(compiled, tmp_path):
    result = train(compiled, tmp_path, {"data.fold": "g0", "data.validation": 0, "train.steps": 7})
    assert (result["checkpoint"], result["split"], result["validation"]) == (7, "test", {})


def test_test_clips_and_their_labels_change_no_weight(compiled, tiny_run, tmp_path):
    def spoiled(scene):
        labels = {name: np.roll(hot, 1) for name, hot in scene.labels.items()}
        features = {key: 50 - getattr(scene, key) for key in ("box_features", "frame_features")}
        return replace(scene, boxes=3 * scene.boxes, labels=labels, **features)

    rows = [
        e._replace(scene=spoiled(e.scene)) if e.split == "test" else e for e in ragged.entries()
    ]
    other = compile_tiny(ragged.write(tmp_path / "data", rows))
    result = train(other, tmp_path / "run")
    np.testing.assert_equal(checkpoint(tmp_path / "run", "best"), checkpoint(tiny_run, "best"))
    assert lines(tmp_path / "run") == lines(tiny_run)
    assert result["metrics"]["loss"] != Run(tiny_run).result["metrics"]["loss"]


def test_each_run_of_a_group_equals_its_solo_run(compiled, clips, tmp_path):
    members = [
        {"seed": 1, "train.steps": 7, "model.tau": 0.9},
        {"train.learning_rate": 1e30},
        {"data.fold": "g2", "train.steps": None, "train.epochs": 4, "model.dropout": 0.5},
    ]
    grid = compile_tiny(clips, runs=3)
    assert dict(grid.sharding.mesh.shape) == {"runs": 2, "data": 2}
    with pytest.raises(KeyboardInterrupt):  # so that one member resumes beside two that start
        train(interrupted(compiled, 8), tmp_path / "grid2", members[2])
    results = fit(grid, [begin_run(grid, tmp_path / f"grid{m}", members[m]) for m in range(3)])
    assert [(r["step"], r["diverged"]) for r in results] == [(7, False), (1, True), (12, False)]
    for m in (0, 2):
        solo, own = tmp_path / f"solo{m}", tmp_path / f"grid{m}"
        assert_close(results[m]["metrics"], train(compiled, solo, members[m])["metrics"])
        for part in ("params", "moments"):
            assert_close(checkpoint(own)[part], checkpoint(solo)[part])
        assert lines(own) == [pytest.approx(line, abs=1e-5) for line in lines(solo)]


def test_weights_that_are_not_finite_are_never_saved(compiled, tmp_path):
    def spoil(count, state, report):
        if count == 10:  # a bad update that the loss has not shown yet
            state = state._replace(params=jax.tree.map(lambda p: p * np.nan, state.params))
        return state, report

    result = train(with_step(compiled, spoil), tmp_path)
    assert (result["diverged"], result["step"], result["metrics"]) == (True, 10, {})
    assert kept(tmp_path)["latest"] == 5 and lines(tmp_path)[-1]["step"] == 10


def test_the_rate_is_examples_over_the_time_they_took(compiled, tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        train(interrupted(compiled, 8), tmp_path)
    clock = [1000.0]

    def tick(count, state, report):
        clock[0] += 0.5
        return state, report

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert train(with_step(compiled, tick), tmp_path)["examples_per_second"] == 17 / 0.5


@pytest.fixture
def with_kernels(compiled, monkeypatch):
    """Has compiled steps say that they have kernels. Without them, they are the plain ones."""
    monkeypatch.setattr(CompiledSteps, "without_kernels", lambda _: compiled)

    def with_kernels(other):
        mesh_fns = copy.copy(other.mesh_fns)
        mesh_fns.fns = replace(other.fns, backend=replace(other.fns.backend, kernels=True))
        return replace(other, mesh_fns=mesh_fns)

    return with_kernels


def poisoned(tree):
    return jax.tree.map(lambda x: x * np.nan, tree)


@needs_triton
def test_a_kernels_time_out_is_no_divergence(compiled, with_kernels, tiny_run, tmp_path):
    def time_out(count, state, report):  # in the backward pass, whose loss is still finite
        return state._replace(params=poisoned(state.params)) if count == 8 else state, report

    assert not train(with_kernels(with_step(compiled, time_out)), tmp_path)["diverged"]
    assert_same_run(tmp_path, tiny_run)


@needs_triton
def test_a_kernels_time_out_reaches_no_score(compiled, with_kernels, tiny_run, tmp_path):
    def infer(params, *rest):
        return compiled.infer(poisoned(params), *rest)

    train(with_kernels(replace(compiled, infer=infer)), tmp_path)
    assert_same_run(tmp_path, tiny_run)


@needs_triton
def test_a_nan_that_comes_again_without_kernels_is_divergence(compiled, with_kernels, tmp_path):
    assert train(with_kernels(compiled), tmp_path, {"train.learning_rate": 1e30})["diverged"]
