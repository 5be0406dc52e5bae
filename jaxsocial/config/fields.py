"""Fills frozen dataclasses from YAML and `key=value` text, refusing what they do not declare."""

import copy
import dataclasses
import functools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from jaxsocial.errors import UserError, unknown

Settings = TypeVar("Settings")

CONVERTIBLE = "int, float, bool, str, a Literal of lower-case words, or a tuple of these"

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Brackets enclose a list only if the first is closed by the last: not in "(a) b,c (d)".
_ENCLOSED = re.compile(r"\[((?:[^][]|\[[^][]*\])*)\]|\(((?:[^()]|\([^()]*\))*)\)")
_ITEM = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*?))\s*(?:,|$)""")


class _WrongValue(Exception):
    """A value does not fit its field. The message describes what would."""


def setting(
    default: Any,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    traced: bool = False,
    per_run: bool = False,
) -> Any:
    """Declares a numeric field with inclusive bounds.

    Runs share a compiled program if they differ only in two kinds of field. A `traced` float is an
    argument of that program; a field of any other type cannot be, and is compiled in. A `per_run`
    field is read only on the host, and never by the network.
    """
    metadata = {"range": (low, high), "traced": traced, "per_run": per_run}
    return dataclasses.field(default=default, metadata=metadata)


def naming(*, per_run: bool = False) -> Any:
    """Declares an optional name from users' data, where "None" is a name like any other."""
    return dataclasses.field(default=None, metadata={"nulls": ("null", ""), "per_run": per_run})


def parse_pairs(pairs: Iterable[str]) -> dict[str, str]:
    """Turns `["a.b=1"]` into `{"a.b": "1"}`. Values stay text until `apply` knows their field."""
    parsed = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"Expected key=value, got '{pair}'.")
        parsed[key.strip()] = value.strip()
    return parsed


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested mappings as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def unflatten(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a mapping with dotted keys as nested mappings."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def leaves(settings: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """Yields the dotted key, field and value of every setting in nested dataclasses."""
    for field in _typed_fields(settings.__class__):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            yield from leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, value


@functools.cache
def _typed_fields(section: type) -> list[dataclasses.Field[Any]]:
    """Returns a dataclass's fields, with annotations that were left as text turned into types."""
    types, fields = get_type_hints(section), [copy.copy(f) for f in dataclasses.fields(section)]
    for field in fields:
        field.type = types[field.name]
    return fields


def replace(settings: Any, values: Mapping[str, Any]) -> Any:
    """Returns a copy with dotted keys replaced. Nothing is checked, so values may be tracers."""
    changes: dict[str, Any] = {}
    for key, value in values.items():
        name, dot, rest = key.partition(".")
        inner = changes.get(name, getattr(settings, name))
        changes[name] = replace(inner, {rest: value}) if dot else value
    return dataclasses.replace(settings, **changes)


def apply(settings: Settings, values: Mapping[str, Any], where: str = "") -> Settings:
    """Returns a copy of `settings` with `values` converted, checked and set.

    Args:
        settings: nested dataclasses.
        values: nested or by dotted key; typed or as text.
        where: the file or other origin of the values, for messages.
    """
    fields = {key: field for key, field, _ in leaves(settings)}
    current = {key: value for key, _, value in leaves(settings)}
    for key, value in flatten(values).items():
        table = next((name for name in fields if key.startswith(f"{name}.")), "")
        try:
            if table and _takes_entries(fields[table].type):
                entry = _convert(value, get_args(fields[table].type)[1])
                # An entry replaces a word that stood for the whole table.
                entries = current[table] if isinstance(current[table], dict) else {}
                current[table] = {**entries, key.removeprefix(f"{table}."): entry}
            elif key in fields:
                current[key] = _field_value(key, value, fields[key])
            elif not any(name.startswith(f"{key}.") for name in fields):
                # A key given without its section is nearer to its own field than to any look-alike.
                namesakes = [known for known in fields if known.endswith(f".{key}")]
                raise unknown("key", key, namesakes or fields, where)
            elif not _is_null(value):  # a section may be left empty
                first = next(name for name in fields if name.startswith(f"{key}."))
                raise _WrongValue(f"a section, with keys such as '{first}'")
        except _WrongValue as error:
            prefix = f"{where}: " if where else ""
            raise UserError(f"{prefix}'{key}' must be {error}, got '{value}'.") from None
    return replace(settings, current)


def is_convertible(kind: Any) -> bool:
    """Returns whether `apply` can turn text into a value of this type."""
    origin, options = get_origin(kind), get_args(kind)
    if origin is Literal:
        return all(option == str(option).lower() for option in options)
    if origin in (Union, UnionType, tuple):
        return {*options[1:]} <= {options[0], NoneType, ...} and is_convertible(options[0])
    return kind in (int, float, bool, str)


def _takes_entries(kind: Any) -> bool:
    return any(get_origin(option) is dict for option in (kind, *get_args(kind)))


def _is_null(value: Any, spellings: tuple[str, ...] | None = None) -> bool:
    if not isinstance(value, str):
        return value is None
    return value in spellings if spellings else value.lower() in ("null", "none", "~", "")


def _field_value(key: str, value: Any, field: dataclasses.Field[Any]) -> Any:
    kind = field.type
    if get_origin(kind) is dict:  # its entries come as keys of their own
        if _is_null(value) or value == "{}":
            return {}
        name = field.metadata.get("example", "NAME")
        raise _WrongValue(f"given for a name, as in {key}.{name}={value}")
    if get_origin(kind) in (Union, UnionType):
        if _is_null(value, field.metadata.get("nulls")):
            return None
        kind = get_args(kind)[0]
    return _in_range(_convert(value, kind), field)


def _convert(value: Any, kind: Any) -> Any:
    """Returns `value` as `kind`, or raises a `_WrongValue` that describes `kind`."""
    origin, options = get_origin(kind), get_args(kind)
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's numbers and arrays
    if origin is Literal:
        if str(value).lower() not in options:
            raise _WrongValue("one of " + ", ".join(options))
        return str(value).lower()
    if origin is tuple:
        value = _split(value) if isinstance(value, str) else value
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(item, options[0]) for item in items)
    if kind is Any:  # text, as YAML will give it back, until its reader knows the type
        return str(list(value) if isinstance(value, tuple) else value)
    if kind is str:
        if not isinstance(value, str | int | os.PathLike):
            raise _WrongValue("text")
        return str(value)
    if kind is bool:
        if str(value).lower() not in _TRUTH:
            raise _WrongValue("true or false")
        return _TRUTH[str(value).lower()]
    return _number(value, kind) if kind in (int, float) else value


def _split(text: str) -> list[str]:
    """Returns the items of `a,b` or `[a, b]`. Quotes protect an item's commas."""
    if enclosed := _ENCLOSED.fullmatch(text.strip()):
        text = enclosed[1] or enclosed[2] or ""
    return [item for parts in _ITEM.findall(text) if (item := "".join(parts))]


def _number(value: Any, kind: type) -> Any:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or kind(number) != number:
        raise _WrongValue("a whole number" if kind is int else "a number")
    return kind(number)


def _in_range(value: Any, field: dataclasses.Field[Any]) -> Any:
    if value is not None and "range" in field.metadata:
        low, high = field.metadata["range"]
        if not all(low <= item <= high for item in (value if type(value) is tuple else [value])):
            raise _WrongValue(f"at least {low}" if high == math.inf else f"from {low} to {high}")
    return value
