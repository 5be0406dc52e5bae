"""The registry of models."""

import pkgutil
from typing import Any

from jaxsocial.models.base import Model

# A class, or where to import it from when it is first used.
MODELS: dict[str, str | type[Model]] = {
    "msgrm": "jaxsocial.models.msgrm:MSGRM",
    "msir": "jaxsocial.models.msir:MSIR",
    "dual_glance": "jaxsocial.models.dual_glance:DualGlance",
    "film_tagger": "jaxsocial.models.film_tagger:FilmTagger",
    "subspace": "jaxsocial.models.subspace:Subspace",
}


def find_model(name: str) -> type[Model]:
    """Returns the class of the model that `model.name` names."""
    entry = MODELS[name]
    return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry


def model_class(config: Any) -> type[Model]:
    """Returns the class of the model that a config's `model` section describes."""
    return find_model(config.name)
