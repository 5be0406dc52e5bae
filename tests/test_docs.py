"""Runs each page's `bash` blocks in order, in a folder that holds the files that they name.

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
from jaxsocial.config import Config, fields, load_config, presets
from jaxsocial.sources import FORMATS
from tests.extract.tiny_weights import tiny_options
from tests.extract.videos import moving_pattern, write_video

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```", re.S | re.M)
COMMAND = re.compile(r"^(jaxsocial .*)\n", re.M)
TESTED_APART = {"README.md", "tutorial.md", "api.md", "operators.md", "own_model.md"}
RUNNABLE = {name for name, text in PAGES.items() if "```bash" in text} - TESTED_APART
SMALL = ["model.width=8", "model.layers=1", "model.scales=2", "model.lstm=false"]


def run(line, extra):
    arguments = shlex.split(line, comments=True)[1:]
    if arguments[0] in ("train", "sweep") and not re.search(r"train\.steps=\d\d?\b", line):
        arguments = [word for word in arguments if not word.startswith("train.epochs=")]
        arguments.append("train.steps=4")
    result = CliRunner().invoke(
        app, arguments + extra.get(arguments[0], []), catch_exceptions=False
    )
    assert result.exit_code == 0 and result.stdout, f"{line}\n{result.output}"


def run_page(page, python=False, **extra):
    """`extra` adds arguments to a command. A `python` block that names a file is written to it."""
    for language, code in BLOCK.findall(PAGES[page]):
        if language == "bash":
            for part in filter(str.strip, COMMAND.split(code.replace("\\\n", " "))):
                if part.startswith("jaxsocial "):
                    run(part, extra)
                else:
                    subprocess.run(["bash", "-euc", part], check=True)
        elif python and (file := re.match(r"# (\w+\.py)\n", code)):
            Path(file[1]).write_text(code)
        elif python:
            exec(code, {})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


def test_the_readme_runs(folder):
    """On synthetic videos, with tiny random networks in place of the hub's."""
    names = [f"clips/{label}/{n}.mp4" for label in "ab" for n in range(4)] + ["new_clips/x.mp4"]
    for seed, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_video(name, moving_pattern(4, seed=seed))
    networks = [f"{key}={value}" for key, value in tiny_options(folder / "weights").items()]
    run_page("README.md", python=True, prepare=networks, train=SMALL, sweep=SMALL)
    assert "x.mp4" in Path("answers.csv").read_text()
    assert "gat" in Path("study/report/results.md").read_text()


def test_the_tutorial_ends_with_a_table_of_its_operator(folder):
    run_page("tutorial.md", python=True, prepare=["clips=32", "frames=4"], train=SMALL, sweep=SMALL)
    assert "my_ops:Gated" in Path("study/report/results.csv").read_text()


@pytest.mark.parametrize("page", sorted(RUNNABLE))
def test_the_commands_run(page, real_data, folder):
    for dataset in real_data.iterdir():
        Path(dataset.name).symlink_to(dataset)
    run_page(page)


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
