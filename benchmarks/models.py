"""Times a model's training step against its PyTorch twin, on synthetic data.

python -m benchmarks.models msir dual_glance:pisc --out models.json

An argument names a module of benchmarks/twins, and after a colon one of its workloads. Each
contender has a process. They compile one after another, and are then timed in turn, in rounds.
"""

import argparse
import json
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.product import machine
from benchmarks.step import ROUNDING
from benchmarks.workers import Failure, Worker, add_options, milliseconds, workspace

PRODUCT, TWIN = "benchmarks.cases", "benchmarks.twins.harness"
FORMS = ("eager", "compiled")


def agrees(errors: dict[str, float], precision: str) -> bool:
    outputs, gradients = ROUNDING[precision]
    return all(e <= (gradients if "gradients/" in name else outputs) for name, e in errors.items())


def contest(
    workers: dict[str, Worker], module: str, name: str, folder: Path, args: argparse.Namespace
) -> dict[str, Any]:
    """A row for each contender. That of a twin which agrees has its `ratio` to the product."""
    product = workers["jaxsocial"]
    product.build("Product", module, name, folder / f"{module}.{name}", args.tiny)
    rows = {"jaxsocial": product.call("check")}
    exported = product.call("export") if args.forms else None
    for form in args.forms:
        try:
            workers[form].build("Twin", module, exported, form)
            row = workers[form].call("check")
            rows[form] = row | {"agrees": agrees(row["errors"], row["precision"])}
        except Failure as failure:
            rows[form], workers[form] = {"failed": str(failure)}, Worker(TWIN, args.limit)
    timed = {form: row for form, row in rows.items() if "failed" not in row}
    for _ in range(args.rounds):
        for form, row in timed.items():
            row.setdefault("rounds", []).append(workers[form].call(milliseconds, args.seconds))
    for row in timed.values():
        row["ms"] = statistics.median(row["rounds"])
        if row.get("agrees"):
            row["ratio"] = row["ms"] / rows["jaxsocial"]["ms"]
    if args.profile:
        rows["jaxsocial"]["profile"] = product.call("profile")
    return rows


def show(name: str, rows: dict[str, Any]) -> None:
    for form, row in rows.items():
        if "failed" in row:
            print(f"{name:28} {form:10} failed: {row['failed'][-2000:]}", flush=True)
            continue
        verdict = f"{row['ratio']:.2f} x the product's time" if "ratio" in row else ""
        if row.get("agrees") is False:
            verdict = f"DISAGREES: {row['errors']}"
        spread = f"({min(row['rounds']):.2f} to {max(row['rounds']):.2f})"
        print(f"{name:28} {form:10} {row['ms']:9.2f} ms {spread:22} {verdict}", flush=True)
        for kernel in row.get("profile", [])[:25]:
            print(f"{kernel['microseconds']:8.0f} us {kernel['calls']:4.0f} x {kernel['kernel']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("twins", nargs="+", metavar="TWIN[:WORKLOAD]")
    parser.add_argument("--forms", nargs="*", choices=FORMS, default=FORMS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.2, help="of a contender in a round")
    parser.add_argument("--profile", action="store_true", help="list the product's kernels")
    add_options(parser)
    args = parser.parse_args()

    with workspace(args.cache) as folder, ExitStack() as stack:
        workers = {form: Worker(TWIN, args.limit) for form in args.forms}
        product = workers["jaxsocial"] = Worker(PRODUCT, args.limit)
        stack.callback(lambda: [worker.close() for worker in workers.values()])
        result = product.function(machine) | {
            "command": " ".join(["python -m benchmarks.models", *sys.argv[1:]]),
            "data": "synthetic",
            "unit": "milliseconds a step",
            "workloads": {},
        }
        for twin, _, given in (argument.partition(":") for argument in args.twins):
            module = f"benchmarks.twins.{twin}"
            for name in [given] if given else product.function("workloads", module):
                rows = contest(workers, module, name, folder, args)
                result["workloads"][f"{twin}:{name}"] = rows
                args.out.write_text(json.dumps(result, indent=1) + "\n")
                show(f"{twin}:{name}", rows)


if __name__ == "__main__":
    main()
