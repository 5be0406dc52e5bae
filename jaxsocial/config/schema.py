"""The sections of a config."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxsocial.config import fields
from jaxsocial.config.fields import naming, setting
from jaxsocial.errors import UserError

LENGTHS = ("train.epochs", "train.steps")
MAX_FRAMES = 16_384  # times the frames of the longest clip, it must fit in 32 bits


@dataclass(frozen=True)
class DataConfig:
    fold: str | None = naming(per_run=True)  # the group to test on
    # The share of training groups to validate on, where the dataset has no validation split.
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
    shift: float = setting(0.0, low=0, high=1)  # by up to this share of the frame
    colour: float = setting(0.0, low=0, high=1)  # the most change of light, contrast, saturation
    placement: Literal["auto", "device", "sharded", "stream"] = "auto"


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


def steps_of(train: TrainConfig, examples: int) -> int:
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
