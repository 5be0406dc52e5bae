"""Results as tables of text, which each format then escapes and lays out in its in_group way."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxsocial.config.schema import TrainConfig
from jaxsocial.metrics import lower_is_better
from jaxsocial.reports.statistics import CONFIDENCE
from jaxsocial.reports.units import TITLES, figure, is_fraction, title_of
from jaxsocial.sweeps.baseline import text_of

Json = dict[str, Any]
MISSING, FLAG, BEST, LOWER = "-", "†", "*", "↓"
INTERVAL = f"{CONFIDENCE:.0%} interval"
_COUNT = re.compile(r"\(n=\d+\)")


@dataclass(frozen=True)
class ResultTable:
    """A table whose cells are plain text, not yet escaped for any format."""

    title: str
    header: list[str]
    rows: list[list[str]]
    names: int  # how many columns name a row; the others hold numbers
    notes: Sequence[str] = ()
    best: int | None = None  # the row to stress


def metric_names(results: Json, group: str = "") -> list[str]:
    """Returns the metrics of a label group, or of all together, with the main one first.

    That is the config's choice of `train.best_by`, or else the model's first. F1 micro, with
    which the metrics of several labels begin, gives way to the order of `TITLES`.
    """
    rows = results["rows"]
    every = dict.fromkeys(name for row in rows for name in row["mean"])
    in_group = {name.rpartition("/")[2]: name for name in every if name.rpartition("/")[0] == group}
    # With one label a clip, these two only repeat the accuracy.
    hidden = ("loss", "f1_micro", "subset_accuracy") if "accuracy" in in_group else ("loss",)
    chosen = results["best_by"].rpartition("/")[2]
    leading = [chosen] if chosen != TrainConfig.best_by else []
    leading += [name for name in list(in_group)[:1] if name != "f1_micro"]
    order = dict.fromkeys([*leading, *TITLES, *in_group])
    names = [in_group[name] for name in order if name in in_group.keys() - hidden]
    # The main metric has the interval, the difference and the plots, so it needs a value.
    main = [name for name in names if any(row["counts"].get(name) for row in rows)][:1]
    return list(dict.fromkeys([*main, *names]))


def group_tables(results: Json) -> list[ResultTable]:
    """Returns an overview for each label group, if there are several."""
    names = (name for row in results["rows"] for name in row["mean"])
    groups = dict.fromkeys(name.rpartition("/")[0] for name in names if "/" in name)
    return [overview(results, group) for group in groups]


def overview(results: Json, group: str = "") -> ResultTable:
    """Returns a row for each setting: all metrics, and the main one's interval and difference."""
    metrics, rows = metric_names(results, group), results["rows"]
    columns = {"Runs": [_runs(row) for row in rows]}
    for metric in metrics:
        columns[_header(metric)] = [_spread(row, metric, _finished(row)) for row in rows]
        if metric == metrics[0] and any(row["interval"].get(metric) for row in rows):
            columns[INTERVAL] = [_interval(row, metric) or MISSING for row in rows]
        if metric == metrics[0] and rows[0]["baseline"]:
            columns["Difference"] = [_difference(row, metric) for row in rows]
    title = f"{_split(results).capitalize()} results{f' for {group}' if group else ''}"
    title += ", in %" if metrics else ""
    return _table(title, results, columns, _notes(results, metrics[:1]) + _unit_notes(metrics))


def tables(results: Json) -> list[ResultTable]:
    """Returns the overview, the differences, the validation scores and each label group."""
    result = [overview(results)]
    if metric_names(results) and any(row["difference"] for row in results["rows"]):
        result.append(_differences(results))
    if _best_row(results) is not None:
        result.append(_validation(results))
    return result + group_tables(results)


def _differences(results: Json) -> ResultTable:
    rows = results["rows"]
    columns = {
        "Pairs": [str(row["difference"]["pairs"]) if row["difference"] else "" for row in rows]
    }
    for metric in metric_names(results):
        columns[_header(metric)] = [_difference(row, metric) for row in rows]
    notes = [_PAIRED.format(of=""), *_flag_note(results), *_unit_notes(metric_names(results))]
    return _table("Differences from the baseline, in points", results, columns, notes)


def _validation(results: Json) -> ResultTable:
    rows = results["rows"]
    columns = {"Runs": [_runs(row) for row in rows]}
    for metric in metric_names(results):
        if any(metric in row["validation"] for row in rows):
            columns[_header(metric)] = [_validation_mean(row, metric) for row in rows]
    notes = _flag_note(results) + _unit_notes(metric_names(results))
    return _table("Means on validation data, in %", results, columns, notes)


def _header(metric: str) -> str:
    return f"{title_of(metric)} {LOWER}" if lower_is_better(metric) else title_of(metric)


def _unit_notes(metrics: list[str]) -> list[str]:
    plain = ", ".join(title_of(metric) for metric in metrics if not is_fraction(metric))
    lower = [f"{LOWER} Lower is better."] if any(map(lower_is_better, metrics)) else []
    return lower + ([f"Not in %: {plain}."] if plain else [])


def _table(
    title: str, results: Json, columns: dict[str, list[str]], notes: list[str]
) -> ResultTable:
    rows, cells = results["rows"], []
    best = _best_row(results)
    for index, (row, *numbers) in enumerate(zip(rows, *columns.values(), strict=True)):
        names = [text_of(value) for value in row["settings"].values()]
        if index == best:
            names[-1] += f" {BEST}"
        cells.append([*names, *numbers])
    numbers = [cell for column in columns.values() for cell in column]
    if MISSING in numbers:
        notes = [*notes, "A dash stands for a figure that is undefined, or that no run has."]
    if any(_COUNT.search(cell) for cell in numbers):
        notes = [*notes, "(n=...) counts the runs behind a figure that the row's other runs lack."]
    keys = list(rows[0]["settings"])
    return ResultTable(title, [*keys, *columns], cells, len(keys), notes, best)


def _best_row(results: Json) -> int | None:
    settings = [row["settings"] for row in results["rows"]]
    has_choice = results["best"] and len(settings) > 1
    return settings.index(results["best"]["settings"]) if has_choice else None


def _finished(row: Json) -> int:
    return row["runs"] - row["diverged"] - row["unfinished"]


def _runs(row: Json) -> str:
    finished = _finished(row)
    return f"{finished} of {row['runs']} {FLAG}" if finished < row["runs"] else str(row["runs"])


def _count(count: int, runs: int) -> str:
    """Marks a figure that rests on fewer runs than its row shows."""
    return f" (n={count})" if count < runs else ""


def _spread(row: Json, metric: str, runs: int) -> str:
    if row["mean"].get(metric) is None:
        return MISSING
    spread = f" ± {figure(metric, row['std'][metric])}" if row["interval"][metric] else ""
    return figure(metric, row["mean"][metric]) + spread + _count(row["counts"][metric], runs)


def _validation_mean(row: Json, metric: str) -> str:
    if (mean := row["validation"].get(metric)) is None:
        return MISSING
    return figure(metric, mean) + _count(row["validation_counts"][metric], _finished(row))


def _interval(row: Json, metric: str, sign: str = "") -> str:
    ends = row["interval"].get(metric)
    return f"[{figure(metric, ends[0], sign)}, {figure(metric, ends[1], sign)}]" if ends else ""


def _difference(row: Json, metric: str) -> str:
    if not (paired := row["difference"]):
        return "baseline"
    if (mean := paired["mean"].get(metric)) is None:
        return MISSING
    text = f"{figure(metric, mean, '+')} {_interval(paired, metric, '+')}".strip()
    return text + _count(paired["counts"][metric], _finished(row))


def _split(results: Json) -> str:
    splits = {member["split"] for row in results["rows"] for member in row["members"]} - {None}
    return " and ".join(sorted(splits)) or "no"


_PAIRED = f"Differences{{of}} from the baseline are paired by seed and fold, with their {INTERVAL}."


def _notes(results: Json, main: list[str]) -> list[str]:
    rows, best = results["rows"], results["best"]
    seeds, folds = (len({m[key] for m in rows[0]["members"]}) for key in ("seed", "fold"))
    notes = []
    if seeds * folds > 1 and main:
        counts = [f"{n} {noun}" for n, noun in ((seeds, "seeds"), (folds, "folds")) if n > 1]
        samples = ", with seeds and folds as crossed random effects" if len(counts) > 1 else ""
        notes.append(
            f"Mean ± standard deviation over {' and '.join(counts)}. The interval is Student's "
            f"t{samples}."
        )
    if rows[0]["baseline"]:
        notes += [_PAIRED.format(of=f" in {title_of(metric)}") for metric in main]
    if len(rows) > 1 and best:
        notes.append(f"{BEST} The best {title_of(best['by'])} on validation data.")
        for metric in main if best["nested"] else ():
            notes[-1] += (
                f" With each fold choosing a row on its own validation data, {title_of(metric)} "
                f"is {_spread(best['nested'], metric, seeds * folds)}."
            )
    elif len(rows) > 1:
        by = title_of(results["best_by"])
        notes.append(f"No best row is chosen: none has a validation {by} for all of its runs.")
    if unscored := sum(m["state"] == "done" and not m["split"] for r in rows for m in r["members"]):
        notes.append(
            f"Runs without a score, as nothing was held out from their training: {unscored}."
        )
    return notes + _flag_note(results)


def _flag_note(results: Json) -> list[str]:
    counts = {key: sum(row[key] for row in results["rows"]) for key in ("diverged", "unfinished")}
    lost = " and ".join(f"{count} {state}" for state, count in counts.items() if count)
    return [f"{FLAG} The figures leave out some runs: {lost}."] if lost else []
