"""The page's plots, as SVG whose text the browser sets in its by_value fonts."""

import base64
import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxsocial.reports.results import count_of, estimate_of
from jaxsocial.reports.statistics import Estimate
from jaxsocial.reports.units import axis_title, scale_of, title_of
from jaxsocial.runs.metric_log import read_entries
from jaxsocial.runs.run import METRICS
from jaxsocial.sweeps.baseline import name_of, text_of
from jaxsocial.sweeps.spec import FOLD, SEED
from jaxsocial.text.escape import one_line
from jaxsocial.text.fonts import families_for

Json = dict[str, Any]
COLORS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")
MAX_THIN_CURVES = 30  # of a row
MAX_POINTS = 200  # of a curve
MAX_TICKS = 12  # of a numeric axis
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxsocial",
    "text.parse_math": False,
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#94a3b8",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8edf3",
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), "#334155"),
}


class Plot(NamedTuple):
    """A picture for the page, with its title and legend."""

    title: str
    image: str  # a data URL
    legend: list[tuple[str, str]]  # colour and name


def axis_plots(rows: list[Json], metric: str) -> Iterator[Plot]:
    """Yields a plot for each axis, seeds and folds too, with a series for each other setting."""
    for axis in [*rows[0]["settings"], FOLD, SEED]:
        values: dict[str, Any] = {}
        runs: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for row in rows:
            others = name_of({key: v for key, v in row["settings"].items() if key != axis})
            for member in row["members"]:
                value = {**row["settings"], FOLD: member["fold"], SEED: member["seed"]}[axis]
                values[text_of(value)] = value
                runs[others][text_of(value)].append(member)
        series = {name: _points(by_value, metric) for name, by_value in runs.items()}
        if len(values) > 1 and any(series.values()):
            yield _axis_plot(axis, values, {k: v for k, v in series.items() if v}, metric)


class _Point(NamedTuple):
    estimate: Estimate
    is_partial: bool  # some of its runs lack the metric


def _points(runs: dict[str, list[Json]], metric: str) -> dict[str, _Point]:
    estimates = {value: estimate_of(members, metric) for value, members in runs.items()}
    return {
        v: _Point(e, count_of(runs[v], metric) < len(runs[v])) for v, e in estimates.items() if e
    }


def _axis_plot(
    axis: str, values: dict[str, Any], series: dict[str, dict[str, _Point]], metric: str
) -> Plot:
    """Draws numbers along the bottom, joined in order, and names down the side, for room."""
    numeric = axis != SEED and all(type(value) in (int, float) for value in values.values())
    upright = numeric or axis in (SEED, FOLD)
    order = sorted(values, key=values.__getitem__) if numeric else list(values)
    few, unit = len(series) <= len(COLORS), scale_of(metric)
    height = 3.2 if upright else min(max(0.8 + 0.36 * len(order), 3.2), 30)
    with _figure(height, "".join([axis, axis_title(metric), *order])) as axes:
        for n, by_value in enumerate(series.values()):
            shift = 0.5 * ((n + 0.5) / len(series) - 0.5) if few else 0
            points = [
                (position + shift, by_value[v].estimate)
                for position, v in enumerate(order)
                if v in by_value
            ]
            positions, means = (
                [position for position, _ in points],
                [unit * e.mean for _, e in points],
            )
            style: Json = {"color": COLORS[n] if few else COLORS[-1], "alpha": 1 if few else 0.35}
            xy = (positions, means) if upright else (means, positions)
            axes.plot(*xy, "o-" if numeric else "o", markersize=4.5, linewidth=1.3, **style)
            is_partial = [by_value[value].is_partial for value in order if value in by_value]
            if any(is_partial):
                centres = (list(compress(coordinates, is_partial)) for coordinates in xy)
                axes.plot(*centres, "o", markersize=2.5, color="white", zorder=3)
            bars = [
                (position, *(unit * end for end in e.interval))
                for position, e in points
                if e.interval
            ]
            if bars and few:
                (axes.vlines if upright else axes.hlines)(*zip(*bars, strict=True), lw=1.2, **style)
        names, scores = (axes.xaxis, axes.yaxis) if upright else (axes.yaxis, axes.xaxis)
        ticks = range(0, len(order), -(-len(order) // MAX_TICKS) if upright else 1)
        labels = [textwrap.fill(one_line(order[t]), 28, max_lines=2) for t in ticks]
        crowded = upright and sum(map(len, labels)) > 45
        tilt: Json = {"rotation": 35, "ha": "right"} if crowded else {}
        names.set_ticks(ticks, labels, **tilt)
        names.grid(False)
        scores.set_label_text(axis_title(metric))
        if upright:
            axes.set(xlim=(-0.5, len(order) - 0.5), xlabel=one_line(axis))
        else:
            axes.set(ylim=(len(order) - 0.5, -0.5))
        legend = list(zip(COLORS, series, strict=False)) if few and len(series) > 1 else []
        return Plot(f"{title_of(metric)} by {axis}", _data_url(axes), legend)


def curve_plots(sweep: Path, rows: list[Json], metric: str) -> Iterator[Plot]:
    """Yields the learning curves: each run thin, and its row's mean bold, a colour a row."""
    logs = [
        [
            read_entries(sweep / m["run"] / METRICS)
            for m in row["members"]
            if m["state"] != "diverged"
        ]
        for row in rows
    ]
    for split, name, title in (("train", "loss", "Training"), ("validation", metric, "Validation")):
        unit, label = scale_of(name), axis_title(name)
        with _figure(3.2, label) as axes:
            legend, has_partial = [], False
            for color, row, row_logs in zip(COLORS, rows, logs, strict=False):
                curves = [
                    {
                        e["step"]: unit * e[name]
                        for e in lines
                        if e["split"] == split and e.get(name) is not None
                    }
                    for lines in row_logs
                ]
                if curves := [curve for curve in curves if curve]:
                    _draw_curves(axes, curves, color)
                    of_all = (
                        ""
                        if len(curves) == row["runs"]
                        else f" ({len(curves)} of {row['runs']} runs)"
                    )
                    legend.append((color, row["name"] + of_all))
                    has_partial |= bool(of_all)
            if legend:
                axes.set(xlabel="step", ylabel=label, xlim=(0, None))
                axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5]))
                entries = legend if len(rows) > 1 or has_partial else []
                plot = Plot(f"{title} {label}", _data_url(axes), entries)
        if legend:
            yield plot


def _draw_curves(axes: Axes, curves: list[dict[int, float]], color: str) -> None:
    # Folds differ in length, and a mean over ever fewer runs would jump.
    shared = [step for step in curves[0] if all(step in curve for curve in curves)]
    mean = {step: fmean(curve[step] for curve in curves) for step in shared}
    thin = [(curve, 0.7, 0.25) for curve in curves[:MAX_THIN_CURVES] if len(curves) > 1]
    for curve, width, alpha in [*thin, (mean, 2, 1)]:
        steps = list(curve)[:: -(len(curve) // MAX_POINTS + 1)]
        marker = "o" if len(steps) < 3 else ""
        values = [curve[step] for step in steps]
        axes.plot(steps, values, marker=marker, ms=4, color=color, lw=width, alpha=alpha)


@contextmanager
def _figure(height: float, text: str) -> Iterator[Axes]:
    """Opens a figure whose fonts cover `text`, so that the layout leaves the right room for it."""
    fonts = {"font.family": [*families_for(text), "sans-serif"]}
    with matplotlib.style.context(["default", _STYLE, fonts]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the browser may have it
        yield Figure(figsize=(5.4, height), layout="constrained").subplots()


def _data_url(axes: Axes) -> str:
    svg = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
