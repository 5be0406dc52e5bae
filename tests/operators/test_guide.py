"""Runs the code blocks of docs/operators.md in an empty folder, on a smaller model."""

import dataclasses
import json
import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

from jaxsocial.cli import app
from jaxsocial.models.msgrm import MSGRMConfig
from jaxsocial.operators import OPERATORS

DOCS = Path(__file__).parents[2] / "docs"
SMALL = ["train.steps=2", "model.layers=1", "model.scales=2", "model.lstm=false"]
SHRINK = {"prepare": ["clips=32", "frames=4"], "sweep": SMALL, "train": SMALL}


def run(line):
    program, command, *arguments = shlex.split(line)
    assert program == "jaxsocial"
    arguments = [command, *arguments, *SHRINK.get(command, []), "--json"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_from_an_empty_file_to_a_table_and_through_an_edit(write):
    lines, results = {}, {}
    for language, code in re.findall(
        r"```(\w+)\n(.*?)```", (DOCS / "operators.md").read_text(), re.S
    ):
        if file := re.match(r"# (\w+\.py)\n", code):
            write(file[1], code)
        elif language == "python":
            exec(code, {})
        else:
            for line in code.replace("\\\n", " ").splitlines():
                lines[line.split()[1]], results[line.split()[1]] = line, run(line)

    gcn, mine = results["sweep"]["rows"]
    assert (gcn["runs"], mine["runs"], results["train"]["step"]) == (3, 3, 2)
    assert mine["mean"]["loss"] != gcn["mean"]["loss"]
    assert any("my_ops:Mine" in table.read_text() for table in Path("sweep").rglob("*.csv"))

    write("my_ops.py", Path("my_ops.py").read_text().replace("return x +", "return -9 * x +"))
    again, edited = run(lines["sweep"])["rows"]
    assert again["mean"] == gcn["mean"] and edited["mean"]["loss"] != mine["mean"]["loss"]
    assert len(list(Path("sweep/runs").iterdir())) == 9


def test_the_docs_name_every_key_and_operator():
    keys = [field.name for field in dataclasses.fields(MSGRMConfig)]
    for page, names in (("msgrm.md", keys), ("operators.md", OPERATORS)):
        assert [name for name in names if f"`{name}`" not in (DOCS / page).read_text()] == []
