"""The sections of a config. docs/configuration.md explains each key."""

import dataclasses
import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxsocial.config import fields
from jaxsocial.config.fields import naming, setting
from jaxsocial.errors import UserError

LENGTHS = ("train.epochs", "train.steps")
MAX_FRAMES = 16_384  # times the frames of the longest clip, it must fit in 32 bits
_WORDS = {"true": True, "yes": True, "false": False, "no": False, "null": None, "none": None}


@dataclass(frozen=True)
class DataConfig:
    """The `data` section: which clips a run uses, their shape, and their augmentation."""

    fold: str | None = naming(per_run=True)  # the group to test on
    # The fraction of training groups to validate on, where the dataset has no validation split.
    validation: float = setting(0.1, low=0, high=0.9, traced=True)
    train_on_validation: bool = False  # once settings are chosen; the last checkpoint is tested
    labels: tuple[str, ...] | None = naming()  # label groups to learn; None: all
    # Frames a clip, and slots a frame. None: as in the dataset.
    frames: int | None = setting(None, low=1, high=MAX_FRAMES)
    people: int | None = setting(None, low=1, high=1000)
    objects: int | None = setting(None, low=0, high=1000)
    short_clips: Literal["mask", "resample"] = "mask"
    mirror: bool = False  # flip the boxes, frames and sided labels of half of the training clips
    # Each training clip is scaled and moved at random, but never so that a box leaves the frame.
    zoom: float = setting(0.0, low=0, high=3)  # by a factor of up to 1 + zoom, in or out
    shift: float = setting(0.0, low=0, high=1)  # by up to this fraction of the frame
    colour: float = setting(0.0, low=0, high=1)  # the largest change of light, contrast, colour
    placement: Literal["auto", "device", "sharded", "stream"] = "auto"


@dataclass(frozen=True)
class TrainConfig:
    """The `train` section: a run's length, optimiser, loss and checkpoints."""

    batch_size: int = setting(32, low=1, high=1 << 20)  # over all devices
    accumulate: int = setting(1, low=1, high=1 << 20)  # parts in which a device takes its batch
    epochs: int | None = setting(10, low=1, per_run=True)
    steps: int | None = setting(None, low=1, high=1 << 30, per_run=True)  # in place of epochs
    patience: int | None = setting(None, low=1, per_run=True)  # validations without improvement
    init_from: str | None = naming(per_run=True)  # a run whose best weights this one starts from

    optimizer: str = "adam"  # its name in Optax
    optimizers: dict[str, str] = field(default_factory=dict)  # for parameter groups
    optimizer_args: dict[str, Any] = field(default_factory=dict)  # keywords of those functions
    learning_rate: float = setting(1e-3, low=0, traced=True)
    learning_rates: dict[str, float] = field(default_factory=dict)  # for parameter groups
    momentum: float = setting(0.9, low=0, high=1, traced=True)  # of SGD
    weight_decay: float = setting(0.0, low=0, traced=True)  # on matrices only
    clip_norm: float | None = setting(None, low=1e-12)  # the gradient's largest global norm
    schedule: Literal["constant", "step", "cosine"] = "constant"
    decay: float = setting(0.1, low=0, high=1, traced=True)  # the step schedule's factor
    decay_every: float = setting(20.0, low=1e-6, traced=True)  # epochs
    floor: float = setting(0.0, low=0, high=1, traced=True)  # the rate's fraction at a cosine's end
    warmup: float = setting(0.0, low=0, high=1, traced=True)  # the fraction of a stage's steps

    label_smoothing: float = setting(0.0, low=0, high=1, traced=True)
    # "balanced", or a weight for each CLASS or GROUP/CLASS. None stands for no weights.
    class_weights: str | dict[str, float] | None = field(default_factory=dict)

    checkpoint_every: int = setting(1000, low=1)  # steps; validation runs then too
    log_every: int = setting(50, low=1)
    best_by: str = "map"  # a metric of validation data
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    kernels: bool = True  # on the GPUs where they were measured to win

    def __post_init__(self) -> None:
        # One spelling of each value, so that a resume or a sweep recognises the same run.
        canonical = {
            "optimizer": self.optimizer.lower(),
            "optimizers": {group: name.lower() for group, name in self.optimizers.items()},
            "optimizer_args": {key: _typed(value) for key, value in self.optimizer_args.items()},
            "class_weights": _class_weights(self.class_weights or {}),
        }
        for key, value in canonical.items():
            object.__setattr__(self, key, value)


def _class_weights(value: str | dict[str, Any]) -> str | dict[str, float]:
    """Checks `train.class_weights`, whose entries may still be text."""
    if isinstance(value, str):
        if value.lower() != "balanced":
            raise UserError(
                "'train.class_weights' must be balanced, or be given for a class, as in "
                f"train.class_weights.CLASS=2; got '{value}'."
            )
        return "balanced"
    weights = {name: _typed(str(weight)) for name, weight in value.items()}
    for name, weight in weights.items():
        if type(weight) not in (int, float) or weight < 0:
            key = f"train.class_weights.{name}"
            raise UserError(f"'{key}' must be a number from 0 up, got '{value[name]}'.")
    return {name: float(weight) for name, weight in weights.items()}


def _typed(value: Any) -> Any:
    """Returns the number, truth value, None or list that a text spells, or else `value` itself."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if "," in text:
        return [_typed(item.strip(" '")) for item in text.strip("[]()").split(",")]
    for number in (int, float):
        with suppress(ValueError):
            if math.isfinite(number(text)):
                return number(text)
    return _WORDS.get(text.lower(), text)


@dataclass(frozen=True)
class Config:
    """All the settings of a run. `model` is an instance of its model's own `Config` class."""

    model: Any
    seed: int = setting(0, low=0, high=(1 << 32) - 1, per_run=True)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


def steps_of(train: TrainConfig, examples: int) -> int:
    """Returns the length in steps of a run with so many training `examples`."""
    steps = train.steps or math.ceil((train.epochs or 0) * examples / train.batch_size)
    if steps > 2**31 - 1:
        raise UserError(f"train.epochs={train.epochs} makes {steps:,} steps. Use fewer epochs.")
    return steps


def traced_values(config: Config) -> dict[str, float]:
    """Returns the settings that a compiled step takes as arguments."""
    return {key: value for key, field, value in fields.leaves(config) if _is_traced(field)}


def static_part(config: Config) -> str:
    """Returns the settings that are compiled in. Configs that agree in them train together."""
    static = [
        (key, value)
        for key, field, value in fields.leaves(config)
        if not (_is_traced(field) or field.metadata.get("per_run"))
    ]
    return repr(static)


def _is_traced(field: dataclasses.Field[Any]) -> bool:
    return bool(field.metadata.get("traced")) and field.type is float
