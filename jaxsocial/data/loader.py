"""What both ways of feeding a step share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from jaxsocial.data.batch import SceneBatch, mirror_some
from jaxsocial.data.config import DataConfig
from jaxsocial.data.layout import Layout
from jaxsocial.data.order import Plan, choose_frames
from jaxsocial.data.records import Scene, Schema

Inputs = Generator[Any, None, None]  # closing it stops its reading


class Scenes(Protocol):
    schema: Schema

    def __getitem__(self, row: int) -> Scene: ...


@dataclass
class Loader(ABC):
    """Plans become *inputs* on the host. In the step, those and *resident* arrays make a batch."""

    scenes: Scenes
    layout: Layout
    config: DataConfig
    compute_dtype: Any
    invariants: Callable[[SceneBatch], Any]

    def resident_shapes(self) -> Any:
        return None

    def load_resident(self, sharding: jax.sharding.Sharding) -> Any:
        return None

    @abstractmethod
    def input_shapes(self, plan: Plan) -> Any:
        """The shapes and types of a plan's inputs."""

    @abstractmethod
    def inputs(self, plans: Sequence[Plan], sharding: jax.sharding.Sharding) -> Inputs: ...

    @abstractmethod
    def _gather(self, resident: Any, inputs: Any) -> SceneBatch: ...

    def batch(self, resident: Any, inputs: Any) -> SceneBatch:
        """Pure: runs inside the step, on one member's share of the inputs."""
        batch = self._gather(resident, inputs)
        if batch.invariants is None:
            batch = batch._replace(invariants=self.invariants(batch))
        return mirror_some(batch) if self.config.mirror else batch

    def frames(self, stored: Any, seed: Any) -> Any:
        resample = self.config.short_clips == "resample"
        return choose_frames(stored, seed, self.layout.frames, resample=resample)


def slot_values(values: np.ndarray, slots: np.ndarray, empty: int = 0) -> np.ndarray:
    """A value of each box, laid out in `slots`."""
    return np.concatenate([values, np.full((1, *values.shape[1:]), empty, values.dtype)])[slots]
