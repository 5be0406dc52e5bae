"""One small config, so that tests share compiled programs, and ways to drive them."""

import json
import signal

import jax
import numpy as np
from orbax.checkpoint import v1 as orbax

from jaxsocial.config.files import load_config
from jaxsocial.runs.run import Run
from jaxsocial.runtime import devices
from jaxsocial.training.commands import make_step_fns
from jaxsocial.training.compile import compile_training
from jaxsocial.training.loop import RunSpec

TINY = {
    "model.width": 8,
    "model.layers": 1,
    "model.scales": [2],
    "model.dropout": 0.2,
    "data.frames": 4,
    "data.mirror": True,
    "train.batch_size": 17,
    "train.steps": 20,
    "train.checkpoint_every": 5,
    "train.log_every": 2,
}


def config_of(changes=None):
    return load_config("msgrm/demo", TINY | (changes or {}))


def compile_tiny(dataset, changes=None, runs=1, count=4):
    """The compiled steps for a group of so many `runs`, on `count` devices."""
    mesh = devices.make_mesh(runs, jax.devices()[:count])
    return compile_training(make_step_fns(config_of(changes), dataset), dataset, runs, mesh=mesh)


def begin_run(compiled, path, changes=None):
    """Begins or reopens a run. `changes` are to settings that are not compiled in."""
    config, dataset = config_of(changes), compiled.feed.loader.records
    run = Run.begin(path, config, dataset, compiled.fns.spec, overwrite=False)
    return RunSpec(run, run.splits(dataset))


def kept(path):
    return json.loads((path / "checkpoints/kept.json").read_text())


def checkpoint(path, which="latest"):
    """The `latest`, the `best` or that of a step, as plain Orbax reads it."""
    return orbax.load(path / "checkpoints" / str(kept(path).get(which, which)))


def lines(path, split=None):
    entries = map(json.loads, (path / "metrics.jsonl").read_text().splitlines())
    return [entry for entry in entries if split in (None, entry["split"])]


def assert_close(got, want, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=tolerance), got, want)


def assert_same_run(path, other):
    np.testing.assert_equal(checkpoint(path), checkpoint(other))
    assert lines(path) == lines(other)
    results = [Run(run).result for run in (path, other)]
    assert all(result.pop("examples_per_second") > 0 for result in results)
    assert results[0] == results[1]


def terminate_at(step):
    """A callback that sends SIGTERM once a loss of this step or a later one is logged."""
    return lambda event: event.step >= step and signal.raise_signal(signal.SIGTERM)
