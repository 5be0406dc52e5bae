"""Runs the model and the commands of docs/own_model.md in an empty folder, for a few steps."""

import json
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jaxsocial.cli import app

PAGE = (Path(__file__).parents[2] / "docs/own_model.md").read_text()
SMALL_MSGRM = ["model.layers=1", "model.scales=2", "model.lstm=false"]
SHRINK = {
    "prepare": ["clips=32", "frames=4"],
    "train": ["train.steps=2"],
    "sweep": ["train.steps=2", *SMALL_MSGRM],
}


def run(line):
    _, command, *arguments = shlex.split(line)
    arguments = [command, *arguments, *SHRINK.get(command, []), "--json"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return command, json.loads(result.stdout)


def test_the_model_on_the_page_trains_evaluates_exports_sweeps_and_reports(write):
    [model] = re.findall(r"```python\n(.*?)```", PAGE, re.S)
    [commands] = re.findall(r"```bash\n(.*?)```", PAGE, re.S)
    assert len(model.splitlines()) <= 40
    write("my_model.py", model)
    results = dict(map(run, commands.replace("\\\n", " ").splitlines()))

    assert results["evaluate"]["metrics"] == pytest.approx(results["train"]["metrics"], abs=1e-5)
    assert results["export"]["model"] == "my_model:PairNet"
    built_in, mine = results["report"]["rows"]
    assert (built_in["runs"], mine["runs"]) == (2, 2)
    assert mine["settings"] == {"model.name": "my_model:PairNet"}
    assert mine["mean"]["loss"] != built_in["mean"]["loss"]
