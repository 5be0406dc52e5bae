"""Reads users' YAML. Values stay text until their type is known: 3e-4 is a rate, 007 a group."""

import functools
import re
import unicodedata
from collections import Counter
from typing import Any

import yaml

from jaxsocial.errors import UserError
from jaxsocial.settings import flatten

MOST_BYTES = 2**20  # of a file, also with its aliases written out
# A space or colon that is none to YAML, before or after a key: from a web page, or a CJK keyboard.
_LOOK_ALIKE = re.compile(r"^ *(?:[A-Za-z_.]+:?)?([\xa0\u3000\uff1a])", re.MULTILINE)


def parse_yaml(text: bytes, source: object) -> dict[str, Any]:
    try:
        if len(text) > MOST_BYTES:
            raise _TooLargeError
        loader = _Loader(text)
        if odd := _LOOK_ALIKE.search(loader.buffer):
            line = loader.buffer.count("\n", 0, odd.end()) + 1
            name = unicodedata.name(odd[1]).lower()
            raise UserError(f"{source}, line {line} has a {name}. Type a plain one.")
        tree = loader.get_single_data() or {}
    except _TooLargeError:
        raise UserError(
            f"{source} is too large for a config, which may have {MOST_BYTES >> 20} MiB with its "
            "aliases written out."
        ) from None
    except RecursionError:
        raise UserError(f"{source} is not valid YAML: it is nested without end.") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f"{source}, line {mark.line + 1}" if mark else source
        raise UserError(f"{where} is not valid YAML: {_cause(error)}") from None
    except yaml.YAMLError:
        raise UserError(f"{source} is not UTF-8 text. Save it as plain text in UTF-8.") from None
    if not isinstance(tree, dict):
        raise UserError(
            f"{source} must hold keys and values, with a colon and a space as in 'seed: 0'."
        )
    return tree


def _cause(error: yaml.MarkedYAMLError) -> str:
    said = ", ".join(filter(None, [error.context, error.problem]))
    if "'\\t'" in said:
        return "it has a tab. Use spaces."
    if "double-quoted" in said and "escape" in said:
        return "a backslash in double quotes begins an escape. Use single quotes."
    if "mapping values" in said or "expected ':'" in said:
        return "check the indentation, and that each key has a colon and a space, here and above."
    # What was left open began earlier.
    began = error.context_mark if error.problem_mark else None
    return said + (f" (from line {began.line + 1})." if began else ".")


class _TooLargeError(Exception):
    pass


class _Loader(yaml.BaseLoader):
    """Refuses a repeated key, which would silently replace the first, and follows `<<`."""

    def construct_document(self, node: yaml.Node) -> Any:
        @functools.cache
        def size(node: yaml.Node) -> int:
            if isinstance(node, yaml.ScalarNode):
                return len(node.value) + 1
            is_mapping = isinstance(node, yaml.MappingNode)
            parts = [part for pair in node.value for part in pair] if is_mapping else node.value
            return sum(map(size, parts)) + 1

        if size(node) > MOST_BYTES:
            raise _TooLargeError
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        tree: dict[Any, Any] = super().construct_mapping(node, deep)
        merged = tree.pop("<<", [])
        dotted = [name for key, value in tree.items() for name in flatten({key: value})]
        for keys in ([key.value for key, _ in node.value], dotted):
            for name, count in Counter(keys).items():
                if count > 1:
                    last = {key.value: key for key, _ in node.value}.get(name, node)
                    raise yaml.MarkedYAMLError(f"'{name}' is given twice", last.start_mark)
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise yaml.MarkedYAMLError("'<<' takes a mapping", node.start_mark)
            tree = other | tree
        return tree
