"""Graph reasoning about people in video, in JAX."""

from jaxsocial.api import (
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

__all__ = [
    "InputsFailed",
    "UserError",
    "demo",
    "evaluate",
    "export",
    "inspect",
    "load",
    "predict",
    "prepare",
    "report",
    "sweep",
    "train",
]
