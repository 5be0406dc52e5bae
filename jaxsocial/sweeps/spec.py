"""Reads a sweep's grid from the `sweep` sections of its files, and from the command line."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from jaxsocial.config import fields
from jaxsocial.config.files import Layer, read_layers
from jaxsocial.config.schema import LENGTHS
from jaxsocial.errors import UserError, unknown

SEED, FOLD = REPEATS = ("seed", "data.fold")  # they repeat a row; other keys make rows
VARIANT = "variant"  # where a row's settings hold the name of its variant
ALL = "all"  # as a fold: every group of the dataset
MAX_RUNS = 10_000
_NULLS = ("", "null", "~")
_SECTIONS = ("grid", "variants", "baseline")


@dataclass
class Grid:
    """What a sweep is asked for, before its values are typed or checked against a dataset.

    Attributes:
        layers: the config file, after those that it builds on.
        fixed: the command line's `key=value` settings.
        axes: the values of each key that varies.
        variants: named sets of settings, each of which is crossed with the axes.
        baseline: the name of the rows that the others are compared with.
    """

    layers: list[Layer]
    fixed: dict[str, Any]
    axes: dict[str, list[Any]] = field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    baseline: str | None = None
    baseline_may_be_gone: bool = False  # an axis has changed since it was named


def read_grid(
    source: str | Path,
    fixed: dict[str, Any],
    axes: Mapping[str, Any] | Sequence[str],
    baseline: str | None,
) -> Grid:
    """Returns the grid of a config: each file, and then the arguments, changes that of its base."""
    grid = Grid(read_layers(source), fixed)
    has_grid = False  # a grid that is then fixed at one point is a grid still
    for layer in grid.layers:
        where = f"{layer.source}: sweep"
        section = _mapping(layer.sweep, where)
        if unknown_keys := section.keys() - _SECTIONS:
            raise unknown("key", min(unknown_keys), _SECTIONS, where)
        file_axes = fields.flatten(_mapping(section.get("grid"), f"{where}.grid"))
        _change_axes(grid, layer.values, file_axes)
        if "variants" in section:
            grid.baseline, grid.variants = None, _variants(section["variants"], f"{where}.variants")
        if "baseline" in section:
            named = str(section["baseline"])
            grid.baseline, grid.baseline_may_be_gone = None if named in _NULLS else named, False
        has_grid |= bool(grid.axes or grid.variants)

    new_axes = fields.flatten(axes) if isinstance(axes, Mapping) else _parse_axes(axes)
    if both := new_axes.keys() & _with_lengths(fixed):
        raise UserError(
            f"'{min(both)}' is both fixed and an axis of --grid. Give only one of the two."
        )
    _change_axes(grid, fixed, new_axes)
    if baseline:
        grid.baseline, grid.baseline_may_be_gone = baseline, False
    if not (has_grid or grid.axes):
        raise UserError(
            f"The grid is empty: {source} has none. Add an axis, as in --grid seed=0,1,2."
        )
    _check(grid)
    return grid


def split_values(text: str) -> list[str]:
    """Splits at the commas outside brackets, so that `[1],[1,2]` holds two values."""
    return [part.strip() for part in re.findall(r"(?:\[[^\]]*\]|[^,])+", text) if part.strip()]


def _parse_axes(pairs: Sequence[str]) -> dict[str, str]:
    axes: dict[str, str] = {}
    for pair in [pairs] if isinstance(pairs, str) else pairs:
        [(key, values)] = fields.parse_pairs([pair]).items()
        if key in axes:
            raise UserError(f"--grid names '{key}' twice. List all its values in one {key}=a,b,c.")
        axes[key] = values
    return axes


def _change_axes(grid: Grid, fixed: Mapping[str, Any], axes: Mapping[str, Any]) -> None:
    """Removes the axes of the `fixed` keys, and adds or replaces the `axes`."""
    if str(fixed.get(FOLD)).lower() == ALL:
        axes = {FOLD: ALL, **axes}
    changed = _with_lengths([*fixed, *axes]) & grid.axes.keys()
    grid.baseline_may_be_gone |= bool(changed)
    for key in changed - axes.keys():
        del grid.axes[key]
    for key, values in axes.items():
        if isinstance(values, str):
            if values.count("[") != values.count("]"):
                raise UserError(f"The brackets of '{key}={values}' do not match.")
            values = split_values(values)
        values = values if isinstance(values, Iterable) else [values]
        grid.axes[key] = list(islice(values, MAX_RUNS + 1))  # enough to be refused
        if not grid.axes[key]:
            raise UserError(f"The axis '{key}' is empty. Give it values, as in {key}=a,b,c.")
        for whole, decimals in pairwise(map(str, grid.axes[key])):
            if key != FOLD and whole == "0" and re.fullmatch("0[0-9]+", decimals):
                raise UserError(f"The axis '{key}' has 0,{decimals}. Write 0.{decimals}.")


def _variants(section: Any, where: str) -> dict[str, dict[str, Any]]:
    return {
        name: fields.flatten(_mapping(values, f"{where}.{name}"))
        for name, values in _mapping(section, where).items()
    }


def _check(grid: Grid) -> None:
    if set(LENGTHS) <= grid.axes.keys():
        raise UserError("Make an axis of only one of train.epochs and train.steps.")
    for name, values in grid.variants.items():
        for key in values:
            if key in REPEATS:
                raise UserError(f"The variant '{name}' sets {key}. Put {key} in the grid instead.")
            if key in _with_lengths([*grid.axes, *grid.fixed]):
                raise UserError(
                    f"The variant '{name}' sets {key}, so the sweep cannot also fix it or make it "
                    "an axis. Leave it out, or write your own variants."
                )


def _with_lengths(keys: Iterable[str]) -> set[str]:
    """Returns `keys` with both epochs and steps if it has either, since they set one thing."""
    keys = set(keys)
    return keys.union(LENGTHS) if keys.intersection(LENGTHS) else keys


def _mapping(value: Any, where: str) -> Mapping[str, Any]:
    if value is None or value in _NULLS:
        return {}
    if not isinstance(value, Mapping):
        raise UserError(f"{where} must hold names, each with a colon and its value; got {value}.")
    return value
