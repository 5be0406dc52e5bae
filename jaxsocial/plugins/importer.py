"""Imports a `Source` from its bytes, inside a package named after its digest.

Python's own import would hand back an earlier version: from `sys.modules` in a notebook, or from a
.pyc after a quick edit. Here each version has its own modules, and several can run side by side.
"""

import builtins
import importlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from jaxsocial.errors import UserError
from jaxsocial.plugins.source import SHARED, Source

PREFIX = "_jaxsocial_plugin_"


def import_source(source: Source) -> ModuleType:
    package = PREFIX + source.digest
    if package not in sys.modules:
        sys.meta_path.insert(0, _Importer(package, source))
    return importlib.import_module(f"{package}.{source.module}")


class _Importer(Loader):
    def __init__(self, package: str, source: Source) -> None:
        self.package, self.source = package, source
        self.local = {path.split("/")[0].removesuffix(".py") for path in source.files} - SHARED

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        package, *parts = name.split(".")
        if package != self.package:
            return None
        file, folder = "/".join(parts) + ".py", "".join(f"{part}/" for part in parts)
        is_package = any(path.startswith(folder) for path in self.source.files)
        if not is_package and file not in self.source.files:
            return None
        state = f"{folder}__init__.py" if is_package else file
        return ModuleSpec(name, self, loader_state=state, is_package=is_package)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        path = module.__spec__.loader_state
        if path in self.source.files:
            module.__file__ = str(self.source.origins[path])
            module.__builtins__ = vars(builtins) | {"__import__": self._import}
            exec(compile(self.source.files[path], module.__file__, "exec"), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in self.local:
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top}"]


def explain(error: Exception) -> str:
    """An error in one line, with the last line of a plug-in that it passed through."""
    places = [
        f"{frame.f_code.co_filename}, line {line}: "
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(PREFIX)
        and frame.f_code.co_filename == frame.f_globals.get("__file__")  # not a generated method
    ]
    return f"{''.join(places[-1:])}{type(error).__name__}: " + str(error).partition("\n")[0]


@contextmanager
def blamed(what: str) -> Iterator[None]:
    """Whatever a plug-in raises is its author's to mend."""
    try:
        yield
    except Exception as error:
        raise UserError(f"{what}: {explain(error)}") from error
