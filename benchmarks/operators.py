"""Times MSGRM's step with other operators: against the GCN, with overlap, and against PyTorch.

python -m benchmarks.operators --out operators.json

The data is synthetic. Each contender has a process, and a row's contenders take turns in rounds.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.step import PRODUCT, agrees
from benchmarks.workers import Worker, add_options, workspace
from benchmarks.workloads import OPERATOR_SHAPES, Workload

TWIN = "benchmarks.twins.operators"
TWINS = ("pyg", "pyg-compiled", "compiled")
HAVE_TWINS = ("gat", "edgeconv", "gated")
Row = dict[str, dict[str, Any]]  # by contender


def step_ms(contender: Any) -> float:
    """Returns a step's mean time over at least a tenth of a second."""
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.1:
        count = max(steps, 1)
        contender.run(count)
        steps += count
    contender.rest()
    return 1e3 * elapsed / steps


def settings_of(operator: str) -> dict[str, str]:
    """Returns the config's keys for `NAME` or `NAME,ARGUMENT=VALUE`."""
    name, *arguments = operator.split(",")
    pairs = (argument.split("=") for argument in arguments)
    return {"model.operator": name} | {f"model.operator_args.{key}": value for key, value in pairs}


def measure(
    operator: str, size: Workload, gcn: Worker, folder: Path, args: argparse.Namespace
) -> Row:
    """Returns the times of one operator at one shape, beside the GCN's."""
    products = {"jaxsocial": size, "overlap": replace(size, overlap=4)}
    if args.longer:
        products["longer"] = replace(size, frames=4 * size.frames, clips=2 * size.batch)
    twins = args.twins if operator in HAVE_TWINS else []
    with ExitStack() as stack:
        modules = dict.fromkeys(products, PRODUCT) | dict.fromkeys(twins, TWIN)
        workers = {
            name: stack.enter_context(closing(Worker(module, args.limit)))
            for name, module in modules.items()
        }

        def prepare(name: str) -> dict[str, Any]:
            worker, case = workers[name], folder / "case.safetensors"
            if name in twins:
                worker.build("OperatorTwin", case, name)
                row = worker.call("check")
                worker.call("run", 3)  # until every batch's shapes are compiled
                return row | {"agrees": agrees(row["errors"], row["precision"])}
            data = folder / ("longer" if name == "longer" else "data")
            worker.build("Product", products[name], data, settings_of(operator))
            if name == "jaxsocial" and twins:
                worker.call("export", case)
            worker.call("run", 1)
            return worker.call("check") | worker.call("memory")

        with ThreadPoolExecutor(args.jobs) as pool:
            row = dict(zip(products, pool.map(prepare, products), strict=True))
            row |= dict(zip(twins, pool.map(prepare, twins), strict=True))
        row["gcn"], workers["gcn"] = gcn.call("memory"), gcn
        rounds = [
            {name: w.call(step_ms) for name, w in workers.items()} for _ in range(args.rounds)
        ]
    for name, entry in row.items():
        times = [times[name] for times in rounds]
        entry |= {"ms": statistics.median(times), "min": min(times), "max": max(times)}
    return row


def table(result: dict[str, Any]) -> str:
    """Returns a Markdown table. A twin that disagrees with jaxsocial counts for nothing."""
    columns = ["shape", "operator", "ms", *TWINS, "ratio", "x gcn: time, memory", "overlap"]
    lines = [[*columns, "4 x frames: time, memory"], ["---"] * (len(columns) + 1)]
    for shape, entry in result["shapes"].items():
        for operator, row in entry["rows"].items():
            ours = row["jaxsocial"]
            peers = {name: row[name]["ms"] for name in TWINS if row.get(name, {}).get("agrees")}
            cells = [
                f"{ours['ms']:.0f}",
                *(f"{peers[name]:.0f}" if name in peers else "" for name in TWINS),
                f"**{min(peers.values()) / ours['ms']:.2f}**" if peers else "",
                _ratios(ours, row["gcn"]),
                f"{row['overlap']['ms'] / ours['ms']:.2f}",
                _ratios(row["longer"], ours) if "longer" in row else "",
            ]
            lines.append([shape, operator, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _ratios(entry: dict[str, Any], base: dict[str, Any]) -> str:
    return ", ".join(f"{entry[key] / base[key]:.2f}" for key in ("ms", "step_mib"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = list(OPERATOR_SHAPES)
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
    parser.add_argument(
        "--operators", nargs="+", default=HAVE_TWINS, help="as model.operator, or NAME,ARG=VALUE"
    )
    parser.add_argument("--twins", nargs="*", choices=TWINS, default=TWINS)
    parser.add_argument("--longer", action="store_true", help="also time 4 times the frames")
    parser.add_argument("--rounds", type=int, default=5)
    add_options(parser)
    args = parser.parse_args()

    command = " ".join(["python -m benchmarks.operators", *sys.argv[1:]])
    result: dict[str, Any] = {"command": command, "data": "synthetic", "shapes": {}}
    with workspace(args.cache) as root:
        for shape in args.shapes:
            (folder := root / shape).mkdir()
            with closing(Worker(PRODUCT, args.limit)) as gcn:
                result |= gcn.function("machine")
                size = OPERATOR_SHAPES[shape].scaled(result["platform"] == "gpu", args.tiny)
                gcn.build("Product", size, folder / "data", {})
                gcn.call("run", 1)
                result["shapes"][shape] = entry = {"size": asdict(size), "rows": {}}
                for operator in args.operators:
                    entry["rows"][operator] = measure(operator, size, gcn, folder, args)
                    args.out.write_text(json.dumps(result, indent=1) + "\n")
    print(table(result))


if __name__ == "__main__":
    main()
