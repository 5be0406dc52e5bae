import json
import subprocess
import sys
from pathlib import Path


def test_killed_jobs_end_as_unbroken_ones(tmp_path):
    out = tmp_path / "kills.json"
    line = [sys.executable, "-m", "benchmarks.kills", "--quick", "--kills", "4", "--out", out]
    done = subprocess.run(line, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(out.read_text())
    assert [sum(own["places"].values()) for own in found.values()] == [1, 1, 2]
    assert all(own["equal"] == own["jobs"] > 0 for own in found.values())
