"""The figures of docs/limits.md are those that the code enforces."""

import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/limits.md").read_text(encoding="utf-8")
STATED = dict(re.findall(r"^\| (.+) \| (\d[\d,]*(?: MiB)?) \|$", PAGE, re.MULTILINE))

# For each row of the page: the constant, and the top-level package that defines it somewhere.
CONSTANTS = {
    "pixels of an image or frame": ("MAX_PIXELS", "extract"),
    "frames sampled from a clip (`frames`)": ("MAX_FRAMES", "extract"),
    "frames stored for a clip": ("MAX_FRAMES", "data"),
    "frames that a model reads (`data.frames`)": ("MAX_FRAMES", "config"),
    "segments of a timeline": ("MAX_SEGMENTS", "extract"),
    "detected people, objects or context boxes in a frame, each; people to be paired": (
        "MAX_BOXES",
        "extract",
    ),
    "people in an exported model": ("MAX_PEOPLE", "prediction"),
    "boxes in a clip; in `.npz`, frames times slots": ("MAX_BOXES", "data"),
    "a coordinate in a file of boxes": ("MAX_PIXELS", "sources"),
    "a frame's or track's number there": ("MAX_NUMBER", "sources"),
    "bytes of a clip's features, or of its kept frames": ("MAX_FEATURE_BYTES", "data"),
    "classes in a label group": ("MAX_CLASSES", "data"),
    "titles in a film catalogue": ("MAX_NUMBERED_CLASSES", "data"),
    "actors seen in a film sample": ("MAX_ACTORS", "sources"),
    "characters of a name in a film table": ("LONGEST_NAME", "sources"),
    "samples times features of a sparse multi-view table": ("MAX_VALUES", "sources"),
    "a table, or a JSON, ARFF or annotation file": ("MAX_BYTES", "sources"),
    "the line of a table's header": ("HEADER_WITHIN", "sources"),
    "a config, with its YAML aliases expanded": ("MAX_BYTES", "config"),
    "files in a chain of `base` configs": ("MAX_BASES", "config"),
    "runs in a grid": ("MAX_RUNS", "sweeps"),
}


def constant(name, package):
    files = [
        file
        for file in (ROOT / "jaxsocial" / package).rglob("*.py")
        if re.search(rf"^{name} = ", file.read_text(encoding="utf-8"), re.MULTILINE)
    ]
    assert len(files) == 1, f"{name} should be defined once in {package}, and is in {files}"
    module = ".".join(files[0].relative_to(ROOT).with_suffix("").parts)
    return getattr(importlib.import_module(module.removesuffix(".__init__")), name)


def test_every_row_is_checked():
    assert STATED.keys() == CONSTANTS.keys()
    assert len(STATED) == PAGE.count("\n|") - 2


@pytest.mark.parametrize("row", CONSTANTS)
def test_a_stated_limit_is_the_one_in_force(row):
    number, _, unit = STATED[row].replace(",", "").partition(" ")
    assert constant(*CONSTANTS[row]) == int(number) * {"": 1, "MiB": 2**20}[unit]
