"""One HTML page that needs no other file, no network and no script."""

from pathlib import Path
from typing import Any

from jaxsocial.reports import plots
from jaxsocial.reports.classes import ClassScores
from jaxsocial.reports.tables import INTERVAL, metric_names, tables
from jaxsocial.runtime.paths import resolved
from jaxsocial.sweeps.baseline import name_of
from jaxsocial.text.templates import page_templates

Json = dict[str, Any]
MAX_DETAILED_ROWS = 24
MAX_CLASSES = 100  # with more, the commonest are listed


def to_html(path: Path, results: Json, classes: list[list[ClassScores]]) -> str:
    """Returns the report's page. `classes` has an entry for each row of the results."""
    rows, main = results["rows"], metric_names(results)[:1]
    members = [member for row in rows for member in row["members"]]
    detailed = [(rows[n], classes[n]) for n in _foremost(results, MAX_DETAILED_ROWS)]
    curved = [rows[n] for n in sorted(_foremost(results, len(plots.COLORS)))]
    environment = page_templates("jaxsocial.reports")
    environment.filters |= {"name": name_of, "count": lambda count: f"{round(count, 1):g}"}
    return environment.get_template("page.html").render(
        title=resolved(path).name,
        rows=rows,
        members=members,
        interval=INTERVAL,
        tables=tables(results),
        axes=[plot for metric in main for plot in plots.axis_plots(rows, metric)],
        curves=list(plots.curve_plots(path, curved, results["best_by"])),
        curved=len(curved),
        detailed=[(row, groups) for row, groups in detailed if groups],
        all_detailed=len(detailed) == len(rows),
        max_classes=MAX_CLASSES,
    )


def _foremost(results: Json, count: int) -> list[int]:
    """Returns the indices of `count` rows: the best, the baselines and then the others."""
    rows, best = results["rows"], results["best"] and results["best"]["settings"]
    ranks = [(row["settings"] != best, row["baseline"] != row["name"]) for row in rows]
    return sorted(range(len(rows)), key=ranks.__getitem__)[:count]
