"""Reads and writes configs: YAML files, presets and overrides."""

import dataclasses
import difflib
import functools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from jaxsocial.config import fields
from jaxsocial.config.fields import flatten
from jaxsocial.config.schema import LENGTHS, Config
from jaxsocial.errors import UserError, unknown
from jaxsocial.runtime.paths import to_path

if TYPE_CHECKING:
    from jaxsocial.models import Source

DEFAULT_MODEL = "msgrm"
MAX_BASES = 16
MAX_BYTES = 2**20  # of a file, also with its aliases written out
# A space or colon that is none to YAML, before or after a key: from a web page, or a CJK keyboard.
_LOOK_ALIKE = re.compile(r"^ *(?:[A-Za-z_.]+:?)?([\xa0\u3000\uff1a])", re.MULTILINE)
_FILE_KEYS = ("base", "sweep")  # of a file, and no part of its config
_GROUP_TABLES = ("optimizers", "learning_rates")  # in `train`; their keys are parameter groups


def parse_yaml(text: bytes, source: object) -> dict[str, Any]:
    """Returns a YAML mapping. Values stay text, so that `007` or `3e-4` is read by its field."""
    try:
        if len(text) > MAX_BYTES:
            raise _TooLargeError
        loader = _Loader(text)
        if look_alike := _LOOK_ALIKE.search(loader.buffer):
            line = loader.buffer.count("\n", 0, look_alike.end()) + 1
            name = unicodedata.name(look_alike[1]).lower()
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
    """Returns what is wrong with a YAML file, in words that say how to mend it."""
    problem = ", ".join(filter(None, [error.context, error.problem]))
    if "'\\t'" in problem:
        return "it has a tab. Use spaces."
    if "double-quoted" in problem and "escape" in problem:
        return "a backslash in double quotes begins an escape. Use single quotes."
    if "mapping values" in problem or "expected ':'" in problem:
        return "check the indentation, and that each key has a colon and a space, here and above."
    # What was left open began earlier.
    began = error.context_mark if error.problem_mark else None
    return problem + (f" (from line {began.line + 1})." if began else ".")


class _TooLargeError(Exception):
    """A file is larger than `MAX_BYTES`."""


class _Loader(yaml.BaseLoader):
    """A loader that follows `<<`, and refuses a repeated key, which would replace the first."""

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


def presets() -> list[str]:
    """Returns the names of all presets, such as `msgrm/sriv`."""
    folders = [
        folder for folder in resources.files("jaxsocial.configs").iterdir() if folder.is_dir()
    ]
    names = [f"{folder.name}/{file.name}" for folder in folders for file in folder.iterdir()]
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))


class Layer(NamedTuple):
    """The settings of one file, or of the command line."""

    source: str
    values: dict[str, Any]  # by dotted key
    sweep: Any  # its `sweep` section, as written


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """Returns the config of a YAML file or a preset, with `overrides` (dotted keys) applied."""
    return resolve(read_layers(source), overrides or {})


def resolve(
    layers: Sequence[Layer], overrides: Mapping[str, Any], code: "Source | None" = None
) -> Config:
    """Returns the config that `layers` and then `overrides` describe.

    If it names a user's model, this runs `code` or, by default, the files that the name points to.
    """
    from jaxsocial.models import MODEL_KEY, find_model

    layers = [*layers, Layer("", flatten(overrides), {})]
    names = [layer.values[MODEL_KEY] for layer in layers if MODEL_KEY in layer.values]
    name = str(names[-1]) if names else DEFAULT_MODEL
    if any(other != name for other in names):
        layers = list(_for_model(name, layers))
    groups = [group for layer in layers for key in layer.values if (group := _group_in(key))]
    model = find_model(name, code, groups)
    config = Config(model.Config(name=name))
    for layer in layers:
        config = override(config, layer.values, layer.source)
    for table in _GROUP_TABLES:
        for group in getattr(config.train, table):
            if group not in model.param_groups:
                raise unknown("parameter group", group, model.param_groups, f"train.{table}")
    if min(config.train.learning_rates.values(), default=0) < 0:
        raise UserError("Each of 'train.learning_rates' must be at least 0.")
    if config.train.accumulate > 1 and model.couples_batch(config.model):
        raise UserError(
            "train.accumulate would change the result: this loss compares the examples of a batch "
            "with each other. Use more devices, or a smaller train.batch_size."
        )
    group, slash, metric = config.train.best_by.rpartition("/")
    return fields.replace(config, {"train.best_by": group + slash + metric.lower()})


def _for_model(name: str, layers: Sequence[Layer]) -> Iterator[Layer]:
    """Yields the layers without the settings that only a model which they named earlier has.

    So `model.name` can replace a preset's model, or be an axis of a sweep.
    """
    from jaxsocial.models import MODEL_KEY, find_model

    @functools.cache
    def keys_of(name: str) -> set[str]:
        model = find_model(name)
        keys = {key for key, _, _ in fields.leaves(model.Config(), "model.")}
        return keys | {f"train.{t}.{group}" for t in _GROUP_TABLES for group in model.param_groups}

    def has(name: str, key: str) -> bool:
        return any(key == known or key.startswith(f"{known}.") for known in keys_of(name))

    def is_foreign(key: str, earlier: str) -> bool:
        depends_on_model = key.startswith("model.") or _group_in(key)
        return bool(depends_on_model) and not has(name, key) and has(earlier, key)

    earlier = name
    for layer in layers:
        earlier = str(layer.values.get(MODEL_KEY, earlier))
        values = {key: v for key, v in layer.values.items() if not is_foreign(key, earlier)}
        yield layer._replace(values=values)


def _group_in(key: str) -> str | None:
    """Returns the parameter group in a key such as `train.learning_rates.head`."""
    match = re.fullmatch(rf"train\.(?:{'|'.join(_GROUP_TABLES)})\.(.+)", key)
    return match[1] if match else None


def read_stored_config(file: Path, code: "Source | None" = None) -> Config:
    """Returns the config in a run, and runs no user's code but `code`.

    If the run is of a user's model and there is no `code`, its `model` section has only the name.
    """
    from jaxsocial.models import MODEL_KEY, ModelConfig, is_plugin

    values = flatten(read_yaml(file))
    name = str(values.get(MODEL_KEY, ""))
    if code or not is_plugin(name):
        return resolve([Layer(str(file), values, {})], {}, code)
    common = {key: value for key, value in values.items() if not key.startswith("model.")}
    return override(Config(ModelConfig(name)), common, str(file))


def read_layers(source: str | Path) -> list[Layer]:
    """Returns the layer of the file or preset `source`, after those that it builds on."""
    layers: list[Layer] = []
    while len(layers) < MAX_BASES:
        source = os.path.expanduser(source)
        tree = read_yaml(source)
        base, sweep = tree.pop("base", None), tree.pop("sweep", None)
        for key in tree.keys() - {section.name for section in dataclasses.fields(Config)}:
            if difflib.get_close_matches(key.lower(), _FILE_KEYS, cutoff=0.7):
                raise unknown("key", key, _FILE_KEYS, str(source))
        layers.insert(0, Layer(str(source), flatten(tree), sweep or {}))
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
    sets_length = any(values.get(key) not in (None, "null", "") for key in lengths)
    config = fields.apply(config, {**(lengths if sets_length else {}), **values}, where)
    if (config.train.epochs is None) == (config.train.steps is None):
        raise UserError(f"{where or 'The config'}: give one of train.epochs and train.steps.")
    return config


def read_yaml(source: str | Path) -> dict[str, Any]:
    """Returns the mapping in a YAML file or a preset."""
    if to_path(source).is_file():
        with to_path(source).open("rb") as file:
            text = file.read(MAX_BYTES + 1)  # enough to be refused
    elif str(source) in presets():
        text = resources.files("jaxsocial.configs").joinpath(f"{source}.yaml").read_bytes()
    else:
        raise unknown("config file or preset", source, presets())
    return parse_yaml(text, source)


def to_yaml(config: Config) -> str:
    """Returns every setting of a config as YAML."""
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)
