"""Turns a grid into rows and runs, and refuses its mistakes, without writing anything."""

import hashlib
import itertools
import json
import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from jaxsocial.config import fields
from jaxsocial.config.files import Layer, override, resolve
from jaxsocial.config.schema import Config, static_part, steps_of
from jaxsocial.data.folds import groups_of, split_rows
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.plugins.source import digests
from jaxsocial.runs.run import FREE_KEYS, RESULT, Run, fixed_settings
from jaxsocial.runtime.paths import children, to_path
from jaxsocial.runtime.progress import log
from jaxsocial.sweeps import folder
from jaxsocial.sweeps.baseline import baselines, text_of
from jaxsocial.sweeps.folder import RUNS, Repeat, Row, Sweep
from jaxsocial.sweeps.spec import ALL, FOLD, MAX_RUNS, REPEATS, VARIANT, Grid
from jaxsocial.training.commands import NewRun, task_for
from jaxsocial.training.step import Task


def digest_of(config: Config, fingerprint: str, sources: dict[str, str]) -> str:
    """`sources` are the digests of plug-ins."""
    text = json.dumps([fixed_settings(config), fingerprint, sources], sort_keys=True)
    identity = json.loads(text, parse_int=float)  # a default of 0 is read back from YAML as 0.0
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


class Folders:
    """A folder's name ends in its digest; the rest tells only of the grid that first trained it.

    A jaxsocial with other settings gave the same run another digest. So where no name matches, the
    folders are asked: their stored configs, read now, have the new settings at their defaults.
    """

    def __init__(self, runs: Path) -> None:
        self._runs, self._unasked = runs, children(runs)
        self._paths = {path.name.rpartition("-")[2]: path for path in self._unasked}
        self._matched: set[Path] = set()

    def find(self, digest: str, name: str) -> Path:
        """The folder that holds this run, or else a new one that begins with `name`."""
        while digest not in self._paths and self._unasked:
            if (path := self._unasked.pop()) not in self._matched:
                with suppress(UserError):  # no run, a damaged one or a newer one
                    run = Run(path)
                    if run.planned == run.config:
                        own = digest_of(run.config, run.fingerprint, run.digests)
                        self._paths.setdefault(own, path)
        path = self._paths.setdefault(digest, self._runs / f"{name}-{digest}")
        self._matched.add(path)
        return path


NAME_LENGTH = 60  # characters before the digest, which stay within 255 bytes in any script


@dataclass(frozen=True)
class Plan:
    sweep: Sweep
    dataset: Dataset
    overwrite: bool
    runs: int
    programs: list[tuple[Task, list[NewRun]]]  # what is left to train, by compiled program
    totals: list[int]  # each of those programs' runs, with the finished ones

    def describe(self) -> str:
        left = sum(len(jobs) for _, jobs in self.programs)
        return (
            f"Plan: {_count(self.runs, 'run')} in {_count(len(self.sweep.rows), 'row')}, "
            f"{self.runs - left} done already, {left} to train, "
            f"{_count(len(self.programs), 'compilation')}."
        )


def make_plan(grid: Grid, dataset: Dataset, out: Path, overwrite: bool = False) -> Plan:
    out = to_path(out)
    folder.check_destination(out)
    layers = [*grid.layers, Layer("", grid.fixed, {})]
    base = resolve(layers, {})
    axes = _typed_axes(grid, base, dataset)
    row_axes = {key: values for key, values in axes.items() if key not in REPEATS}
    repeats = _product({key: axes[key] for key in REPEATS if key in axes})

    splits_of = cache(partial(split_rows, dataset))
    folders = Folders(out / RUNS)
    members: dict[str, set[str]] = defaultdict(set)
    tasks: dict[str, Task] = {}
    jobs: dict[str, dict[str, NewRun]] = defaultdict(dict)
    rows = []
    for variant, point in itertools.product(grid.variants or [None], _product(row_axes)):
        overrides = grid.variants.get(variant or "", {})
        of_row = resolve([*layers, Layer(f"Variant '{variant}'", overrides, {})], point)
        static = static_part(of_row)
        if static not in tasks:
            tasks[static] = task_for(of_row, dataset)
        named = point if variant is None else {VARIANT: variant, **point}
        row = Row(named, {key: _value(of_row, key) for key in overrides}, [])
        for repeat in repeats:
            config = fields.replace(of_row, repeat)
            digest = digest_of(config, dataset.fingerprint, digests(tasks[static].sources))
            path = folders.find(digest, _name(named, repeat))
            members[static].add(digest)
            row.repeats.append(Repeat(f"{RUNS}/{path.name}", config.seed, config.data.fold))
            if overwrite or not (path / RESULT).exists():
                job = jobs[static][digest] = NewRun(path, config, splits_of(config.data))
                steps_of(config.train, len(job.splits["train"]))  # refuses too many
        rows.append(row)

    return Plan(
        Sweep(out, rows, _baseline(grid, rows), base.train.best_by),
        dataset,
        overwrite,
        runs=len({repeat.run for row in rows for repeat in row.repeats}),
        programs=[(tasks[static], list(own.values())) for static, own in jobs.items()],
        totals=[len(members[static]) for static in jobs],
    )


def _baseline(grid: Grid, rows: list[Row]) -> str | None:
    try:
        baselines([row.settings for row in rows], grid.baseline)
    except UserError:
        if not grid.baseline_may_be_gone:
            raise
        log.info(f"The baseline {grid.baseline} is not in this grid. Name another with --baseline.")
        return None
    return grid.baseline


def _typed_axes(grid: Grid, base: Config, dataset: Dataset) -> dict[str, list[Any]]:
    axes = dict(grid.axes)
    if [str(fold).lower() for fold in axes.get(FOLD, [])] == [ALL]:
        axes[FOLD] = groups_of(dataset.index)
        if not axes[FOLD]:
            raise UserError(
                f"{FOLD}=all tests on each group in turn, and {dataset.path} has no groups. Pass "
                f"{FOLD}=null to use its own splits."
            )
    runs = math.prod(map(len, axes.values())) * max(len(grid.variants), 1)
    if runs > MAX_RUNS:
        raise UserError(f"The grid has more than {MAX_RUNS:,} runs, which is the limit. Split it.")
    for key, given in axes.items():
        for free in FREE_KEYS & {key}:
            raise UserError(f"{free} leaves results alone, so it cannot be an axis. Fix its value.")
        typed = {}
        for value in (_value(override(base, {key: text}, "The grid"), key) for text in given):
            if text_of(value) in typed:
                raise UserError(f"The axis '{key}' has {text_of(value)} twice. Remove one.")
            typed[text_of(value)] = value
        axes[key] = list(typed.values())
    if None in axes.get(FOLD, []) and len(axes[FOLD]) > 1:
        raise UserError(f"The axis '{FOLD}' mixes folds with null. Sweep them apart.")
    return axes


def _value(config: Config, key: str) -> Any:
    values = {key: value for key, _, value in fields.leaves(config)}
    return (values | fields.flatten(values))[key]


def _product(axes: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]


def _name(row: dict[str, Any], repeat: dict[str, Any]) -> str:
    def words(values: dict[str, Any], length: int) -> str:
        named = (("" if k == VARIANT else k.rpartition(".")[2], v) for k, v in values.items())
        text = " ".join(f"{key} {text_of(value)}" for key, value in named)
        return re.sub(r"[^\w.+]+", "-", text)[:length].strip("-.")

    last = words(repeat, NAME_LENGTH // 2)
    return f"{words(row, NAME_LENGTH - len(last) - 1)}-{last}".strip("-") or "run"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
