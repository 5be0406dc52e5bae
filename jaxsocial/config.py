"""A run's config: its sections, the presets, and reading and writing YAML."""

import dataclasses
import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from jaxsocial import settings
from jaxsocial.data.config import DataConfig
from jaxsocial.errors import UserError, unknown
from jaxsocial.paths import to_path
from jaxsocial.settings import setting
from jaxsocial.yaml_text import MOST_BYTES, parse_yaml

MOST_BASES = 16
_FILE_KEYS = ("base", "sweep")  # of a file, and no part of its config
LENGTHS = ("train.epochs", "train.steps")

Optimizer = Literal["adam", "sgd"]


@dataclass(frozen=True)
class TrainConfig:
    batch_size: int = setting(32, low=1, high=1 << 20)  # over all devices
    accumulate: int = setting(1, low=1, high=1 << 20)  # parts in which a device takes its batch
    epochs: int | None = setting(10, low=1, per_run=True)
    steps: int | None = setting(None, low=1, high=1 << 30, per_run=True)  # in place of epochs

    optimizer: Optimizer = "adam"
    optimizers: dict[str, Optimizer] = field(default_factory=dict)  # for parameter groups
    learning_rate: float = setting(1e-3, low=0, traced=True)
    learning_rates: dict[str, float] = field(default_factory=dict)  # for parameter groups
    momentum: float = setting(0.9, low=0, high=1, traced=True)  # of SGD
    weight_decay: float = setting(0.0, low=0, traced=True)  # decoupled, on matrices
    schedule: Literal["constant", "step", "cosine"] = "constant"
    decay: float = setting(0.1, low=0, high=1, traced=True)  # the step schedule's factor
    decay_every: float = setting(20.0, low=1e-6, traced=True)  # epochs
    floor: float = setting(0.0, low=0, high=1, traced=True)  # the cosine's last share of the rate
    warmup: float = setting(0.0, low=0, high=1, traced=True)  # the share of a stage's steps

    checkpoint_every: int = setting(1000, low=1)  # steps; validation runs then too
    log_every: int = setting(50, low=1)
    best_by: str = "map"  # a metric of validation data
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    kernels: bool = True  # on the GPUs where they were measured to win


@dataclass(frozen=True)
class Config:
    model: Any
    seed: int = setting(0, low=0, high=(1 << 32) - 1, per_run=True)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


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
    from jaxsocial.models import MODELS

    layers = [*layers, Layer("", settings.flatten(overrides), {})]
    names = [layer.values["model.name"] for layer in layers if "model.name" in layer.values]
    name = str(names[-1]) if names else "msgrm"
    if name not in MODELS:
        raise unknown("model", name, MODELS, "model.name")
    config = Config(MODELS[name].config())
    for layer in layers:
        config = override(config, layer.values, layer.source)
    for key in ("optimizers", "learning_rates"):
        for group in getattr(config.train, key).keys() - MODELS[name].groups:
            raise unknown("parameter group", group, MODELS[name].groups, f"train.{key}")
    if min(config.train.learning_rates.values(), default=0) < 0:
        raise UserError("Each of 'train.learning_rates' must be at least 0.")
    if config.train.accumulate > 1 and MODELS[name].couples_batch(config.model):
        raise UserError(
            "train.accumulate would change the result: this loss compares the examples of a batch "
            "with each other. Use more devices, or a smaller train.batch_size."
        )
    group, slash, metric = config.train.best_by.rpartition("/")
    return settings.replace(config, {"train.best_by": group + slash + metric.lower()})


def read_layers(source: str | Path) -> list[Layer]:
    """The file or preset `source`, after those that it builds on."""
    layers: list[Layer] = []
    while len(layers) < MOST_BASES:
        source = os.path.expanduser(source)
        tree = read_yaml(source)
        base, sweep = tree.pop("base", None), tree.pop("sweep", None)
        for key in tree.keys() - {section.name for section in dataclasses.fields(Config)}:
            if difflib.get_close_matches(key.lower(), _FILE_KEYS, cutoff=0.7):
                raise unknown("key", key, _FILE_KEYS, str(source))
        layers.insert(0, Layer(str(source), settings.flatten(tree), sweep or {}))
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
    config = settings.apply(config, {**(lengths if given else {}), **values}, where)
    if (config.train.epochs is None) == (config.train.steps is None):
        raise UserError(f"{where or 'The config'}: give one of train.epochs and train.steps.")
    return config


def read_yaml(source: str | Path) -> dict[str, Any]:
    if to_path(source).is_file():
        with to_path(source).open("rb") as file:
            text = file.read(MOST_BYTES + 1)  # enough to be refused
    elif str(source) in presets():
        text = resources.files("jaxsocial.configs").joinpath(f"{source}.yaml").read_bytes()
    else:
        raise unknown("config file or preset", source, presets())
    return parse_yaml(text, source)


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)


def traced_values(config: Config) -> dict[str, float]:
    """Returns the settings that a compiled step takes as arguments."""
    return {key: value for key, field, value in settings.leaves(config) if _is_traced(field)}


def static_part(config: Config) -> str:
    """Returns the settings that are compiled in. Configs that agree in them train together."""
    static = [
        (key, value)
        for key, field, value in settings.leaves(config)
        if not (_is_traced(field) or field.metadata.get("per_run"))
    ]
    return repr(static)


def _is_traced(field: dataclasses.Field[Any]) -> bool:
    return bool(field.metadata.get("traced")) and field.type is float
