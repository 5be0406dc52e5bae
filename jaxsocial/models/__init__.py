"""The registry of models."""

from collections import UserDict
from importlib import import_module
from typing import Any

from jaxsocial.models.contract import Model


class _Registry(UserDict[str, Any]):
    """A model, or a module's name. That module's `MODEL` is imported only when it is used."""

    def __getitem__(self, name: str) -> Model:
        entry = self.data[name]
        return entry if isinstance(entry, Model) else import_module(entry).MODEL


MODELS = _Registry(
    msgrm="jaxsocial.models.msgrm",
    msir="jaxsocial.models.msir",
    dual_glance="jaxsocial.models.dual_glance",
    film_tagger="jaxsocial.models.film_tagger",
    subspace="jaxsocial.models.subspace",
)
