"""What each of two hosts does in test_hosts.py. It prints how each scene ended for it."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import jax

import jaxsocial
from jaxsocial.data.store import Dataset
from jaxsocial.models import MODELS
from jaxsocial.runs import checkpoints
from jaxsocial.runtime import distributed
from jaxsocial.training.stopping import StopSignal
from tests.training import toy

SETTINGS = {
    "model.name": "toy",
    "data": {"labels": ["kind"], "validation": 0.2},
    "train": {"batch_size": 7, "steps": 20, "checkpoint_every": 10, "log_every": 3},
    "train.learning_rate": 0.05,
}
GRID = {"seed": range(5), "model.coupled": [False, True]}


def on_host(host, owner, name, call, effect):
    """Has `effect` precede that call of the function, on one host alone."""
    real, calls = getattr(owner, name), iter(range(1, 10**6))

    def wrapped(*arguments):
        if next(calls) == call and distributed.index() == host:
            effect()
        return real(*arguments)

    return mock.patch.object(owner, name, wrapped)


def raising(error):
    return mock.Mock(side_effect=error)


def scenes(folder):
    def train(name, *more):
        return jaxsocial.train(config, SETTINGS, *more, data=data, out=folder / name)

    def signalled():
        with on_host(1, StopSignal, "before_step", 2, lambda: os.kill(os.getpid(), signal.SIGTERM)):
            train("resumed")

    def full_disk():
        distributed.is_first() and shutil.copytree(folder / "resumed", folder / "stopped")
        with on_host(0, checkpoints, "_save_alone", 2, raising(OSError(28, os.strerror(28)))):
            train("resumed")

    def bad_data():
        with on_host(1, Dataset, "__init__", 1, raising(jaxsocial.UserError("No such data."))):
            train("bad")

    def early():
        events, settings = [], {"init_from": folder / "run", "patience": 1, "best_by": "loss"}
        more = {"train": settings | {"steps": 200}}
        result = jaxsocial.train(
            config, SETTINGS, more, data=data, out=folder / "early", callbacks=[events.append]
        )
        with distributed.scope():
            return result["step"], distributed.gather(len(events))

    config, data = folder / "empty.yaml", folder / "data"
    return {
        "train": lambda: train("run"),
        "evaluate": lambda: jaxsocial.evaluate(folder / "run", split="all"),
        "signal": signalled,
        "full disk": full_disk,
        "resume": lambda: train("resumed"),
        "early": early,
        "bad data": bad_data,
        "other seeds": lambda: train("bad", {"seed": distributed.index()}),
        "sweep": lambda: jaxsocial.sweep(
            config, SETTINGS, "data.placement=sharded", data=data, out=folder / "sweep", grid=GRID
        ),
    }


if __name__ == "__main__":
    MODELS["toy"], endings = toy.Toy, {}
    jax.config.update("jax_disable_most_optimizations", True)
    for name, scene in scenes(Path(sys.argv[1])).items():
        try:
            endings[name] = scene()
        except (jaxsocial.UserError, SystemExit) as error:
            endings[name] = f"{type(error).__name__}: {error}"
    print(json.dumps(endings))
