"""The registry of models, and the way to a user's own."""

import pkgutil
from collections.abc import Iterable
from typing import Any

from jaxsocial.errors import UserError, unknown
from jaxsocial.models.base import Model, ModelConfig
from jaxsocial.plugins.source import Source, is_plugin, read_source

__all__ = [
    "MODELS",
    "MODEL_KEY",
    "Model",
    "ModelConfig",
    "Source",
    "find_model",
    "is_plugin",
    "model_class",
    "model_source",
]

MODEL_KEY = "model.name"
# A class, or where to import it from when it is first used.
MODELS: dict[str, str | type[Model]] = {
    "msgrm": "jaxsocial.models.msgrm:MSGRM",
    "msir": "jaxsocial.models.msir:MSIR",
    "dual_glance": "jaxsocial.models.dual_glance:DualGlance",
    "film_tagger": "jaxsocial.models.film_tagger:FilmTagger",
    "subspace": "jaxsocial.models.subspace:Subspace",
}


def find_model(name: str, source: Source | None = None, groups: Iterable[str] = ()) -> type[Model]:
    """Returns the class of the model that `model.name` names.

    Args:
        name: one of `MODELS`, or a user's own as `module:Class` or `file.py:Class`.
        source: the code to run for a user's own. By default it is read from their files now.
        groups: the parameter groups that the config names, for a model that declares none.
    """
    if not is_plugin(name):
        return _registered(name)
    from jaxsocial.models.outside import load_model

    return load_model(MODEL_KEY, name, source or read_source(MODEL_KEY, name), groups)


def model_class(config: Any) -> type[Model]:
    """Returns the class of the model that a config's `model` section describes.

    It reads no file: the section of a user's model remembers the class that it was made for.
    """
    return config._model_class if is_plugin(config.name) else _registered(config.name)


def model_source(config: Any) -> Source | None:
    """Returns the code of the user's model that a `model` section describes, if it is one."""
    return config._source if is_plugin(config.name) else None


def _registered(name: str) -> type[Model]:
    if name not in MODELS:
        error = unknown("model", name, MODELS, MODEL_KEY)
        raise UserError(f"{error} Name your own as module:Class or file.py:Class.")
    entry = MODELS[name]
    return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
