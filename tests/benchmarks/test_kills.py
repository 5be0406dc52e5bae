import json
import subprocess
import sys
from pathlib import Path

from benchmarks.kills import PLACES

ROOT = Path(__file__).parents[2]


def test_the_places_of_kills_name_code_that_exists():
    for mark in PLACES.values():
        file, _, function = mark.removeprefix("jaxsocial/").partition(":")
        path = ROOT / "jaxsocial" / file
        assert path.exists(), mark
        assert not function or f"def {function}(" in path.read_text(), mark


def test_killed_jobs_end_as_unbroken_ones(tmp_path):
    out = tmp_path / "kills.json"
    line = [sys.executable, "-m", "benchmarks.kills", "--quick", "--kills", "4", "--out", out]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(out.read_text())
    assert [sum(own["places"].values()) for own in found.values()] == [1, 1, 2]
    assert all(own["equal"] == own["jobs"] > 0 for own in found.values())
