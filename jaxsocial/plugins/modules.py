"""Imports a plug-in from its `Source`, and builds the Flax module that a config names.

Python's own import would hand back an earlier version: from `sys.modules` in a notebook, or from a
.pyc after a quick edit. So each version is imported inside a package named after its digest, and
several can run side by side.
"""

import builtins
import dataclasses
import importlib
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar, get_type_hints

import flax.linen as nn

from jaxsocial.config.fields import CONVERTIBLE, apply, is_convertible
from jaxsocial.errors import UserError, unknown
from jaxsocial.plugins.source import SHARED, Source, Sources, is_plugin

PREFIX = "_jaxsocial_plugin_"
Base = TypeVar("Base", bound=nn.Module)


def find_class(
    key: str, name: str, built_in: Mapping[str, type[nn.Module]], sources: Sources
) -> type[nn.Module]:
    """Returns the module that `key=name` names: one of `built_in`, or a class in `sources[key]`."""
    if is_plugin(name):
        return plugin_class(key, name, sources[key], nn.Module, "flax.linen.Module")
    if name.lower() not in built_in:
        error = unknown(key.rpartition(".")[2], name, built_in, key)
        raise UserError(f"{error} Name your own as module:Class or file.py:Class.")
    return built_in[name.lower()]


def plugin_class(
    key: str, name: str, source: Source, base: type[Base], base_name: str
) -> type[Base]:
    """Runs `source`, and returns its subclass of `base` that `key=name` names."""
    with blamed(f"{key}={name} does not import"):
        module = import_source(source)
    classes = {
        attribute: value
        for attribute, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base) and value is not base
    }
    class_name = name.rpartition(":")[2]
    if class_name not in classes:
        if hasattr(module, class_name) or not classes:
            raise UserError(f"{key}={name}: define '{class_name}' as a subclass of {base_name}.")
        raise unknown("class", class_name, classes, f"{key}={name}")
    return classes[class_name]


def instantiate(key: str, kind: type[nn.Module], arguments: Mapping[str, Any]) -> nn.Module:
    """Builds a module. `arguments` are checked against its fields, as a config's keys are."""
    where = f"{key}_args of {kind.__name__}"
    fields = {f.name: f for f in dataclasses.fields(kind) if f.name not in ("parent", "name")}
    if extra := sorted(arguments.keys() - fields.keys()):
        if not fields:
            raise UserError(f"{where}: it takes no arguments. Remove '{extra[0]}'.")
        raise unknown("argument", extra[0], fields, where)
    for name, field in fields.items():
        if name not in arguments and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"{where}: '{name}' has no default. Set {key}_args.{name}.")
    with blamed(where):
        types = get_type_hints(kind) if arguments else {}
    declarations = []
    for name in arguments:
        if not is_convertible(types[name]):
            raise UserError(
                f"{where}: to set '{name}' from a config, annotate it as {CONVERTIBLE}."
            )
        declared: Any = dataclasses.field(default=None, metadata=fields[name].metadata)
        declarations.append((name, types[name], declared))
    typed = apply(dataclasses.make_dataclass("Arguments", declarations)(), arguments, where)
    with blamed(where):
        return kind(**vars(typed), parent=None)


def parameters_of(module: nn.Module, optional: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Returns the names that `__call__` requires, and those of `optional` that it asks for."""
    parameters = inspect.signature(module).parameters.values() if callable(module) else ()
    asked = [p.name for p in parameters if p.name in optional]
    required = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    return [name for name in required if name not in asked], asked


@contextmanager
def blamed(what: str) -> Iterator[None]:
    """Turns any error into a `UserError` that begins with `what`: it is a plug-in's to mend."""
    try:
        yield
    except Exception as error:
        raise UserError(f"{what}: {explain(error)}") from error


def explain(error: Exception) -> str:
    """Returns an error as one line, with the last line of a plug-in that it passed through."""
    summary = f"{type(error).__name__}: " + str(error).partition("\n")[0]
    location = location_of(error)
    return f"{location}: {summary}" if location else summary


def location_of(error: Exception) -> str | None:
    """Returns the last file and line of a plug-in that an error passed through, if any."""
    locations = [
        f"{frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(PREFIX)
        and frame.f_code.co_filename == frame.f_globals.get("__file__")  # not a generated method
    ]
    return locations[-1] if locations else None


def import_source(source: Source) -> ModuleType:
    """Runs a source's module, once in a process, and returns it."""
    package = PREFIX + source.digest
    if package not in sys.modules:
        sys.meta_path.insert(0, _Importer(package, source))
    return importlib.import_module(f"{package}.{source.module}")


class _Importer(Loader):
    """A finder and loader that serves one source's files from memory."""

    def __init__(self, package: str, source: Source) -> None:
        self.package, self.source = package, source
        self.local = {path.split("/")[0].removesuffix(".py") for path in source.files} - SHARED

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, *parts = name.split(".")
        if package != self.package:
            return None
        file, folder = "/".join(parts) + ".py", "".join(f"{part}/" for part in parts)
        is_package = any(other.startswith(folder) for other in self.source.files)
        if not is_package and file not in self.source.files:
            return None
        state = f"{folder}__init__.py" if is_package else file
        return ModuleSpec(name, self, loader_state=state, is_package=is_package)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        path = module.__spec__.loader_state
        if path in self.source.files:
            module.__file__ = str(self.source.origins[path])
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
            exec(compile(self.source.files[path], module.__file__, "exec"), vars(module))

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        """Replaces `__import__`, so that the user's other modules come from the source too."""
        top = name.partition(".")[0]
        if level or top not in self.local:
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top}"]
