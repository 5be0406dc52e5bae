"""Graph reasoning about people in video, in JAX. docs/api.md describes these names.

Those that need JAX are imported when first used, which keeps the command line quick to start.
"""

import pkgutil
from typing import TYPE_CHECKING

from jaxsocial.api import (
    build,
    demo,
    evaluate,
    export,
    inspect,
    load,
    predict,
    prepare,
    report,
    sweep,
    train,
)
from jaxsocial.errors import InputsFailed, UserError

_LAZY = {
    "BoundModel": "jaxsocial.prediction.model:BoundModel",
    "Dataset": "jaxsocial.data.store:Dataset",
    "Event": "jaxsocial.training.writer:Event",
    "Model": "jaxsocial.models.base:Model",
    "ModelConfig": "jaxsocial.models.base:ModelConfig",
    "batches": "jaxsocial.library:batches",
    "graph": "jaxsocial.graph:",
    "operators": "jaxsocial.operators:",
    "testing": "jaxsocial.testing:",
}

if TYPE_CHECKING:
    from jaxsocial import graph, operators, testing
    from jaxsocial.data.store import Dataset
    from jaxsocial.library import batches
    from jaxsocial.models.base import Model, ModelConfig
    from jaxsocial.prediction.model import BoundModel
    from jaxsocial.training.writer import Event

    __version__: str
else:  # a type checker that saw `__getattr__` would accept any name

    def __getattr__(name: str) -> object:
        if name == "__version__":
            from importlib.metadata import version

            return version(__name__)
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(_LAZY[name])

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


__all__ = [
    "BoundModel",
    "Dataset",
    "Event",
    "InputsFailed",
    "Model",
    "ModelConfig",
    "UserError",
    "batches",
    "build",
    "demo",
    "evaluate",
    "export",
    "graph",
    "inspect",
    "load",
    "operators",
    "predict",
    "prepare",
    "report",
    "sweep",
    "testing",
    "train",
]
