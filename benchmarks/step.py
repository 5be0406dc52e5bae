"""Times MSGRM's training step against its PyTorch twins, on synthetic scenes.

python -m benchmarks.step --out step.json

Each contender has a process. The product's compile first and the twins' next, so that neither side
tunes its kernels while the other uses the device. Then all are timed one at a time, in rounds.
"""

import argparse
import dataclasses
import json
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.chart import table
from benchmarks.workers import Failure, Worker, add_options, host_peak_mib, milliseconds, workspace
from benchmarks.workloads import FORMS, MAIN, PRODUCT_FORMS, UNTUNED, WORKLOADS, default_forms

# Relative errors of logits and of gradients. Rounding flips some ReLUs, which gradients feel more.
ROUNDING = {"float32": (1e-4, 2e-3), "bfloat16": (2e-2, 8e-2)}
PRODUCT, TWIN = "benchmarks.product", "benchmarks.twins.msgrm_step"
Key = tuple[str, str]  # a workload and a form


def agrees(errors: dict[str, float], precision: str) -> bool:
    logits, gradients = ROUNDING[precision]
    return all(e <= (logits if name == "logits" else gradients) for name, e in errors.items())


def compare(entry: dict[str, Any]) -> None:
    """Adds each row's ratio to the product, and names the fastest twin that agrees with it."""
    rows = {form: row for form, row in entry["rows"].items() if "ms" in row and "failed" not in row}
    for row in rows.values():
        if "floor_ms" in entry:
            row["times_floor"] = row["ms"] / entry["floor_ms"]
        if row.get("agrees") and "jaxsocial" in rows:
            row["ratio"] = row["ms"] / rows["jaxsocial"]["ms"]
    peers = [form for form, row in rows.items() if "ratio" in row and not FORMS[form].precision]
    alone = [form for form in peers if not FORMS[form].vmap]
    for key, forms in (("peer", peers), ("peer_one_after_another", alone)):
        entry[key] = min(forms, key=lambda form: rows[form]["ms"], default=None)


class Contest:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder, self.began = args, folder, time.perf_counter()
        self.workers: dict[Key, Worker] = {}
        self.saving = threading.Lock()
        self.large = Worker(PRODUCT, args.limit)
        self.result: dict[str, Any] = {
            "command": " ".join(["python -m benchmarks.step", *sys.argv[1:]]),
            "data": "synthetic",
            "unit": "milliseconds a step and run",
            "workloads": {},
        }

    def run(self) -> None:
        args, entries = self.args, self.result["workloads"]
        for name in args.workloads:
            self.workers[name, "jaxsocial"] = Worker(PRODUCT, args.limit)
        self.result |= self.large.function("machine")
        on_gpu, self.sizes = self.result["platform"] == "gpu", {}
        for name in args.workloads:
            self.sizes[name] = size = WORKLOADS[name].scaled(on_gpu, args.tiny)
            forms = dict.fromkeys(["jaxsocial", *(args.forms or default_forms(name, on_gpu))])
            forms = [f for f in forms if size.members > 1 or not (f in FORMS and FORMS[f].vmap)]
            rows = {form: {} for form in forms}
            entries[name] = {"size": dataclasses.asdict(self.sizes[name]), "rows": rows}
            for form in forms[1:]:
                self.workers[name, form] = Worker(TWIN if form in FORMS else PRODUCT, args.limit)

        side = 256 if args.tiny else 8192 if on_gpu else 2048
        with ThreadPoolExecutor(1) as background:  # while the others still make their data
            built = background.submit(self.large.build, "LargeProduct", side)
            self.each(self.prepare_product, PRODUCT_FORMS, args.jobs)
        built.result()
        rate = 2 * side**3 / min(self.large.call(milliseconds, 0.02) for _ in range(3))
        self.result["matmul_tflops"] = rate / 1e9
        for name, size in self.sizes.items():
            entries[name]["floor_ms"] = size.flops(size.fill) / rate
            entries[name]["floor_with_padding_ms"] = size.flops(1) / rate
        self.each(self.time_before_twins, PRODUCT_FORMS)
        if args.profile:
            self.each(self.profile, PRODUCT_FORMS)
        self.each(self.prepare_twin, FORMS, args.jobs)
        for _ in range(args.rounds):
            self.each(self.time, PRODUCT_FORMS | FORMS)

    def each(self, action: Callable[..., dict], forms: dict, jobs: int = 1) -> None:
        """Adds what `action` returns, or its failure, to the row of each contender of `forms`."""

        def attempt(key: Key) -> None:
            entry = self.result["workloads"][key[0]]
            try:
                news = action(*key, self.workers[key])
            except Failure as failure:
                news = {"failed": str(failure)}
                self.workers.pop(key).close()
                print(*key, "failed:", str(failure)[-1000:], file=sys.stderr)
            with self.saving:
                entry["rows"][key[1]] |= news
                compare(entry)
                self.result["seconds"] = time.perf_counter() - self.began
                self.args.out.write_text(json.dumps(self.result, indent=1) + "\n")

        keys = [key for key in self.workers if key[1] in forms]
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(attempt, sorted(keys, key=lambda key: list(self.sizes).index(key[0]))))
        print(f"{time.perf_counter() - self.began:4.0f} s  {action.__name__}", file=sys.stderr)

    def prepare_product(self, name: str, form: str, worker: Worker) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=self.folder) as data:
            worker.build("Product", self.sizes[name], Path(data) / "data", PRODUCT_FORMS[form])
        if form == "jaxsocial" and FORMS.keys() & self.result["workloads"][name]["rows"].keys():
            worker.call("export", self.folder / f"{name}.safetensors")
        return worker.call("check")

    def prepare_twin(self, name: str, form: str, worker: Worker) -> dict[str, Any]:
        worker.build("Twin", self.folder / f"{name}.safetensors", form)
        row = worker.call("check")
        worker.call("run", 1)
        worker.call("rest")
        return row | {"agrees": agrees(row["errors"], row["precision"])}

    def time(self, name: str, form: str, worker: Worker) -> dict[str, Any]:
        row = self.result["workloads"][name]["rows"][form]
        new = worker.call(milliseconds, self.args.seconds) / row["runs"]
        rounds = [*row.get("rounds", []), new]
        spread = {"ms": statistics.median(rounds), "min": min(rounds), "max": max(rounds)}
        return spread | {"rounds": rounds, "host_peak_mib": worker.call(host_peak_mib)}

    def time_before_twins(self, name: str, form: str, worker: Worker) -> dict[str, Any]:
        """Shows whether idle twins slow the product, and is there if the run is cut short."""
        took = worker.call(milliseconds, self.args.seconds)
        return {"ms_before_twins": took / self.sizes[name].members}

    def profile(self, name: str, form: str, worker: Worker) -> dict[str, Any]:
        return {"profile": worker.call("profile")}

    def close(self) -> None:
        for worker in (self.large, *self.workers.values()):
            worker.close()


def print_profiles(result: dict[str, Any], top: int = 12) -> None:
    for name, entry in result["workloads"].items():
        for form, row in entry["rows"].items():
            if kernels := row.get("profile"):
                total = sum(kernel["microseconds"] for kernel in kernels)
                print(f"{name}, {form}: {total:.0f} us in {len(kernels)} kernels")
                for k in kernels[:top]:
                    print(f"{k['microseconds']:8.0f} us {k['calls']:4.0f} x {k['kernel'][:56]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    groups = {"main": list(MAIN), "untuned": list(UNTUNED)}
    parser.add_argument("--workloads", nargs="+", choices=[*groups, *WORKLOADS], default=["main"])
    parser.add_argument(
        "--forms", nargs="+", choices=[*PRODUCT_FORMS, *FORMS], help="jaxsocial always runs"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.1, help="of a contender in a round")
    parser.add_argument("--profile", action="store_true", help="list the product's kernels")
    add_options(parser)
    args = parser.parse_args()
    names = (name for given in args.workloads for name in groups.get(given, [given]))
    args.workloads = list(dict.fromkeys(names))

    with workspace(args.cache) as folder, closing(Contest(args, folder)) as contest:
        contest.run()
    print_profiles(contest.result)
    print(table(contest.result))


if __name__ == "__main__":
    main()
