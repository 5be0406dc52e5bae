"""Writes the report of a sweep, or of a run, which it reads as a sweep of one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxsocial.errors import UserError
from jaxsocial.reports.classes import classes_of
from jaxsocial.reports.formats import to_latex, to_markdown
from jaxsocial.reports.page import to_html
from jaxsocial.reports.results import summarize
from jaxsocial.reports.tables import tables
from jaxsocial.runs.run import REPORT, REPORT_FILES, Run, is_run
from jaxsocial.runtime.paths import write_whole
from jaxsocial.sweeps.baseline import text_of
from jaxsocial.sweeps.folder import Repeat, Row, Sweep, is_sweep, read_sweep
from jaxsocial.text.escape import to_csv

Json = dict[str, Any]


def write_report(path: Path, baseline: str | None) -> Json:
    """Writes the files into `path`/report, and returns the results with their paths."""
    sweep = _as_sweep(path)
    results = summarize(replace(sweep, baseline=baseline or sweep.baseline))
    rows = results["rows"]
    classes = [classes_of(path, row) for row in rows]
    texts = {
        "index.html": to_html(path, results, classes),
        "results.md": to_markdown(tables(results)),
        "results.tex": to_latex(tables(results)),
        "results.csv": to_csv([_row_record(row, results["best"]) for row in rows]),
        "runs.csv": to_csv([_run_record(row, m) for row in rows for m in row["members"]]),
        "classes.csv": to_csv(
            [
                {**_settings(row), "group": group.group, **scores}
                for row, groups in zip(rows, classes, strict=True)
                for group in groups
                for scores in group.scores
            ]
        ),
    }
    (path / REPORT).mkdir(exist_ok=True)
    for name in REPORT_FILES:  # the list by which --overwrite removes a stale report
        write_whole(path / REPORT / name, texts[name])
    return {**results, "files": [str(path / REPORT / name) for name in REPORT_FILES]}


def _as_sweep(path: Path) -> Sweep:
    if is_sweep(path):
        return read_sweep(path)
    if not is_run(path):
        fault = "is neither a run nor a sweep" if path.exists() else "does not exist"
        raise UserError(
            f"{path} {fault}. Give the --out of 'jaxsocial train' or 'jaxsocial sweep'."
        )
    config = Run(path).plain_config
    row = Row({}, {}, [Repeat(".", config.seed, config.data.fold)])
    return Sweep(path, [row], None, config.train.best_by)


def _settings(row: Json) -> Json:
    return {k: v if type(v) in (int, float) else text_of(v) for k, v in row["settings"].items()}


def _row_record(row: Json, best: Json | None) -> Json:
    record = _settings(row) | {key: row[key] for key in ("runs", "diverged", "unfinished")}
    record["best"] = text_of(best is not None and best["settings"] == row["settings"])
    record |= _estimates(row, "") | _validation(row)
    record |= {f"{metric}_validation_count": n for metric, n in row["validation_counts"].items()}
    if paired := row["difference"]:
        record |= {"baseline": row["baseline"], "pairs": paired["pairs"]}
        record |= _estimates(paired, "_difference")
    return record


def _estimates(columns: Json, suffix: str) -> Json:
    record: Json = {}
    for metric, mean in columns["mean"].items():
        ends = columns["interval"][metric]
        values = (columns["std"][metric], *ends) if ends else (None, None, None)
        names = (f"{metric}{suffix}_{part}" for part in ("mean", "std", "low", "high"))
        record |= dict(zip(names, (mean, *values), strict=True))
        record[f"{metric}{suffix}_count"] = columns["counts"][metric]
    return record


def _run_record(row: Json, member: Json) -> Json:
    about = {key: member[key] for key in ("seed", "fold", "run", "state", "split")}
    return _settings(row) | about | member["metrics"] | _validation(member)


def _validation(of: Json) -> Json:
    return {f"{metric}_validation": value for metric, value in of["validation"].items()}
