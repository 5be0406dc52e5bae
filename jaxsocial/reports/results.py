"""A sweep's results as one JSON object, from the files of its runs alone."""

import json
import math
from collections.abc import Sequence
from typing import Any

from jaxsocial.errors import UserError
from jaxsocial.metrics import lower_is_better
from jaxsocial.reports.statistics import Estimate, estimate
from jaxsocial.reports.units import is_fraction
from jaxsocial.sweeps.baseline import baselines, name_of
from jaxsocial.sweeps.folder import Repeat, Sweep
from jaxsocial.training.run import RESULT

Json = dict[str, Any]


def summarize(sweep: Sweep) -> Json:
    """The keys are listed in docs/sweeps.md."""
    rows = []
    for row in sweep.rows:
        members = [_member(sweep, repeat) for repeat in row.repeats]
        states = [member["state"] for member in members]
        validation = _estimates(members, "validation")
        rows.append(
            {
                "name": name_of(row.settings),
                "settings": row.settings,
                "overrides": row.overrides,
                "runs": len(members),
                "diverged": states.count("diverged"),
                "unfinished": states.count("unfinished"),
                **_columns(_estimates(members)),
                "validation": {name: own.mean for name, own in validation.items()},
                "members": members,
            }
        )
    places = baselines([row.settings for row in sweep.rows], sweep.baseline)
    for own, place in zip(rows, places, strict=True):
        compared = place is not None and rows[place] is not own
        own["baseline"] = None if place is None else rows[place]["name"]
        own["difference"] = _difference(own, rows[place or 0]) if compared else None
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
    if not file.exists():
        return member
    try:
        result = json.loads(file.read_bytes())
        values = [*result["metrics"].values(), *result["validation"].values()]
        if result["diverged"] or not all(map(math.isfinite, values)):
            return member | {"state": "diverged"}
        return (
            member | {"state": "done"} | {k: result[k] for k in ("split", "metrics", "validation")}
        )
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged ({error!r}). Delete it and train again.") from error


def estimate_of(members: Sequence[Json], metric: str, key: str = "metrics") -> Estimate:
    """Over the members whose `key` has the metric."""
    values = {(m["seed"], m["fold"]): m[key][metric] for m in members if metric in m[key]}
    most = 1.0 if is_fraction(metric) and max(values.values()) <= 1 else math.inf
    is_signed = key == "difference" or min(values.values()) < 0
    return estimate(values, -most if is_signed else 0.0, most)


def _estimates(members: Sequence[Json], key: str = "metrics") -> dict[str, Estimate]:
    names = dict.fromkeys(name for member in members for name in member[key])
    return {name: estimate_of(members, name, key) for name in names}


def _columns(estimates: dict[str, Estimate]) -> Json:
    return {
        "mean": {name: own.mean for name, own in estimates.items()},
        "std": {name: own.std for name, own in estimates.items()},
        "interval": {name: own.interval and list(own.interval) for name, own in estimates.items()},
    }


def _difference(row: Json, baseline: Json) -> Json:
    """Between runs of the same seed and fold, which every row lists in the same order."""
    pairs = []
    for own, other in zip(row["members"], baseline["members"], strict=True):
        if own["split"] and own["split"] == other["split"]:
            ours, theirs = own["metrics"], other["metrics"]
            pairs.append(
                own | {"difference": {k: ours[k] - theirs[k] for k in ours if k in theirs}}
            )
    return {"pairs": len(pairs), **_columns(_estimates(pairs, "difference"))}


def _best(rows: list[Json], metric: str) -> Json | None:
    """On validation data, among the rows whose runs all finished. The first of tied ones."""
    rows = [row for row in rows if all(metric in m["validation"] for m in row["members"])]
    if not rows:
        return None
    sign = -1 if lower_is_better(metric) else 1

    def merit(members: list[Json]) -> float:
        return sign * estimate_of(members, metric, "validation").mean

    best = max(rows, key=lambda row: merit(row["members"]))
    # One fold's validation clips are another's test clips, so the winner's own test score is
    # flattered. Letting each fold choose by itself gives a score that no test clip steered.
    folds = dict.fromkeys(member["fold"] for member in best["members"])
    chosen = [
        max(([m for m in row["members"] if m["fold"] == fold] for row in rows), key=merit)
        for fold in folds
    ]
    nested = _estimates([member for own in chosen for member in own])
    return {
        "name": best["name"],
        "settings": best["settings"],
        "by": metric,
        "validation": best["validation"][metric],
        "nested": _columns(nested) if len(folds) > 1 and len(rows) > 1 else None,
    }
