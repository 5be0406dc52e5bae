"""Times one sweep of msgrm/demo against a `train` command for each of its seeds, on the CPU.

python -m benchmarks.sweep --out sweep.json
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from jaxsocial.config.fields import parse_pairs
from jaxsocial.config.files import load_config
from jaxsocial.runtime.resources import available_cores

PRESET = "msgrm/demo"


def command(*arguments: object, **environment: str) -> dict[str, Any]:
    """Its result, and its wall and CPU time from the start of Python to the exit."""
    line = [sys.executable, "-m", "jaxsocial", *map(str, arguments), "--json"]
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ | environment)
    wall, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(done.stderr)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return {"result": json.loads(done.stdout), "wall": wall, "cpu": cpu}


def sweep_seconds(out: Path, batch_size: int) -> float:
    """Time spent in training steps. Runs of one chunk share their clock, so each counts once."""
    results = [json.loads(file.read_bytes()) for file in out.glob("runs/*/result.json")]
    return sum({training_seconds(result, batch_size) for result in results})


def training_seconds(result: dict[str, Any], batch_size: int) -> float:
    return result["step"] * batch_size / result["examples_per_second"]


def timing(commands: list[dict[str, Any]], training: float) -> dict[str, float]:
    wall, cpu = (sum(one[key] for one in commands) for key in ("wall", "cpu"))
    return {"wall": wall, "training": training, "start_up": wall - training, "cpu": cpu}


def measure(folder: Path, runs: int, settings: list[str], cpu_devices: int) -> dict[str, Any]:
    os.environ.update(JAX_PLATFORMS="cpu", JAX_COMPILATION_CACHE_DIR=str(folder / "cache"))
    common = [PRESET, *settings, "--data", folder / "data"]
    batch_size = load_config(PRESET, parse_pairs(settings)).train.batch_size

    def sweep(out: str, *more: str) -> dict[str, Any]:
        grid = ["--grid", f"seed={','.join(map(str, range(runs)))}", "--out", folder / out]
        return command("sweep", *common, *more, *grid, JAX_NUM_CPU_DEVICES=str(cpu_devices))

    def train(out: str, *more: str) -> dict[str, Any]:
        return command("train", *common, *more, "--out", folder / out)

    command("prepare", "synthetic", "--out", folder / "data")
    # The number of steps is traced, so one step compiles all that the timed commands need.
    sweep("warm_sweep", "train.steps=1")
    train("warm_run", "train.steps=1")
    together = sweep("sweep")
    alone = [train(f"seed{seed}", f"seed={seed}") for seed in range(runs)]
    report = {
        "sweep": timing([together], sweep_seconds(folder / "sweep", batch_size)),
        "train": timing(alone, sum(training_seconds(one["result"], batch_size) for one in alone)),
    }
    report["sweep"]["accuracy"] = together["result"]["rows"][0]["mean"]["accuracy"]
    report["train"]["accuracy"] = sum(one["result"]["metrics"]["accuracy"] for one in alone) / runs
    ratios = {key: report["train"][key] / report["sweep"][key] for key in ("wall", "cpu")}
    return {**report, "speed_up": ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for both sides")
    parser.add_argument("--runs", type=int, default=32)
    parser.add_argument("--cpu-devices", type=int, default=1, help="of the sweep")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    asked = {key: value for key, value in vars(options).items() if key != "out"}
    with tempfile.TemporaryDirectory(prefix="jaxsocial-sweep-") as folder:
        report = {**asked, "cores": available_cores(), **measure(Path(folder), **asked)}
    print(json.dumps(report, indent=2))
    if options.out:
        options.out.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
