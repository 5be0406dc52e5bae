"""A run and the source of its operator: resuming, editing, moving, and a stranger's run."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxsocial
from jaxsocial.config.files import load_config
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.runs.run import Run
from jaxsocial.training.commands import make_step_fns

SOURCE = """
import pathlib
import flax.linen as nn
import helper

pathlib.Path("executed").touch()

class Mine(nn.Module):
    gain: float = 1.0

    @nn.compact
    def __call__(self, x, adjacency, mask):
        return helper.SIGN * self.gain * adjacency @ nn.Dense(x.shape[-1])(x)
"""
SETTINGS = {
    "model": {"operator": "my_ops:Mine", "operator_args": {"gain": 0.5}, "builder": "my_ops:Graph"}
    | {"width": 4, "layers": 1, "scales": [2], "lstm": False},
    "train": {"steps": 2, "batch_size": 6, "precision": "bfloat16"},
}
BUILDER = "class Graph(nn.Module):\n    def __call__(self, x, mask, band): return band\n"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with a run that trained in bfloat16 on all four devices, and what it scored."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "my_ops.py").write_text(SOURCE + BUILDER)
    (folder / "helper.py").write_text("SIGN = +1")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        jaxsocial.prepare("synthetic", clips=24, frames=4, out="data")
        result = jaxsocial.train("msgrm/demo", SETTINGS, data="data", out="run")
    assert np.isfinite(result["metrics"]["loss"])
    return folder, result["metrics"]


@pytest.fixture
def metrics(trained, write, tmp_path):
    """Moves a copy of all that into the working directory."""
    shutil.copytree(trained[0], tmp_path, dirs_exist_ok=True)
    os.remove("executed")
    for name in [name for name in sys.modules if name.startswith("_jaxsocial_plugin_")]:
        del sys.modules[name]
    return trained[1]


def test_it_resumes_until_a_helper_is_edited(metrics, write):
    assert jaxsocial.train("msgrm/demo", SETTINGS, data="data", out="run")["metrics"] == metrics
    write("helper.py", "SIGN = -1")
    with pytest.raises(UserError, match=r"the source of model.operator \(my_ops\) has changed"):
        jaxsocial.train("msgrm/demo", SETTINGS, data="data", out="run")


def test_it_evaluates_with_its_own_copy_of_the_source(metrics, write):
    os.remove("my_ops.py")
    write("helper.py", "SIGN = -1")
    assert jaxsocial.evaluate("run")["metrics"] == pytest.approx(metrics)


def test_an_edit_after_planning_reaches_neither_the_step_nor_its_run(metrics, write):
    config, dataset = load_config("msgrm/demo", SETTINGS), Dataset("data")
    fns = make_step_fns(config, dataset)
    before = type(fns.network().operator.module)
    write("helper.py", "SIGN = -1")
    assert type(fns.network().operator.module) is before
    run = Run.begin("other", config, dataset, fns.spec, False, fns.sources)
    assert run.digests == Run("run").digests


def test_a_strangers_code_runs_only_once_it_is_trusted(metrics, monkeypatch):
    shutil.rmtree("cache")
    assert jaxsocial.inspect("run")["sources"].keys() == {"model.operator", "model.builder"}
    for command in (jaxsocial.evaluate, jaxsocial.load):
        with pytest.raises(UserError, match="Python code of its own") as refusal:
            command("run")
    assert not Path("executed").exists()

    monkeypatch.setenv(*re.search(r"(JAXSOCIAL_TRUST)=([\w,]+)", str(refusal.value)).groups())
    assert jaxsocial.evaluate("run")["metrics"] == pytest.approx(metrics)
    assert Path("executed").exists()


def test_a_changed_copy_is_refused(metrics, write):
    write("run/code/model.operator/helper.py", "SIGN = -1")
    with pytest.raises(UserError, match=r"is not the source of model\.operator"):
        jaxsocial.evaluate("run")
    assert not Path("executed").exists()
