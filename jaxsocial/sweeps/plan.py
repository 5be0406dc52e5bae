"""Turns a grid into rows and runs, and refuses its mistakes, without writing anything."""

import hashlib
import itertools
import json
import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from jaxsocial.config import fields
from jaxsocial.config.files import Layer, override, resolve
from jaxsocial.config.schema import Config, static_part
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
from jaxsocial.training.commands import PlannedRun, RunPlanner, make_step_fns
from jaxsocial.training.step import StepFns

NAME_LENGTH = 60  # characters before the digest, which stay within 255 bytes in any script


def digest_of(config: Config, fingerprint: str, sources: dict[str, str]) -> str:
    """Returns a run's identity, from its config, its dataset and the digests of its plug-ins."""
    text = json.dumps([fixed_settings(config), fingerprint, sources], sort_keys=True)
    identity = json.loads(text, parse_int=float)  # a default of 0 is read back from YAML as 0.0
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


class RunFolders:
    """Finds the folder of each run in a sweep, by the digest at the end of the folder's name.

    A jaxsocial with fewer settings gave the same run another digest. So where no name matches, the
    stored configs are read, which gives the new settings their defaults, and are digested again.
    """

    def __init__(self, runs: Path) -> None:
        self._runs, self._unread = runs, children(runs)
        self._by_digest = {path.name.rpartition("-")[2]: path for path in self._unread}
        self._matched: set[Path] = set()

    def find(self, digest: str, name: str) -> Path:
        """Returns the folder that holds this run, or else a new one that begins with `name`."""
        while digest not in self._by_digest and self._unread:
            if (path := self._unread.pop()) not in self._matched:
                with suppress(UserError):  # no run, a damaged one or a newer one
                    run = Run(path)
                    if run.planned == run.config:
                        current = digest_of(run.config, run.fingerprint, run.digests)
                        self._by_digest.setdefault(current, path)
        path = self._by_digest.setdefault(digest, self._runs / f"{name}-{digest}")
        self._matched.add(path)
        return path


class Compilation(NamedTuple):
    """The runs of a sweep that share a compiled step."""

    fns: StepFns
    runs: list[PlannedRun]  # those that are left to train
    total: int  # with the finished ones


@dataclass(frozen=True)
class SweepPlan:
    """A sweep's rows, its number of distinct `runs`, and what is left to train."""

    sweep: Sweep
    dataset: Dataset
    overwrite: bool
    runs: int
    compilations: list[Compilation]

    def describe(self) -> str:
        """Returns the line that a sweep logs before it trains."""
        left = sum(len(compilation.runs) for compilation in self.compilations)
        return (
            f"Plan: {_count(self.runs, 'run')} in {_count(len(self.sweep.rows), 'row')}, "
            f"{self.runs - left} done already, {left} to train, "
            f"{_count(len(self.compilations), 'compilation')}."
        )


def make_plan(grid: Grid, dataset: Dataset, out: Path, overwrite: bool = False) -> SweepPlan:
    """Checks every run of a grid, and returns the plan for a sweep in the folder `out`."""
    out = to_path(out)
    folder.check_destination(out)
    layers = [*grid.layers, Layer("", grid.fixed, {})]
    base = resolve(layers, {})
    axes = _typed_axes(grid, base, dataset)
    row_axes = {key: values for key, values in axes.items() if key not in REPEATS}
    repeats = _product({key: axes[key] for key in REPEATS if key in axes})

    splits_of = cache(partial(split_rows, dataset))
    folders, planner = RunFolders(out / RUNS), RunPlanner(dataset, overwrite)
    stored = [] if overwrite else children(out / RUNS)
    # These three are keyed by the settings that are compiled in, and then by a run's digest.
    step_fns: dict[str, StepFns] = {}
    configs: dict[str, dict[str, Config]] = defaultdict(dict)
    to_train: dict[str, dict[str, PlannedRun]] = defaultdict(dict)
    rows = []
    for variant, point in itertools.product(grid.variants or [None], _product(row_axes)):
        overrides = grid.variants.get(variant or "", {})
        row_config = resolve([*layers, Layer(f"Variant '{variant}'", overrides, {})], point)
        static = static_part(row_config)
        if static not in step_fns:
            step_fns[static] = make_step_fns(row_config, dataset, stored)
        fns = step_fns[static]
        settings = point if variant is None else {VARIANT: variant, **point}
        row = Row(settings, {key: _value(row_config, key) for key in overrides}, [])
        for repeat in repeats:
            config = fields.replace(row_config, repeat)
            digest = digest_of(config, dataset.fingerprint, digests(fns.sources))
            path = folders.find(digest, _folder_name(settings, repeat))
            configs[static][digest] = config
            row.repeats.append(Repeat(f"{RUNS}/{path.name}", config.seed, config.data.fold))
            if overwrite or not (path / RESULT).exists():
                to_train[static][digest] = planner.plan(path, config, fns, splits_of(config.data))
        rows.append(row)

    compilations = []
    for static, runs in to_train.items():
        # The step leaves label smoothing out unless its own config has some.
        smoothing = max(config.train.label_smoothing for config in configs[static].values())
        config = fields.replace(step_fns[static].config, {"train.label_smoothing": smoothing})
        fns = replace(step_fns[static], config=config)
        compilations.append(Compilation(fns, list(runs.values()), len(configs[static])))
    sweep = Sweep(out, rows, _baseline(grid, rows), base.train.best_by)
    return SweepPlan(sweep, dataset, overwrite, sum(map(len, configs.values())), compilations)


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
    """Returns the grid's axes, with each value read as its key's type."""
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
    for key, texts in axes.items():
        if key in FREE_KEYS:
            raise UserError(f"{key} leaves results alone, so it cannot be an axis. Fix its value.")
        typed = {}
        for value in (_value(override(base, {key: text}, "The grid"), key) for text in texts):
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


def _folder_name(row: dict[str, Any], repeat: dict[str, Any]) -> str:
    def words(values: dict[str, Any], length: int) -> str:
        named = (("" if k == VARIANT else k.rpartition(".")[2], v) for k, v in values.items())
        text = " ".join(f"{key} {text_of(value)}" for key, value in named)
        return re.sub(r"[^\w.+]+", "-", text)[:length].strip("-.")

    last = words(repeat, NAME_LENGTH // 2)
    return f"{words(row, NAME_LENGTH - len(last) - 1)}-{last}".strip("-") or "run"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
