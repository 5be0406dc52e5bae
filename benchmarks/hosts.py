"""Compares a run and a sweep of 5 seeds on 2 processes of 2 CPU devices with those on 1 device.

It also resumes the 2 processes' run on 1, 2 and 8 devices. Data is synthetic.

python -m benchmarks.hosts --out hosts.json
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

TOLERANCE, STEPS = 1e-5, 20
SETTINGS = [
    *("msgrm/demo", f"train.steps={STEPS}", "train.precision=float32", "model.dropout=0.1"),
    *("train.batch_size=17", "train.checkpoint_every=10", "train.log_every=5", "data.mirror=true"),
    *("model.layers=1", "model.scales=[2]"),
]


def start(
    arguments: Sequence[object], hosts: int, devices: int, **environment: str
) -> list[subprocess.Popen[str]]:
    """A Python process for each host, joined on loopback."""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", **environment}
    environment["JAX_NUM_CPU_DEVICES"] = str(devices)
    if hosts > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            environment["JAXSOCIAL_COORDINATOR"] = f"127.0.0.1:{free.getsockname()[1]}"
        environment["JAXSOCIAL_PROCESSES"] = str(hosts)
    return [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=environment | {"JAXSOCIAL_PROCESS": str(host)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for host in range(hosts)
    ]


def command(hosts: int, devices: int, *arguments: object) -> dict[str, Any]:
    processes = start(["-m", "jaxsocial", *arguments, "--json"], hosts, devices)
    printed, logs = zip(*(process.communicate() for process in processes), strict=True)
    if any(process.returncode for process in processes):
        sys.exit("\n".join(logs))
    return json.loads("".join(printed))  # only one host may print


def distance(one: Path, other: Path) -> dict[str, float]:
    """The largest differences between two runs' last weights, and between their metric lines."""
    import jax
    from orbax.checkpoint import v1 as orbax

    def weights(run: Path) -> np.ndarray:
        tree: Any = orbax.load(run / "checkpoints" / str(STEPS))
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree["params"])])

    def lines(run: Path) -> np.ndarray:
        entries = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return np.array([v for entry in entries for v in entry.values() if not isinstance(v, str)])

    return {read.__name__: float(abs(read(one) - read(other)).max()) for read in (weights, lines)}


def measure(folder: Path, more: list[str]) -> dict[str, dict[str, float]]:
    data, one, two = (folder / name for name in ("data", "one", "two"))
    common = [*SETTINGS, *more, "--data", data]
    command(1, 1, "prepare", "synthetic", "--out", data, "clips=150")
    tested = {}
    for out, size in ((one, 1), (two, 2)):
        command(size, size, "train", *common, "--out", out / "run")
        command(size, size, "sweep", *common, "--out", out / "sweep", "--grid", "seed=0,1,2,3,4")
        tested[out] = command(size, size, "evaluate", out / "run")["metrics"]

    found = {"run": distance(one / "run", two / "run")}
    found["evaluate"] = {"metrics": max(abs(v - tested[two][k]) for k, v in tested[one].items())}
    for run in sorted((one / "sweep/runs").iterdir()):
        found[f"sweep, {run.name[:6]}"] = distance(run, two / "sweep/runs" / run.name)
    for devices in (1, 2, 8):
        resumed = shutil.copytree(two / "run", folder / f"on{devices}")
        shutil.rmtree(resumed / "checkpoints" / str(STEPS))  # so it takes up at the one before
        command(1, devices, "train", *common, "--out", resumed)
        found[f"resumed on {devices}"] = distance(one / "run", resumed)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, help="Write the differences here, as JSON.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        found = measure(Path(folder).resolve(), options.settings)
    for name, own in found.items():
        print(f"{name:<16}" + "  ".join(f"{part} {value:.1e}" for part, value in own.items()))
    if options.out:
        options.out.write_text(json.dumps(found, indent=2))
    if not all(value < TOLERANCE for own in found.values() for value in own.values()):
        sys.exit(f"A difference is over {TOLERANCE}.")


if __name__ == "__main__":
    main()
