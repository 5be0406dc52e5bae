"""Reads the module that `my_ops:Mine` names, with the local modules it imports. Runs nothing."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jaxsocial.errors import UserError

# Never a plug-in's own code, wherever they lie: a second copy of one would not work.
SHARED = sys.stdlib_module_names | {"jaxsocial", "jax", "jaxlib", "flax", "jraph", "numpy"}

Name = tuple[str, ...]  # of a module


@dataclass(frozen=True)
class Source:
    """The code of a plug-in: its module, and the user's other modules which that imports."""

    module: str
    files: dict[str, bytes] = field(repr=False)  # by import path, such as `ops/mine.py`
    origins: dict[str, Path]  # where each was read, for tracebacks

    @property
    def digest(self) -> str:
        """A hash of the module's name and of all files."""
        content = repr((self.module, sorted(self.files.items())))
        return hashlib.sha256(content.encode()).hexdigest()[:32]


Sources = Mapping[str, Source]  # by the config key that names each
PASSED: dict[str, Source] = {}  # by name, of the classes that `classes.name_of` has been given


def is_plugin(name: str) -> bool:
    """Returns whether a name is of a user's class, as `module:Class` or `file.py:Class`."""
    return ":" in name


def read_sources(names: Mapping[str, str]) -> Sources:
    """Returns the source of each of `names`, by config key, that is not built in."""
    return {key: read_source(key, name) for key, name in names.items() if is_plugin(name)}


def digests(sources: Sources) -> dict[str, str]:
    """Returns the digest of each source, by config key."""
    return {key: source.digest for key, source in sources.items()}


def read_source(key: str, name: str) -> Source:
    """Reads the code that the setting `key=name` points to."""
    if name in PASSED:
        return PASSED[name]
    where, location = f"{key}={name}", name.rpartition(":")[0]
    # Folders of installed packages hold dependencies, and the others the user's own code.
    user_roots = [Path.cwd(), *(p for p in map(Path, sys.path) if not any(p.glob("*.dist-info")))]
    if location.endswith(".py"):
        file = Path(location).expanduser().absolute()
        root, module = _import_root(file)
        user_roots = [root, file.parent, *user_roots]
    else:
        module = tuple(location.split("."))
        root = _root_of(module, user_roots, where)
    if not _find(module, [root]):
        raise UserError(
            f"{where}: cannot find {location} in {Path.cwd()} or among installed packages. Name a "
            "module (my_ops:Mine) or a .py file without other dots (ops/mine.py:Mine)."
        )

    def locate(name: Name) -> Path | None:
        if name == module or (name[0] == module[0] and name[0] not in SHARED):
            return _find(name, [root])
        return None if name[0] in SHARED else _find(name, user_roots)

    return _gather(module, locate, where)


def _import_root(file: Path) -> tuple[Path, Name]:
    """Returns the folder that a file is imported from, and its name there."""
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root, file.relative_to(root).with_suffix("").parts


def _root_of(module: Name, user_roots: Sequence[Path], where: str) -> Path:
    """Returns the folder that a module would be imported from."""
    if module[0] in ("jaxsocial", "__main__", ""):
        raise UserError(
            f"{where}: give a built-in one by its short name. Pass the class of your own from "
            "Python, or put it in a file, such as my_ops.py for my_ops:Mine."
        )
    for root in user_roots:
        if _find(module, [root]):
            return root
    spec = importlib.util.find_spec(module[0])
    locations = [*(spec.submodule_search_locations or []), spec.origin] if spec else []
    return Path(locations[0]).parent if locations and locations[0] else Path.cwd()


def _find(name: Name, roots: Sequence[Path]) -> Path | None:
    if not all(part and "." not in part and "/" not in part for part in name):
        return None
    path = "/".join(name)
    files = (root / file for root in roots for file in (f"{path}/__init__.py", f"{path}.py"))
    return next((file.absolute() for file in files if file.is_file()), None)


def _gather(module: Name, locate: Callable[[Name], Path | None], where: str) -> Source:
    """Reads `module`, its parent packages, and all that they import which `locate` finds."""
    files, origins, pending, visited = {}, {}, [module], set()
    while pending:
        name = pending.pop()
        if not name or name in visited:
            continue
        visited.add(name)
        pending.append(name[:-1])
        if file := locate(name):
            is_package = file.name == "__init__.py" and name[-1] != "__init__"
            path = "/".join(name) + ("/__init__.py" if is_package else ".py")
            files[path], origins[path] = file.read_bytes(), file
            try:
                tree = ast.parse(files[path])
            except SyntaxError as error:
                raise UserError(f"{where}: {file}, line {error.lineno}: {error.msg}.") from None
            pending += _imports(tree, name if is_package else name[:-1])
    return Source(".".join(module), files, origins)


def _imports(tree: ast.Module, package: Name) -> Iterator[Name]:
    """Yields every name that an import statement may mean as a module, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            base = (*start, *(node.module.split(".") if node.module else ()))
            yield from ((*base, alias.name) for alias in node.names)
