"""Reads and writes configs: YAML files, presets and overrides."""

import dataclasses
import difflib
import functools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from jaxsocial.config import fields
from jaxsocial.config.fields import flatten
from jaxsocial.config.schema import LENGTHS, Config
from jaxsocial.errors import UserError, unknown
from jaxsocial.runtime.paths import to_path

MAX_BYTES = 2**20  # of a file, also with its aliases written out
# A space or colon that is none to YAML, before or after a key: from a web page, or a CJK keyboard.
_LOOK_ALIKE = re.compile(r"^ *(?:[A-Za-z_.]+:?)?([\xa0\u3000\uff1a])", re.MULTILINE)


def parse_yaml(text: bytes, source: object) -> dict[str, Any]:
    try:
        if len(text) > MAX_BYTES:
            raise _TooLargeError
        loader = _Loader(text)
        if odd := _LOOK_ALIKE.search(loader.buffer):
            line = loader.buffer.count("\n", 0, odd.end()) + 1
            name = unicodedata.name(odd[1]).lower()
            raise UserError(f"{source}, line {line} has a {name}. Type a plain one.")
        tree = loader.get_single_data() or {}
    except _TooLargeError:
        raise UserError(
            f"{source} is too large for a config, which may have {MAX_BYTES >> 20} MiB with its "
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

        if size(node) > MAX_BYTES:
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


MAX_BASES = 16
_FILE_KEYS = ("base", "sweep")  # of a file, and no part of its config


def presets() -> list[str]:
    """Names such as `msgrm/sriv`."""
    folders = [
        folder for folder in resources.files("jaxsocial.configs").iterdir() if folder.is_dir()
    ]
    names = [f"{folder.name}/{file.name}" for folder in folders for file in folder.iterdir()]
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


class Layer(NamedTuple):
    """What one file says."""

    source: str
    values: dict[str, Any]  # by dotted key
    sweep: Any  # its `sweep` section, as written


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """The config of a YAML file or a preset, with `overrides` (dotted keys) applied."""
    return resolve(read_layers(source), overrides or {})


def resolve(layers: Sequence[Layer], overrides: Mapping[str, Any]) -> Config:
    from jaxsocial.models import MODELS, find_model

    layers = [*layers, Layer("", fields.flatten(overrides), {})]
    names = [layer.values["model.name"] for layer in layers if "model.name" in layer.values]
    name = str(names[-1]) if names else "msgrm"
    if name not in MODELS:
        raise unknown("model", name, MODELS, "model.name")
    config = Config(find_model(name).Config(name=name))
    for layer in layers:
        config = override(config, layer.values, layer.source)
    for key in ("optimizers", "learning_rates"):
        for group in getattr(config.train, key).keys() - find_model(name).param_groups:
            raise unknown("parameter group", group, find_model(name).param_groups, f"train.{key}")
    if min(config.train.learning_rates.values(), default=0) < 0:
        raise UserError("Each of 'train.learning_rates' must be at least 0.")
    if config.train.accumulate > 1 and find_model(name).couples_batch(config.model):
        raise UserError(
            "train.accumulate would change the result: this loss compares the examples of a batch "
            "with each other. Use more devices, or a smaller train.batch_size."
        )
    group, slash, metric = config.train.best_by.rpartition("/")
    return fields.replace(config, {"train.best_by": group + slash + metric.lower()})


def read_layers(source: str | Path) -> list[Layer]:
    """The file or preset `source`, after those that it builds on."""
    layers: list[Layer] = []
    while len(layers) < MAX_BASES:
        source = os.path.expanduser(source)
        tree = read_yaml(source)
        base, sweep = tree.pop("base", None), tree.pop("sweep", None)
        for key in tree.keys() - {section.name for section in dataclasses.fields(Config)}:
            if difflib.get_close_matches(key.lower(), _FILE_KEYS, cutoff=0.7):
                raise unknown("key", key, _FILE_KEYS, str(source))
        layers.insert(0, Layer(str(source), fields.flatten(tree), sweep or {}))
        if not base:
            return layers
        beside = to_path(source).parent / os.path.expanduser(str(base))
        if not beside.is_file() and base not in presets():
            raise unknown("base", base, presets(), str(source))
        source = beside if beside.is_file() else base
    raise UserError(f"{layers[-1].source}: its chain of 'base' files never ends.")


def override(config: Config, values: Mapping[str, Any], where: str = "") -> Config:
    """Sets dotted keys. A length in epochs replaces one in steps, and the other way round."""
    lengths = dict.fromkeys(LENGTHS)
    given = any(values.get(key) not in (None, "null", "") for key in lengths)
    config = fields.apply(config, {**(lengths if given else {}), **values}, where)
    if (config.train.epochs is None) == (config.train.steps is None):
        raise UserError(f"{where or 'The config'}: give one of train.epochs and train.steps.")
    return config


def read_yaml(source: str | Path) -> dict[str, Any]:
    if to_path(source).is_file():
        with to_path(source).open("rb") as file:
            text = file.read(MAX_BYTES + 1)  # enough to be refused
    elif str(source) in presets():
        text = resources.files("jaxsocial.configs").joinpath(f"{source}.yaml").read_bytes()
    else:
        raise unknown("config file or preset", source, presets())
    return parse_yaml(text, source)


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)
