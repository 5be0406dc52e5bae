"""Makes the Flax module that a config names, and calls it with what it asks for."""

import dataclasses
import inspect
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import flax.linen as nn

from jaxsocial.config.fields import apply
from jaxsocial.errors import UserError, unknown
from jaxsocial.plugins.importer import blamed, import_source
from jaxsocial.plugins.source import Sources, is_plugin


def find_class(key: str, name: str, built_in: Mapping[str, Any], sources: Sources) -> Any:
    if not is_plugin(name):
        if name.lower() not in built_in:
            error = unknown(key.rpartition(".")[2], name, built_in, key)
            raise UserError(f"{error} Name your own as module:Class or file.py:Class.")
        return built_in[name.lower()]
    with blamed(f"{key}={name} does not import"):
        module = import_source(sources[key])
    classes = {
        own: value
        for own, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, nn.Module)
    }
    own = name.rpartition(":")[2]
    if own not in classes:
        if hasattr(module, own) or not classes:
            raise UserError(f"{key}={name}: define '{own}' as a subclass of flax.linen.Module.")
        raise unknown("class", own, classes, f"{key}={name}")
    return classes[own]


def instantiate(key: str, kind: type[nn.Module], arguments: Mapping[str, Any]) -> nn.Module:
    """`arguments` are checked against the class's fields, as a config's keys are."""
    where = f"{key}_args of {kind.__name__}"
    fields = {f.name: f for f in dataclasses.fields(kind) if f.name not in ("parent", "name")}
    for name in arguments.keys() - fields.keys():
        if not fields:
            raise UserError(f"{where}: it takes no arguments. Remove '{name}'.")
        raise unknown("argument", name, fields, where)
    for name, f in fields.items():
        if name not in arguments and f.default is f.default_factory is dataclasses.MISSING:
            raise UserError(f"{where}: '{name}' has no default. Set {key}_args.{name}.")
    with blamed(where):
        types = get_type_hints(kind) if arguments else {}
    given = []
    for name in arguments:
        if not _can_be_typed(types[name]):
            raise UserError(
                f"{where}: to set '{name}' from a config, annotate it as int, float, bool, str, a "
                "Literal of lower-case words, or a tuple of these."
            )
        field = dataclasses.field(default=None, metadata=fields[name].metadata)
        given.append((name, types[name], field))
    typed = apply(dataclasses.make_dataclass("Arguments", given)(), arguments, where)
    with blamed(where):
        return kind(**vars(typed), parent=None)


def _can_be_typed(kind: Any) -> bool:
    origin, options = get_origin(kind), get_args(kind)
    if origin is Literal:
        return all(option == str(option).lower() for option in options)
    if origin in (Union, UnionType, tuple):
        return {*options[1:]} <= {options[0], NoneType, ...} and _can_be_typed(options[0])
    return kind in (int, float, bool, str)


def parameters_of(module: nn.Module, optional: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """The names that `__call__` requires, and those of `optional` that it asks for."""
    parameters = inspect.signature(module).parameters.values() if callable(module) else ()
    asked = [p.name for p in parameters if p.name in optional]
    required = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    return [name for name in required if name not in asked], asked
