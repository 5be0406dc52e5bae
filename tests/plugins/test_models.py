"""Models from users' files: their settings, their errors, and runs that keep their code."""

import os
import re
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxsocial
from jaxsocial.config import load_config
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.models import model_class
from jaxsocial.prediction.model import BoundModel
from jaxsocial.runs.code import current_sources
from jaxsocial.runs.run import Run
from jaxsocial.sources.features.scene_file import write_scene

SOURCE = """\
import pathlib
from dataclasses import dataclass
import flax.linen as nn
from jaxsocial.models import Model
from mine import helper

pathlib.Path("executed").touch()

class Mine(Model):
    @dataclass(frozen=True)
    class Config:
        width: int = 3
        gains: tuple[float, ...] = (1.0,)

    @nn.compact
    def __call__(self, batch, context):
        x = batch.box_features.take().astype("float32").mean((1, 2))
        x = helper.SIGN * sum(self.config.gains) * nn.Dense(self.config.width, name="body")(x)
        return {"logits": {"meeting": nn.Dense(4, name="head")(x)}, "embedding": x}
"""
NAME = {"model.name": "mine.net:Mine"}
SETTINGS = NAME | {
    "model.gains": "0.5,2",
    "train.learning_rates.body": 0,
    "train.steps": 2,
    "train.schedule": "constant",
}


def train(out="run", **changes):
    return jaxsocial.train("msgrm/demo", SETTINGS | changes, data="data", out=out)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "mine").mkdir()
    for name, text in {"__init__": "", "net": SOURCE, "helper": "SIGN = +1"}.items():
        (folder / f"mine/{name}.py").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        jaxsocial.prepare("synthetic", clips=24, frames=4, out="data")
        return folder, train()["metrics"]


@pytest.fixture
def metrics(trained, write, tmp_path):
    """Copies the model, its data and its run into the working directory of a new process."""
    shutil.copytree(trained[0], tmp_path, dirs_exist_ok=True)
    os.remove("executed")
    for name in [name for name in sys.modules if name.startswith("_jaxsocial_plugin_")]:
        del sys.modules[name]
    return trained[1]


@pytest.fixture
def edit(metrics, write):
    def edit(old, new):
        assert old in SOURCE
        write("mine/net.py", SOURCE.replace(old, new))

    return edit


def test_a_top_level_parameter_is_a_group(metrics):
    model = BoundModel.load(Run("run"))
    first = model.init(jax.random.key(0))
    np.testing.assert_allclose(model.params["body"]["kernel"], first["body"]["kernel"], atol=1e-6)
    assert np.abs(model.params["head"]["kernel"] - first["head"]["kernel"]).max() > 1e-3


def test_it_resumes_and_extends_until_its_code_or_settings_change(metrics, write):
    assert train()["metrics"] == metrics
    assert train(**{"train.steps": 3})["step"] == 3
    with pytest.raises(UserError, match=r"model.gains was \[0.5, 2.0\] and is now \[1.0\]"):
        train(**{"train.steps": 3, "model.gains": 1})
    with pytest.raises(UserError, match=r'model.name was "mine.net:Mine" and is now "msgrm"'):
        jaxsocial.train("msgrm/demo", data="data", out="run")
    write("mine/helper.py", "SIGN = -1")
    with pytest.raises(UserError, match=r"the source of model.name \(mine.net\) has changed"):
        train(**{"train.steps": 3})


def test_it_evaluates_and_predicts_from_its_own_copy(metrics, write):
    os.remove("mine/net.py")
    write("mine/helper.py", "SIGN = -1")
    evaluated = jaxsocial.evaluate("run")
    assert evaluated["metrics"] == pytest.approx(metrics, abs=1e-5)
    dataset, expected = Dataset("data"), evaluated["predictions"][0]
    record = dataset[dataset.index.name.tolist().index(expected["input"])]
    write_scene(Path("clip.npz"), record)
    [predicted] = jaxsocial.load("run").predict("clip.npz")
    assert predicted["scores"] == pytest.approx(expected["scores"], abs=1e-5)


def test_a_strangers_run_is_described_at_once_and_runs_only_once_trusted(metrics, monkeypatch):
    shutil.rmtree("cache")
    described = jaxsocial.inspect("run")
    assert described["sources"].keys() == {"model.name"}
    assert described["config"]["model"] == {"name": "mine.net:Mine", "width": 32, "gains": [0.5, 2]}
    assert jaxsocial.report("run")["rows"][0]["mean"] == pytest.approx(metrics)
    for command in (jaxsocial.evaluate, jaxsocial.load, lambda run: jaxsocial.export(run, out="x")):
        with pytest.raises(UserError, match="Python code of its own") as refusal:
            command("run")
    assert not Path("executed").exists()

    monkeypatch.setenv(*re.search(r"(JAXSOCIAL_TRUST)=([\w,]+)", str(refusal.value)).groups())
    assert jaxsocial.load("run").config.model.gains == (0.5, 2)
    assert Path("executed").exists()


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("code/model.name/mine/helper.py", "+1", "-1", r"is not the source of model\.name"),
        ("config.yaml", "width: 32", "width: 5", r"edited.*model\.width was 32 and is now 5"),
    ],
)
def test_an_edited_run_is_refused(metrics, file, old, new, message):
    Path("run", file).write_text(Path("run", file).read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        jaxsocial.evaluate("run")


def test_an_edit_after_reading_the_config_does_not_reach_it(metrics, write):
    config = load_config("msgrm/demo", SETTINGS)
    before = model_class(config.model)
    write("mine/helper.py", "SIGN = -1")
    assert model_class(config.model) is before
    assert current_sources(config)["model.name"].digest == Run("run").digests["model.name"]


def test_another_model_takes_over_the_keys_that_it_has(metrics, write):
    config = load_config("msgrm/sriv", {"model.name": "mine/net.py:Mine"})
    assert config.model.width == load_config("msgrm/sriv").model.width
    assert config.train.optimizers == {}
    with pytest.raises(UserError, match=r"Unknown key 'model.layers'"):
        load_config("msgrm/demo", NAME | {"model.layers": 2})
    write("typo.yaml", "model: {name: msgrm, widht: 8}")
    with pytest.raises(UserError, match=r"typo.yaml: .*Did you mean 'model.width'"):
        load_config("typo.yaml", NAME)


def test_a_subclass_of_a_built_in_model_keeps_its_settings_groups_and_operators(write):
    write("wider.py", "from jaxsocial.models.msgrm import MSGRM\nclass Wider(MSGRM): pass")
    write("ops.py", "")
    config = load_config("msgrm/sriv", {"model.name": "wider:Wider", "model.operator": "ops:Mine"})
    preset = load_config("msgrm/sriv")
    assert (config.train, config.model.scales) == (preset.train, preset.model.scales)
    assert current_sources(config).keys() == {"model.name", "model.operator"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import pathlib", "import absent", r"net.py, line 1: ModuleNotFoundError"),
        ("(Model)", "(nn.Module)", r"define 'Mine' as a subclass of jaxsocial.Model"),
        ("class Mine", "class Mime", r"Unknown class 'Mine'"),
        ("__call__", "call", r"define Mine.__call__"),
        ("    @dataclass(frozen=True)", "", r"Mine.Config must be a dataclass"),
        ("int = 3", "int", r"give 'width' a default"),
        ("int = 3", "int = 0.5", r"default: 'width' must be a whole number"),
        ("tuple[float, ...]", "list[float]", r"annotate 'gains' as"),
        ("(1.0,)\n", "(1.0,)\n        def __post_init__(self): 1 / 0", r"line 14: ZeroDivision"),
        ("(1.0,)\n", "(1.0,)\n    def stages(self, config): pass", r"line 14: put @classmethod"),
        ("helper.SIGN", "helper.SINE", r"Mine.__call__ fails: .*net.py, line 18: AttributeError"),
        ("batch, context", "batch", r"net.py, line 15: TypeError"),
        ("Dense(4", "Dense(1", r"line 15: Mine must return logits of shape \(\d+, 4\)"),
        ('{"meeting"', '{"meet"', r"exactly these label groups: meeting"),
        ('name="body"', 'name="bodies"', r"Unknown parameter group 'body'. Did you mean 'bodies'"),
        ("x}\n", "x}\n    def loss(self, *_): 1 / 0", r"Mine.loss fails: .*line 20: ZeroDivision"),
    ],
)
def test_a_mistake_in_the_model_is_named(edit, old, new, message):
    edit(old, new)
    with pytest.raises(UserError, match=message):
        train(out="other")
