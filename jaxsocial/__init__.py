"""Graph reasoning about people in video, in JAX."""

from jaxsocial.api import demo, evaluate, inspect, load, predict, prepare, report, sweep, train
from jaxsocial.errors import UserError

__all__ = [
    "UserError",
    "demo",
    "evaluate",
    "inspect",
    "load",
    "predict",
    "prepare",
    "report",
    "sweep",
    "train",
]
