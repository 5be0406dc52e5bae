"""Prints results of `benchmarks.step` as a Markdown table, and draws them.

python -m benchmarks.chart step.json untuned.json --out docs/speed.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

TITLES = {
    "frames101": "101 frames",
    "people1": "1 person",
    "fill30": "30 % filled",
    "width256": "Width 256",
    "batch7": "Batch 7",
    "pairs": "Grid in pairs",
}
OURS, THEIRS = "#1f6fb5", "#b4b9c0"


def title(workload: str) -> str:
    """Returns a workload's name as the docs show it."""
    return TITLES.get(workload, workload.capitalize())


def table(result: dict[str, Any]) -> str:
    """Returns a Markdown table of all forms. A twin that disagrees with jaxsocial gets no ratio."""
    columns = ["workload", "form", "ms (range)", "ratio", "x floor", "compile s", "peak MiB"]
    lines = [[*columns, "error: logits, gradients"], ["---"] * 8]
    for name, entry in result["workloads"].items():
        for form, row in entry["rows"].items():
            if "failed" in row or "ms" not in row:
                lines.append([title(name), form, "failed" if "failed" in row else "not timed"])
                continue
            ratio, errors = "", ""
            if "errors" in row:
                ratio = f"{row['ratio']:.2f}" if "ratio" in row else "none"
                gradients = max(e for key, e in row["errors"].items() if key != "logits")
                errors = f"{row['errors']['logits']:.0e}, {gradients:.0e}"
            cells = [
                f"{row['ms']:.3g} ({row['min']:.3g} to {row['max']:.3g})",
                f"**{ratio}**" if form == entry["peer"] else ratio,
                f"{row['times_floor']:.1f}",
                f"{row['compile_seconds']:.0f}",
                f"{row['device_peak_mib'] or row['host_peak_mib']:.0f}",
            ]
            lines.append([title(name), form, *cells, errors])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def pairs(result: dict[str, Any]) -> list[tuple[str, dict, dict]]:
    """Returns a label, jaxsocial's row and PyTorch's row for each comparison.

    A grid is compared both with `vmap` and with runs made one after another.
    """
    compared = []
    for name, entry in result["workloads"].items():
        rows = entry["rows"]
        peers = dict.fromkeys(filter(None, map(entry.get, ("peer_one_after_another", "peer"))))
        for peer in peers:
            how = "vmap" if peer.startswith("vmap") else "run by run"
            label = f"{title(name)}, {how}" if entry["size"]["members"] > 1 else title(name)
            compared.append((label, rows["jaxsocial"], rows[peer]))
    return compared


def draw(result: dict[str, Any], path: Path) -> None:
    """Saves a bar chart of the comparisons to `path`."""
    import matplotlib
    from matplotlib.figure import Figure

    labels, ours, theirs = zip(*pairs(result), strict=True)
    ratios = [row["ratio"] for row in theirs]
    figure = Figure(figsize=(8, 1.4 + 0.58 * len(labels)), layout="constrained")
    axes = figure.subplots()
    sides = (
        ("jaxsocial", OURS, -0.19, ratios, ours),
        ("PyTorch, fastest form", THEIRS, 0.19, [1] * len(labels), theirs),
    )
    for side, colour, offset, speeds, rows in sides:
        positions = [position + offset for position in range(len(labels))]
        bars = axes.barh(positions, speeds, 0.36, color=colour, label=side)
        notes = [f"{row['ms']:.3g} ms" for row in rows]
        if rows is ours:
            notes = [f"{ratio:.1f}x, {note}" for ratio, note in zip(ratios, notes, strict=True)]
        axes.bar_label(bars, notes, padding=4, fontsize=9)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=(0, 1.22 * max(*ratios, 1)), ylim=(len(labels) - 0.5, -0.5))
    axes.set_xlabel("Speed relative to PyTorch (longer is faster), with the time a step and run")
    axes.set_title(f"MSGRM's training step on {result['device']}, synthetic data", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "speed"}):  # the same results, the same file
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    """Runs the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="of one device")
    parser.add_argument("--out", type=Path, help="the chart, as .svg or .png")
    args = parser.parse_args()
    result, *others = (json.loads(path.read_text()) for path in args.results)
    for other in others:
        if other["device"] != result["device"]:
            parser.error(f"Results of {result['device']} and {other['device']} need a chart each.")
        result["workloads"] |= other["workloads"]
    print(table(result))
    if args.out:
        if not pairs(result):
            parser.error("No workload has a twin that agrees with the product: nothing to draw.")
        draw(result, args.out)


if __name__ == "__main__":
    main()
