"""Runs each page's `bash` blocks in order, in a folder that holds the public datasets.

Trainings are cut to a few steps. Blocks marked `sh` need a GPU, a cluster, many minutes or the
reader's own files.
"""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jaxsocial.cli import app
from jaxsocial.config import fields
from jaxsocial.config.files import load_config, presets
from jaxsocial.config.schema import Config
from jaxsocial.sources import FORMATS

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
BLOCK = re.compile(r"^```bash\n(.*?)^```", re.S | re.M)
COMMAND = re.compile(r"^(jaxsocial .*)\n", re.M)
# The guide to operators has a test of its own, which also writes its Python files.
RUNNABLE = {name for name, text in PAGES.items() if BLOCK.search(text)} - {"operators.md"}


def run(line):
    arguments = shlex.split(line, comments=True)[1:]
    if arguments[0] in ("train", "sweep") and not re.search(r"train\.steps=\d\d?\b", line):
        arguments = [word for word in arguments if not word.startswith("train.epochs=")]
        arguments.append("train.steps=4")
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0 and result.stdout, f"{line}\n{result.output}"


@pytest.mark.parametrize("page", sorted(RUNNABLE))
def test_the_commands_run(page, real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in real_data.iterdir():
        Path(folder.name).symlink_to(folder)
    for block in BLOCK.findall(PAGES[page]):
        for part in filter(str.strip, COMMAND.split(block.replace("\\\n", " "))):
            if part.startswith("jaxsocial "):
                run(part)
            else:
                subprocess.run(["bash", "-euc", part], check=True)


def test_links_lead_to_a_page_and_a_heading():
    for name, text in PAGES.items():
        folder = ROOT if name == "README.md" else ROOT / "docs"
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
            target = folder / (file or name)
            assert target.exists(), f"{name}: {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{name}: {file}#{anchor}"


def test_every_preset_format_and_common_key_is_documented():
    everything = "".join(PAGES.values())
    assert [name for name in presets() if name not in everything] == []
    assert [name for name in FORMATS if f"`{name}`" not in PAGES["data.md"]] == []
    keys = [key for key, _, _ in fields.leaves(Config(None)) if key != "model"]
    assert [key for key in keys if f"`{key}" not in PAGES["configuration.md"]] == []


@pytest.mark.parametrize("preset", presets())
def test_a_preset_configures_the_model_of_its_folder(preset):
    assert load_config(preset).model.name == preset.partition("/")[0]
