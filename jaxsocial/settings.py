"""Fills frozen dataclasses from YAML and `key=value` text, refusing what they do not declare."""

import dataclasses
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from jaxsocial.errors import UserError, unknown

Settings = TypeVar("Settings")


def setting(
    default: Any, *, low: float = -math.inf, high: float = math.inf, traced: bool = False
) -> Any:
    """A numeric field with inclusive bounds. `traced`: it leaves the compiled program alone."""
    return dataclasses.field(default=default, metadata={"range": (low, high), "traced": traced})


def parse_pairs(pairs: Iterable[str]) -> dict[str, str]:
    """`["a.b=1"]` as `{"a.b": "1"}`. Values stay text until `apply` knows their field."""
    parsed = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"Expected key=value, got '{pair}'.")
        parsed[key.strip()] = value.strip()
    return parsed


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def leaves(settings: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """The dotted key, field and value of every setting in nested dataclasses."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            yield from leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, value


def replace(settings: Any, values: Mapping[str, Any]) -> Any:
    """`dataclasses.replace` with dotted keys and no checks, so the values may be tracers."""
    changes: dict[str, Any] = {}
    for key, value in values.items():
        name, dot, rest = key.partition(".")
        inner = changes.get(name, getattr(settings, name))
        changes[name] = replace(inner, {rest: value}) if dot else value
    return dataclasses.replace(settings, **changes)


def apply(settings: Settings, values: Mapping[str, Any], where: str = "") -> Settings:
    """A copy of `settings` with `values` (nested or dotted; typed or text) checked and set."""
    fields = {key: field for key, field, _ in leaves(settings)}
    current = {key: value for key, _, value in leaves(settings)}
    for key, value in flatten(values).items():
        parent, _, entry = key.rpartition(".")
        try:
            if isinstance(current.get(parent), dict):
                kind = get_args(fields[parent].type)[1]
                current[parent] = {**current[parent], entry: _convert(value, kind)}
            elif key in fields:
                current[key] = _in_range(_convert(value, fields[key].type), fields[key])
            else:
                # A key given without its section is nearer to its own field than to any look-alike.
                namesakes = [known for known in fields if known.endswith(f".{key}")]
                raise unknown("key", key, namesakes or fields, where)
        except TypeError as error:
            prefix = f"{where}: " if where else ""
            raise UserError(f"{prefix}'{key}' must be {error}, got '{value}'.") from None
    return replace(settings, current)


def _parse(text: str) -> Any:
    # OmegaConf's YAML reads 3e-4 as a number, which PyYAML's does not.
    try:
        return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index, call-overload]
    except (yaml.YAMLError, OmegaConfBaseException):
        return text


def _convert(value: Any, kind: Any) -> Any:
    """`value` as `kind`, or a TypeError that describes `kind`."""
    origin, options = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        is_null = value is None or (isinstance(value, str) and value.lower() in ("null", "none"))
        return None if is_null else _convert(value, options[0])
    if origin is Literal:
        if str(value).lower() not in options:
            raise TypeError("one of " + ", ".join(options))
        return str(value).lower()
    if origin is tuple:
        if isinstance(value, str):
            value = [item.strip(" '\"") for item in re.findall(r"[^,\[\]()]+", value)]
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(item, options[0]) for item in items)
    if kind is str:
        if not isinstance(value, str | int | os.PathLike):
            raise TypeError("text")
        return str(value)
    value = _parse(value) if isinstance(value, str) else value
    value = value.item() if hasattr(value, "item") else value
    if kind is bool and not isinstance(value, bool):
        raise TypeError("true or false")
    if kind in (int, float):
        is_number = type(value) in (int, float) and math.isfinite(value)
        if not is_number or kind(value) != value:
            raise TypeError("a whole number" if kind is int else "a number")
        return kind(value)
    return value


def _in_range(value: Any, field: dataclasses.Field[Any]) -> Any:
    if value is not None and "range" in field.metadata:
        low, high = field.metadata["range"]
        if not all(low <= item <= high for item in (value if type(value) is tuple else [value])):
            raise TypeError(f"at least {low}" if high == math.inf else f"from {low} to {high}")
    return value
