"""How a config differs from the one that a run was trained with."""

import json
from typing import Any

from jaxsocial import settings
from jaxsocial.config import LENGTHS, Config
from jaxsocial.training.constants import steps_of

FREE_KEYS = {"data.placement", "train.kernels", "train.accumulate"}  # they leave results alone


def fixed_settings(config: Config) -> dict[str, Any]:
    """Those that affect results, in JSON's types."""
    values = {key: value for key, _, value in settings.leaves(config) if key not in FREE_KEYS}
    return json.loads(json.dumps(values))


def length_of(config: Config) -> dict[str, int | None]:
    return {key: value for key, _, value in settings.leaves(config) if key in LENGTHS}


def changes(old: dict[str, Any], config: Config) -> list[str]:
    new = fixed_settings(config)
    return [
        f"{key} was {json.dumps(value)} and is now {json.dumps(new.get(key))}"
        for key, value in old.items()
        if new.get(key) != value
    ]


def extends(old: Config, new: Config, examples: int) -> bool:
    """Returns whether `new` has another length, of no fewer steps over so many `examples`."""
    if length_of(old) == length_of(new):
        return False
    return steps_of(new.train, examples) >= steps_of(old.train, examples)
