"""The contracts of `lint-imports` can fail."""

import configparser
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FORBIDDEN = [
    ("graph.band", "cv2"),
    ("graph.windows", "jaxsocial.errors"),
    ("layers.pooling", "jaxsocial.data.store.reader"),
    ("metrics.ranked", "jaxsocial.training.step"),
    ("models.base", "jaxsocial.data.store.writer"),
    ("models.figures", "jaxsocial.runtime.distributed"),
    ("models.fine_tuning", "jaxsocial.runtime.lock"),
    ("backbones.clip", "huggingface_hub"),
    ("training.loop", "jaxsocial.models.msgrm"),
    ("api", "jaxsocial.cli"),
]


def test_the_contracts_forbid_modules_that_exist():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    names = " ".join(section.get("forbidden_modules", "") for section in config.values()).split()
    assert len(names) > 10
    assert [name for name in names if "*" not in name and not importlib.util.find_spec(name)] == []


def test_forbidden_imports_and_a_module_in_no_layer_break_them(tmp_path):
    pytest.importorskip("importlinter")
    package = tmp_path / "jaxsocial"
    shutil.copytree(ROOT / "jaxsocial", package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "setup.cfg", tmp_path)
    (package / "stray.py").touch()
    for importer, imported in FORBIDDEN:
        with (package / f"{importer.replace('.', '/')}.py").open("a") as file:
            file.write(f"import {imported}\n")
    lint = Path(sys.executable).with_name("lint-imports")
    done = subprocess.run([lint], cwd=tmp_path, capture_output=True, text=True)
    report = " ".join(done.stdout.split())
    assert done.returncode == 1 and "Contracts: 0 kept" in report and "jaxsocial.stray" in report
    assert [pair for pair in FORBIDDEN if "jaxsocial.{} -> {}".format(*pair) not in report] == []
