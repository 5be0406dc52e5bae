"""A sweep's results as one JSON object, from the files of its runs alone."""

import math
from collections.abc import Sequence
from typing import Any

from jaxsocial.errors import UserError
from jaxsocial.metrics import lower_is_better
from jaxsocial.reports.statistics import Estimate, estimate
from jaxsocial.reports.units import is_fraction
from jaxsocial.runs.run import RESULT, read_result
from jaxsocial.sweeps.baseline import baselines, name_of
from jaxsocial.sweeps.folder import Repeat, Sweep

Json = dict[str, Any]


def summarize(sweep: Sweep) -> Json:
    """Returns a sweep's rows and the best of them. docs/sweeps.md lists the keys."""
    rows: list[Json] = []
    for row in sweep.rows:
        members = [_member(sweep, repeat) for repeat in row.repeats]
        states = [member["state"] for member in members]
        validation = _columns(members, "validation")
        rows.append(
            {
                "name": name_of(row.settings),
                "settings": row.settings,
                "overrides": row.overrides,
                "runs": len(members),
                "diverged": states.count("diverged"),
                "unfinished": states.count("unfinished"),
                **_columns(members),
                "validation": validation["mean"],
                "validation_counts": validation["counts"],
                "members": members,
            }
        )
    indices = baselines([row.settings for row in sweep.rows], sweep.baseline)
    for summary, index in zip(rows, indices, strict=True):
        baseline = None if index is None else rows[index]
        summary["baseline"] = baseline["name"] if baseline else None
        summary["difference"] = None
        if baseline and baseline is not summary:
            summary["difference"] = _difference(summary, baseline)
    return {"rows": rows, "best": _best(rows, sweep.best_by), "best_by": sweep.best_by}


def _member(sweep: Sweep, repeat: Repeat) -> Json:
    file = sweep.path / repeat.run / RESULT
    member: Json = {
        **vars(repeat),
        "state": "unfinished",
        "split": None,
        "metrics": {},
        "validation": {},
    }
    if (result := read_result(file.parent)) is None:
        return member
    try:
        values = [*result["metrics"].values(), *result["validation"].values()]
        if result["diverged"] or not all(v is None or math.isfinite(v) for v in values):
            return member | {"state": "diverged"}
        return (
            member | {"state": "done"} | {k: result[k] for k in ("split", "metrics", "validation")}
        )
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged ({error!r}). Delete it and train again.") from error


def estimate_of(members: Sequence[Json], metric: str, key: str = "metrics") -> Estimate | None:
    """Estimates a metric from the members for which it is defined. Returns None without any."""
    values = {(m["seed"], m["fold"]): v for m in members if (v := m[key].get(metric)) is not None}
    if not values:
        return None
    high = 1.0 if is_fraction(metric) and max(values.values()) <= 1 else math.inf
    is_signed = key == "difference" or min(values.values()) < 0
    return estimate(values, -high if is_signed else 0.0, high)


def count_of(members: Sequence[Json], metric: str, key: str = "metrics") -> int:
    """Counts the members for which a metric is defined."""
    return sum(member[key].get(metric) is not None for member in members)


def _columns(members: Sequence[Json], key: str = "metrics") -> Json:
    """Returns each metric's statistics, and the number of members behind them."""
    names = dict.fromkeys(name for member in members for name in member[key])
    estimates = {name: estimate_of(members, name, key) for name in names}
    return {
        "mean": {name: e and e.mean for name, e in estimates.items()},
        "std": {name: e and e.std for name, e in estimates.items()},
        "interval": {name: e and e.interval and list(e.interval) for name, e in estimates.items()},
        "counts": {name: count_of(members, name, key) for name in names},
    }


def _difference(row: Json, baseline: Json) -> Json:
    """Compares the runs of equal seed and fold, which every row lists in the same order."""
    pairs = []
    for run, other in zip(row["members"], baseline["members"], strict=True):
        if run["split"] and run["split"] == other["split"]:
            ours, theirs = run["metrics"], other["metrics"]
            differences = {
                name: None if None in (ours[name], theirs[name]) else ours[name] - theirs[name]
                for name in ours
                if name in theirs
            }
            pairs.append(run | {"difference": differences})
    return {"pairs": len(pairs), **_columns(pairs, "difference")}


def _best(rows: list[Json], metric: str) -> Json | None:
    """Chooses among the rows with a validation score for every run. The first wins a tie."""
    rows = [row for row in rows if row["validation_counts"].get(metric) == row["runs"]]
    if not rows:
        return None
    sign = -1 if lower_is_better(metric) else 1

    def signed_mean(members: list[Json]) -> float:
        validation = estimate_of(members, metric, "validation")
        assert validation
        return sign * validation.mean

    best = max(rows, key=lambda row: signed_mean(row["members"]))
    # One fold's validation clips are another's test clips, so the winner's own test score is
    # flattered. Letting each fold choose by itself gives a score that no test clip steered.
    folds = dict.fromkeys(member["fold"] for member in best["members"])
    chosen = [
        max(([m for m in row["members"] if m["fold"] == fold] for row in rows), key=signed_mean)
        for fold in folds
    ]
    nested = _columns([member for members in chosen for member in members])
    return {
        "name": best["name"],
        "settings": best["settings"],
        "by": metric,
        "validation": best["validation"][metric],
        "nested": nested if len(folds) > 1 and len(rows) > 1 else None,
    }
