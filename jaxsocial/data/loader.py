"""What all ways of feeding a step share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from jax.sharding import Mesh, NamedSharding

from jaxsocial.data.config import DataConfig
from jaxsocial.data.form import Form
from jaxsocial.data.layout import Layout
from jaxsocial.data.order import Plan
from jaxsocial.data.records import Schema
from jaxsocial.data.scene_form import SceneForm
from jaxsocial.data.views_form import ViewsForm

Inputs = Generator[Any, None, None]  # closing it stops its reading


class Records(Protocol):
    schema: Schema

    def __getitem__(self, row: int) -> Any: ...

    def __len__(self) -> int: ...


@dataclass
class Loader(ABC):
    """Plans become *inputs* on the host. In the step, those and *resident* arrays make a batch."""

    records: Records
    layout: Layout
    config: DataConfig
    compute_dtype: Any
    invariants: Callable[[Any], Any]
    mesh: Mesh

    @cached_property
    def form(self) -> Form:
        kind = ViewsForm if self.layout.schema.is_views else SceneForm
        return kind(self.records.schema, self.layout, self.config, self.compute_dtype)

    def resident_shapes(self) -> Any:
        """With their shardings."""
        return None

    def load_resident(self) -> Any:
        return None

    @abstractmethod
    def input_shapes(self, plan: Plan) -> Any:
        """The shapes and types of a plan's inputs."""

    @abstractmethod
    def inputs(self, plans: Sequence[Plan], sharding: NamedSharding) -> Inputs: ...

    @abstractmethod
    def _gather(self, resident: Any, inputs: Any) -> Any: ...

    def batch(self, resident: Any, inputs: Any) -> Any:
        """Pure: runs inside the step, on one member's share of the inputs."""
        batch = self._gather(resident, inputs)
        if batch.invariants is None:
            batch = batch._replace(invariants=self.invariants(batch))
        return self.form.augmented(batch)
