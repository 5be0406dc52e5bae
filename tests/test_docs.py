"""Runs each page's `bash` blocks in order, and checks the manual's links and import paths.

Datasets, models and trainings are cut down. Blocks marked `sh` need a GPU, a cluster, many minutes
or the reader's own files, and do not run.
"""

import pkgutil
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

import jaxsocial
from jaxsocial import api
from jaxsocial.cli import app
from jaxsocial.config import Config, fields, load_config, presets
from jaxsocial.sources import FORMATS
from tests.extract.tiny_weights import tiny_options
from tests.extract.videos import moving_pattern, write_video

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```", re.S | re.M)
COMMAND = re.compile(r"^(jaxsocial .*)\n", re.M)

# These run in test_library.py, operators/test_guide.py and plugins/test_own_model_page.py.
TESTED_ELSEWHERE = {"api.md", "operators.md", "own_model.md"}
TESTED_WITH_PYTHON = {"README.md", "predict.md", "tutorial.md", "export.md"}
NEED_REAL_DATA = {"msgrm.md", "msir.md", "dual_glance.md", "film_tagger.md", "subspace.md"}
OTHER_PAGES = sorted(
    {name for name, text in PAGES.items() if "```bash" in text}
    - TESTED_ELSEWHERE
    - TESTED_WITH_PYTHON
)

SMALL_DATASET = ["clips=32", "frames=4"]
SMALL_MSGRM = ["model.width=8", "model.layers=1", "model.scales=2", "model.lstm=false"]

# What the manual of 0.2.0 showed, by module.
RELEASED_NAMES = {
    "jaxsocial": "InputsFailed UserError demo evaluate export inspect load predict prepare report "
    "sweep train",
    "jaxsocial.data.records": "Scene Schema Views",
    "jaxsocial.data.store": "Dataset Entry write_dataset",
    "jaxsocial.extract.config": "extraction_config",
    "jaxsocial.extract.decode": "Clip",
    "jaxsocial.extract.given": "Boxed",
    "jaxsocial.extract.pipeline": "Extractor.attempts Extractor.for_schema Extractor.scenes "
    "Extractor.segments",
    "jaxsocial.graph": "Scale band_to_dense cosine_distances cosine_similarities divide_sub_groups "
    "link_people mask_band multi_scale multi_scale_gcn normalize normalize_relations "
    "person_object_graph propagate_band propagate_dense propagate_jraph relation_matrix "
    "sliding_windows squared_distances sub_group_gcn to_graphs_tuple",
    "jaxsocial.testing": "check_operator",
}


def shrunk(arguments):
    """Adds the settings that make a command quick, except where the page shows the same key."""
    command, subject, line = arguments[0], arguments[1], " ".join(arguments)
    small = SMALL_DATASET if (command, subject) == ("prepare", "synthetic") else []
    if command in ("train", "sweep"):
        small = SMALL_MSGRM if subject.startswith("msgrm/") else []
        if not re.search(r"train\.steps=\d\d?\b", line):
            arguments = [word for word in arguments if not word.startswith("train.epochs=")]
            arguments.append("train.steps=4")
    return arguments + [pair for pair in small if pair.partition("=")[0] + "=" not in line]


def run(line, extra):
    arguments = shrunk(shlex.split(line, comments=True)[1:])
    result = CliRunner().invoke(
        app, arguments + extra.get(arguments[0], []), catch_exceptions=False
    )
    assert result.exit_code == 0 and result.stdout, f"{line}\n{result.output}"


def run_page(page, **extra):
    """Runs a page in the current folder, and returns the names that its Python defines.

    `extra` adds arguments to a command. A `python` block that names a file is written to it.
    """
    names, python = {}, page in TESTED_WITH_PYTHON
    for language, code in BLOCK.findall(PAGES[page]):
        if language == "bash":
            for part in filter(str.strip, COMMAND.split(code.replace("\\\n", " "))):
                if part.startswith("jaxsocial "):
                    run(part, extra)
                else:
                    subprocess.run(["bash", "-euc", part], check=True)
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif python:
            exec(code, names)
    return names


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


def test_the_readme_runs_and_its_demo_predicts(folder, monkeypatch):
    """On synthetic videos, with tiny random networks in place of the hub's."""
    # The demo takes no settings, so it is shrunk from inside. test_cli.py runs it at full size.
    api.prepare("synthetic", *SMALL_DATASET, out="demo/dataset")
    train, small = api.train, [*SMALL_MSGRM, "train.steps=4"]
    monkeypatch.setattr(api, "train", lambda *args, **kwargs: train(*args, *small, **kwargs))
    names = [f"clips/{label}/{n}.mp4" for label in "ab" for n in range(4)] + ["new_clips/x.mp4"]
    for seed, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_video(name, moving_pattern(4, seed=seed))
    networks = [f"{key}={value}" for key, value in tiny_options(folder / "weights").items()]
    readme = run_page("README.md", prepare=networks)
    assert "x.mp4" in Path("answers.csv").read_text()
    assert "gat" in Path("study/report/results.md").read_text()
    assert readme["embeddings"].ndim == 2
    assert len(run_page("predict.md")["predictions"]) == 2


def test_the_tutorial_ends_with_a_table_of_its_operator_and_its_run_exports(folder):
    run_page("tutorial.md")
    assert "my_ops:Gated" in Path("study/report/results.csv").read_text()
    [scores] = run_page("export.md")["scores"].values()
    assert scores.sum(-1).tolist() == pytest.approx([1, 1], abs=1e-5)


@pytest.mark.parametrize("page", OTHER_PAGES)
def test_the_commands_run(page, folder, request):
    if page in NEED_REAL_DATA:
        for dataset in request.getfixturevalue("real_data").iterdir():
            Path(dataset.name).symlink_to(dataset)
    run_page(page)


@pytest.mark.parametrize("module", RELEASED_NAMES)
def test_released_import_paths_still_work(module):
    for name in RELEASED_NAMES[module].split():
        assert callable(pkgutil.resolve_name(f"{module}:{name}")), name


def test_a_loaded_run_still_has_its_released_layout(tiny_run, clips):
    assert jaxsocial.load(tiny_run).run.layout.schema == clips.schema


def test_links_lead_to_a_page_and_a_heading():
    for name, text in PAGES.items():
        folder = ROOT if (ROOT / name).exists() else ROOT / "docs"
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
            target = folder / (file or name)
            assert target.exists(), f"{name}: {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{name}: {file}#{anchor}"


def test_every_preset_format_and_common_key_is_documented():
    everything = "".join(text for name, text in PAGES.items() if name != "CHANGELOG.md")
    assert [name for name in presets() if name not in everything] == []
    assert [name for name in FORMATS if f"`{name}`" not in PAGES["data.md"]] == []
    keys = [key for key, _, _ in fields.leaves(Config(None)) if key != "model"]
    assert [key for key in keys if f"`{key}" not in PAGES["configuration.md"]] == []


@pytest.mark.parametrize("preset", presets())
def test_a_preset_configures_the_model_of_its_folder(preset):
    assert load_config(preset).model.name == preset.partition("/")[0]
