"""Each contract of `lint-imports` can fail."""

import configparser
import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")
CONTRACTS = {
    title.removeprefix("importlinter:contract:"): section
    for title, section in SETUP.items()
    if title.startswith("importlinter:contract:")
}
# For each contract, imports that it must refuse: a module of jaxsocial, and what that imports.
FORBIDDEN = {
    "layers": [
        ("prediction.scorer", "jaxsocial.training.step"),
        ("metrics.classification", "jaxsocial.training.step"),
        ("runs.run", "jaxsocial.sources.prepare"),
        ("api", "jaxsocial.cli"),
    ],
    "graph": [("graph.band", "cv2"), ("graph.windows", "jaxsocial.errors")],
    "networks": [
        ("layers.dense", "jaxsocial.data.store.reader"),
        ("models.base", "jaxsocial.data.store.writer"),
        ("models.figures", "jaxsocial.runtime.distributed"),
        ("backbones.clip", "huggingface_hub"),
    ],
    "training": [
        ("training.loop", "jaxsocial.models.msgrm"),
        ("prediction.answers", "jaxsocial.models.msir"),
    ],
}


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    """What each broken contract says of a copy with all forbidden imports and a stray module."""
    pytest.importorskip("importlinter")
    folder = tmp_path_factory.mktemp("contracts")
    package = folder / "jaxsocial"
    shutil.copytree(ROOT / "jaxsocial", package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "setup.cfg", folder)
    (package / "stray.py").touch()
    for importer, imported in (pair for pairs in FORBIDDEN.values() for pair in pairs):
        file = package / f"{importer.replace('.', '/')}.py"
        file.write_text(f"{file.read_text()}import {imported}\n")
    lint = Path(sys.executable).with_name("lint-imports")
    done = subprocess.run([lint], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    _, *parts = re.split(r"^(.+)\n-{4,}$", done.stdout, flags=re.MULTILINE)  # underlined headings
    texts = (" ".join(text.split()) for text in parts[1::2])
    return dict(zip(parts[::2], texts, strict=True))


@pytest.mark.parametrize("contract", CONTRACTS)
def test_forbidden_imports_break_their_contract(complaints, contract):
    for importer, imported in FORBIDDEN[contract]:
        assert f"jaxsocial.{importer} -> {imported}" in complaints[CONTRACTS[contract]["name"]]


def test_a_module_in_no_layer_breaks_the_layers(complaints):
    assert "jaxsocial.stray" in complaints[CONTRACTS["layers"]["name"]]


def test_the_contracts_forbid_modules_that_exist():
    names = " ".join(section.get("forbidden_modules", "") for section in CONTRACTS.values()).split()
    assert len(names) > 10
    assert [name for name in names if not importlib.util.find_spec(name)] == []
