"""Gives a class that is passed from Python the name that a config would give it.

A run keeps its plug-ins' source, so that it opens in any process. A class from a notebook or a
script has no module to copy, so one is written from its definition and the names that it uses.
"""

import ast
import inspect
import linecache
import symtable
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from jaxsocial.errors import UserError
from jaxsocial.plugins.modules import PREFIX
from jaxsocial.plugins.source import PASSED, Source

MODULE = "notebook"


def name_of(kind: type) -> str:
    """Returns `module:Class` for a user's class, and the short name of a built-in operator."""
    if kind.__module__.startswith("jaxsocial.operators."):
        return kind.__name__.lower()
    if _is_importable(kind):
        return f"{kind.__module__}:{kind.__name__}"
    statements: dict[str, str] = {}
    _define(kind.__name__, kind, statements, kind)
    name, file = f"__main__:{kind.__name__}", f"{MODULE}.py"
    text = "\n".join(statements.values()).encode()
    PASSED[name] = Source(MODULE, {file: text}, {file: Path(f"<{MODULE}>")})
    return name


def _is_importable(value: Any) -> bool:
    module = sys.modules.get(value.__module__)
    is_file = value.__module__ != "__main__" and getattr(module, "__file__", None)
    return bool(is_file) and getattr(module, value.__qualname__, None) is value


def _define(name: str, value: Any, statements: dict[str, str], root: type) -> None:
    """Adds the statement that binds `name` to `value`, after those that it needs."""
    if name in statements:
        return
    statements[name] = ""  # a definition may use its own name
    statement = _simple_statement(name, value)
    if statement is None:
        statement, namespace = _definition(name, value, root)
        for used in _global_names(symtable.symtable(statement, name, "exec")):
            if used in namespace:
                _define(used, namespace[used], statements, root)
        if value.__name__ != name:
            statement += f"{name} = {value.__name__}\n"
    del statements[name]
    statements[name] = statement


def _simple_statement(name: str, value: Any) -> str | None:
    """Returns an assignment or an import that gives `value`, if there is one."""
    if isinstance(value, ModuleType):
        return f"import {value.__name__} as {name}"
    if text := _literal(value):
        return f"{name} = {text}"
    homes = [getattr(value, "__module__", ""), *sorted(sys.modules, key=lambda m: (len(m), m))]
    for attribute in (getattr(value, "__name__", name), name):
        for home in homes:
            names = getattr(sys.modules.get(home), "__dict__", {})
            is_module = "__file__" in names and not home.startswith(("__", PREFIX))
            if is_module and attribute in names and names[attribute] is value:
                return f"from {home} import {attribute} as {name}"
    return None


def _definition(name: str, value: Any, root: type) -> tuple[str, dict[str, Any]]:
    """Returns the source of a class or a function, and the variables that it can see."""
    members = vars(value).values() if isinstance(value, type) else [value]
    functions = [inspect.unwrap(member) for member in members if callable(member)]
    functions = [function for function in functions if isinstance(function, FunctionType)]
    if isinstance(value, type | FunctionType):
        namespace = dict(vars(sys.modules.get(value.__module__, sys.modules["__main__"])))
        # Python cannot find a class of a notebook, but it knows the cell of each function.
        sources = [(f, text) for f in functions if (text := _enclosing(f, value))]
        for function, _ in sources:
            namespace |= {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
        if sources:
            return sources[0][1], namespace
        with suppress(OSError, TypeError):
            if isinstance(value, type):
                return textwrap.dedent(inspect.getsource(value)), namespace
    fault = "its source cannot be found"
    if value is not root:
        fault = f"it uses '{name}', which is no import, plain constant, function or class"
    raise UserError(
        f"A run keeps the source of {root.__name__}, but {fault}. Put the class in a file, such as "
        f"my_ops.py, and pass my_ops:{root.__name__}."
    )


def _enclosing(function: FunctionType, value: Any) -> str | None:
    """Returns the source of `value`, if its definition holds `function` or is it."""
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)
    for node in ast.walk(ast.parse("".join(lines))):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == value.__name__:
            first = min(part.lineno for part in (node, *node.decorator_list))
            if first <= code.co_firstlineno <= (node.end_lineno or first):
                _freeze_defaults(node, value)
                return ast.unparse(node) + "\n"
    return None


def _freeze_defaults(node: ast.ClassDef | ast.FunctionDef, value: Any) -> None:
    """Writes in the constants that a definition got from variables that may have changed."""

    def frozen(expression: ast.expr, constant: Any) -> ast.expr:
        text = None if isinstance(expression, ast.Call) else _literal(constant)
        return ast.parse(text, mode="eval").body if text else expression

    if isinstance(node, ast.FunctionDef):
        defaults = getattr(inspect.unwrap(value), "__defaults__", None) or ()
        node.args.defaults = list(map(frozen, node.args.defaults, defaults))
        return
    for statement in node.body:
        match statement:
            case ast.FunctionDef(name=name) if callable(vars(value).get(name)):
                _freeze_defaults(statement, vars(value)[name])
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as expression):
                statement.value = frozen(expression, getattr(value, name, value))
            case ast.Assign(targets=[ast.Name(id=name)]):
                statement.value = frozen(statement.value, getattr(value, name, value))


def _literal(value: Any) -> str | None:
    """Returns the text of a plain constant, and None for any other value."""
    with suppress(ValueError, SyntaxError):
        if type(parsed := ast.literal_eval(repr(value))) is type(value) and parsed == value:
            return repr(value)
    return None


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    used = [symbol for symbol in table.get_symbols() if symbol.is_referenced()]
    yield from (symbol.get_name() for symbol in used if symbol.is_global())
    for child in table.get_children():
        yield from _global_names(child)
