"""Two real processes of two devices on loopback, against one device in this process."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jaxsocial.training.grid import Member
from jaxsocial.training.placement import training_program

import jaxsocial
from benchmarks.hosts import TOLERANCE, distance, start
from jaxsocial.config import fields
from jaxsocial.data.store import Dataset
from jaxsocial.models import MODELS
from jaxsocial.runs.run import Run
from jaxsocial.runtime import devices
from jaxsocial.training.commands import task_for
from jaxsocial.training.loop import fit
from tests.training import toy
from tests.training.tiny import checkpoint, kept, lines

ROOT = str(Path(__file__).parents[2])


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    toy.write(folder / "data")
    (folder / "empty.yaml").touch()
    processes = start(["-m", "tests.training.team", folder], 2, 2, PYTHONPATH=ROOT)
    try:
        printed, logs = zip(*(own.communicate(timeout=500) for own in processes), strict=True)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], logs
    first, second = map(json.loads, printed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(MODELS, "toy", toy.Toy)
        yield SimpleNamespace(folder=folder, endings=first, others=second, logs=logs)


@pytest.fixture(scope="module")
def alone(team, tmp_path_factory):
    """Trains a run's config on one device, from the start or in a folder that it has begun in."""
    dataset, programs = Dataset(team.folder / "data"), {}

    def alone(like, out=None):
        config = Run(like).config
        if config.model not in programs:
            task = task_for(fields.replace(config, {"data.placement": "auto"}), dataset)
            mesh = devices.make_mesh(1, jax.devices()[:1])
            programs[config.model] = training_program(task, dataset, 1, mesh)
        program, out = programs[config.model], out or tmp_path_factory.mktemp("alone")
        run = Run.begin(out, config, dataset, program.task.spec, False)
        fit(program, [Member(run, run.splits(dataset))])
        return out

    return alone


def test_both_hosts_end_each_scene_alike_and_only_the_first_logs(team):
    assert team.endings == team.others | {"bad data": "UserError: On host 1: No such data."}
    assert "Training: 20/20" in team.logs[0] and "Training" not in team.logs[1]


def test_a_run_and_a_sweep_of_five_seeds_equal_those_on_one_device(team, alone):
    runs = [team.folder / "run", *(team.folder / "sweep/runs").iterdir()]
    assert len(runs) == 11 and [row["runs"] for row in team.endings["sweep"]["rows"]] == [5, 5]
    for run in runs:
        single = alone(run)
        assert max(distance(run, single).values()) < TOLERANCE
        assert Run(run).result["metrics"] == pytest.approx(Run(single).result["metrics"], abs=1e-5)
    assert distance(runs[1], runs[2])["weights"] > 100 * TOLERANCE


def test_evaluation_counts_each_example_once(team):
    got, want = team.endings["evaluate"], jaxsocial.evaluate(team.folder / "run", split="all")
    assert [own["input"] for own in got["predictions"]] == [f"v{n}" for n in range(30)]
    assert got["metrics"] == pytest.approx(want["metrics"], abs=1e-6)


def test_a_signal_to_one_host_stops_both_at_a_step_that_continues_anywhere(team, alone, tmp_path):
    run, stopped, resumed = (team.folder / name for name in ("run", "stopped", "resumed"))
    assert team.endings["signal"] == "SystemExit: 143"
    assert 0 < kept(stopped)["latest"] < 10
    np.testing.assert_equal(checkpoint(resumed), checkpoint(run))
    assert lines(resumed) == lines(run)
    moved = alone(run, shutil.copytree(stopped, tmp_path / "moved"))
    assert max(distance(moved, run).values()) < TOLERANCE


def test_one_hosts_trouble_is_an_error_on_both(team):
    assert "No space left on device. Earlier checkpoints are intact" in team.endings["full disk"]
    assert "No such data." in team.endings["bad data"]
    assert "Hosts 0 and 1 differ in their settings" in team.endings["other seeds"]
