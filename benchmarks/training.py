"""Times the whole job against the bare step, on synthetic scenes.

python -m benchmarks.training --out training.json

resident: `jaxsocial.train` on Paper, with its validation and checkpoints.
stream:   the same from disk, against the slower of disk and step.
scale:    ten times the frames, and ten times the clips.
startup:  `jaxsocial --help`, and compilations in a second run.

Everything compiles at once, each in its own process, and is then timed alone.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.workers import Failure, Worker, add_options, host_peak_mib, milliseconds, workspace
from benchmarks.workloads import MAIN, Workload
from jaxsocial.config.schema import TrainConfig

PARTS = ("resident", "startup", "stream", "scale")
PRODUCT, JOBS = "benchmarks.product", "benchmarks.jobs"
SMALL = Workload(frames=16, box_features=64, frame_features=64, width=128)
WARM_UP = {"train.steps": 2}


def sizes(on_gpu: bool, tiny: bool) -> dict[str, Workload]:
    paper = replace(MAIN["paper"], clips=256).scaled(on_gpu, tiny)
    small, clips = SMALL.scaled(on_gpu, tiny), 10 if tiny else 1000
    return {
        "paper": paper,
        "long": replace(paper, frames=10 * paper.frames, clips=12),
        "few": replace(small, clips=clips),
        "many": replace(small, clips=10 * clips),
    }


class Job:
    def __init__(self, args: argparse.Namespace, folder: Path, stack: ExitStack) -> None:
        self.args, self.folder, self.data = args, folder, folder / "paper"
        parts = set(args.parts)
        needs = {
            "paper": (PRODUCT, True),
            **dict.fromkeys(("long", "few", "many"), (PRODUCT, "scale" in parts)),
            **dict.fromkeys(("first", "second"), (JOBS, parts & {"resident", "startup"})),
            "stream": (JOBS, "stream" in parts),
        }
        self.workers = {
            name: stack.enter_context(closing(Worker(module, args.limit)))
            for name, (module, needed) in needs.items()
            if needed
        }
        self.machine = self.workers["paper"].function("machine")
        self.on_gpu = self.machine["platform"] == "gpu"
        self.sizes = sizes(self.on_gpu, args.tiny)
        self.ready = self._prepare()

    def _prepare(self) -> dict[str, Future]:
        def build(name: str) -> None:
            self.workers[name].build("Product", self.sizes[name], self.folder / name, {})

        def warm_up(name: str) -> dict[str, Any]:
            settings = WARM_UP | ({"data.placement": "stream"} if name == "stream" else {})
            return self.workers[name].function("train", self.sizes["paper"], self.data, settings)

        def submit(action: Any, *names: str) -> dict[str, Future]:
            return {name: pool.submit(action, name) for name in names if name in self.workers}

        with ThreadPoolExecutor(self.args.jobs) as pool:
            ready = submit(build, "long", "many", "few")
            self.workers["paper"].function("synthetic", self.sizes["paper"], self.data)
            return ready | submit(warm_up, "first", "stream") | submit(build, "paper")

    def worker(self, name: str) -> Worker:
        """Raises the failure of its preparation, if there was one."""
        self.ready[name].result()
        return self.workers[name]

    def bare_ms(self, name: str = "paper") -> float:
        return statistics.median(self.worker(name).call(milliseconds, 0.2) for _ in range(3))

    @cached_property
    def second_run(self) -> dict[str, Any]:
        """In a new process. Its config differs from the first run's in length at most."""
        every = 10 if self.args.tiny else TrainConfig.checkpoint_every
        # The run's clock stops at its last step, so one more step keeps the last checkpoint in.
        settings = {"train.steps": (3 if self.on_gpu else 1) * every + 1}
        settings = settings if "resident" in self.args.parts else WARM_UP
        return self.workers["second"].function("train", self.sizes["paper"], self.data, settings)

    def resident(self) -> dict[str, Any]:
        before, run, after = self.bare_ms(), self.second_run, self.bare_ms()
        bare = (before + after) / 2
        return run | {"bare_ms": [before, after], "times_bare": run["ms"] / bare}

    def stream(self) -> dict[str, Any]:
        run = self.worker("stream").function("stream", self.sizes["paper"], self.data, 48)
        bare = self.bare_ms()
        return run | {"bare_ms": bare, "times_slower": run["ms"] / max(bare, run["disk_ms"])}

    def scale(self) -> dict[str, Any]:
        def point(name: str) -> dict[str, Any]:
            worker, size = self.worker(name), self.sizes[name]
            memory = worker.call("memory") | {"host_peak_mib": worker.call(host_peak_mib)}
            times = {"ms": self.bare_ms(name)}
            if name in ("few", "many"):
                times["load_seconds"] = worker.call("load_seconds")
            return {"frames": size.frames, "clips": size.clips} | times | memory

        def growth(*names: str) -> dict[str, Any]:
            small, large = map(point, names)
            return {
                "small": small,
                "large": large,
                "times": {k: large[k] / small[k] for k in small},
            }

        return {"frames": growth("paper", "long"), "clips": growth("few", "many")}

    def startup(self) -> dict[str, Any]:
        def help_seconds() -> float:
            start, command = time.perf_counter(), [sys.executable, "-m", "jaxsocial", "--help"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            return time.perf_counter() - start

        runs = {"first_run": self.ready["first"].result(), "second_run": self.second_run}
        counts = {
            name: {key: run[key] for key in ("programs", "compilations")}
            for name, run in runs.items()
        }
        return {"help_seconds": statistics.median(help_seconds() for _ in range(5)), **counts}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    add_options(parser)
    args, began = parser.parse_args(), time.perf_counter()
    with workspace(args.cache) as folder, ExitStack() as stack:
        job = Job(args, folder, stack)
        command = " ".join(["python -m benchmarks.training", *sys.argv[1:]])
        result = {"command": command, "data": "synthetic", **job.machine}
        result["preparation_seconds"] = time.perf_counter() - began
        for part in (part for part in PARTS if part in args.parts):
            try:
                result[part] = getattr(job, part)()
            except (Failure, subprocess.CalledProcessError) as failure:
                result[part] = {"failed": str(failure)}
            result["seconds"] = time.perf_counter() - began
            args.out.write_text(json.dumps(result, indent=1) + "\n")
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
