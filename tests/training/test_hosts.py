"""Two real processes of two devices on loopback, against one device in this process."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxsocial
from benchmarks.hosts import TOLERANCE, distance, start
from jaxsocial.config import fields
from jaxsocial.data.store import Dataset
from jaxsocial.models import MODELS
from jaxsocial.runs.run import Run
from jaxsocial.runtime import devices
from jaxsocial.training.commands import make_step_fns
from jaxsocial.training.compile import compile_training
from jaxsocial.training.loop import RunSpec, fit
from tests.training import toy
from tests.training.tiny import checkpoint, kept, lines

ROOT = str(Path(__file__).parents[2])


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    toy.write(folder / "data")
    (folder / "empty.yaml").touch()
    processes = start(["-m", "tests.training.two_hosts", folder], 2, 2, PYTHONPATH=ROOT)
    try:
        printed, logs = zip(*(one.communicate(timeout=500) for one in processes), strict=True)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], logs
    first, second = map(json.loads, printed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(MODELS, "toy", toy.Toy)
        yield SimpleNamespace(folder=folder, endings=first, others=second, logs=logs)


@pytest.fixture(scope="module")
def alone(hosts, tmp_path_factory):
    """Trains a run's config on one device, from the start or in a folder that it has begun in."""
    dataset, by_model = Dataset(hosts.folder / "data"), {}

    def alone(like, out=None):
        config = Run(like).config
        if config.model not in by_model:
            fns = make_step_fns(fields.replace(config, {"data.placement": "auto"}), dataset)
            mesh = devices.make_mesh(1, jax.devices()[:1])
            by_model[config.model] = compile_training(fns, dataset, mesh=mesh)
        compiled, out = by_model[config.model], out or tmp_path_factory.mktemp("alone")
        run = Run.begin(out, config, dataset, compiled.fns.spec, False)
        fit(compiled, [RunSpec(run, run.splits(dataset))])
        return out

    return alone


def test_both_hosts_end_each_scene_alike_and_only_the_first_logs(hosts):
    assert hosts.endings == hosts.others | {"bad data": "UserError: On host 1: No such data."}
    assert "Training: 20/20" in hosts.logs[0] and "Training" not in hosts.logs[1]


def test_a_run_and_a_sweep_of_five_seeds_equal_those_on_one_device(hosts, alone):
    runs = [hosts.folder / "run", *(hosts.folder / "sweep/runs").iterdir()]
    assert len(runs) == 11 and [row["runs"] for row in hosts.endings["sweep"]["rows"]] == [5, 5]
    for run in runs:
        single = alone(run)
        assert max(distance(run, single).values()) < TOLERANCE
        assert Run(run).result["metrics"] == pytest.approx(Run(single).result["metrics"], abs=1e-5)
    assert distance(runs[1], runs[2])["weights"] > 100 * TOLERANCE


def test_evaluation_counts_each_example_once(hosts):
    got, want = hosts.endings["evaluate"], jaxsocial.evaluate(hosts.folder / "run", split="all")
    assert [one["input"] for one in got["predictions"]] == [f"v{n}" for n in range(30)]
    assert got["metrics"] == pytest.approx(want["metrics"], abs=1e-6)


def test_a_signal_to_one_host_stops_both_at_a_step_that_continues_anywhere(hosts, alone, tmp_path):
    run, stopped, resumed = (hosts.folder / name for name in ("run", "stopped", "resumed"))
    assert hosts.endings["signal"] == "SystemExit: 143"
    assert 0 < kept(stopped)["latest"] < 10
    np.testing.assert_equal(checkpoint(resumed), checkpoint(run))
    assert lines(resumed) == lines(run)
    moved = alone(run, shutil.copytree(stopped, tmp_path / "moved"))
    assert max(distance(moved, run).values()) < TOLERANCE


def test_both_hosts_stop_early_as_one_does_and_only_the_first_calls_back(hosts, alone):
    (step, events), run = hosts.endings["early"], hosts.folder / "early"
    assert step == Run(alone(run)).result["step"] < 200
    assert events == [len(lines(run)) + 1, 0]


def test_one_hosts_trouble_is_an_error_on_both(hosts):
    assert "No space left on device. Earlier checkpoints are intact" in hosts.endings["full disk"]
    assert "No such data." in hosts.endings["bad data"]
    assert "Hosts 0 and 1 differ in their settings" in hosts.endings["other seeds"]
