"""One small config, so that tests share compiled programs, and ways to drive them."""

import json

import jax
import numpy as np
from jaxsocial.training.grid import Member
from jaxsocial.training.placement import training_program
from orbax.checkpoint import v1 as orbax

from jaxsocial.config.files import load_config
from jaxsocial.runs.run import Run
from jaxsocial.runtime import devices
from jaxsocial.training.commands import task_for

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


def program_of(dataset, changes=None, members=1, count=4):
    mesh = devices.make_mesh(members, jax.devices()[:count])
    return training_program(task_for(config_of(changes), dataset), dataset, members, mesh)


def member_of(program, path, changes=None):
    """`changes` are to traced settings, which need no other program."""
    config, dataset = config_of(changes), program.loader.records
    run = Run.begin(path, config, dataset, program.task.spec, overwrite=False)
    return Member(run, run.splits(dataset))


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
