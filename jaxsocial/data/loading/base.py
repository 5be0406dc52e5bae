"""What all ways of feeding a step share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from jax.sharding import Mesh, NamedSharding

from jaxsocial.config.schema import DataConfig
from jaxsocial.data.loading.collate import Collator
from jaxsocial.data.loading.collate_scenes import SceneCollator
from jaxsocial.data.loading.collate_views import ViewsCollator
from jaxsocial.data.loading.sampler import BatchIndices
from jaxsocial.data.records import Schema
from jaxsocial.data.spec import BatchSpec

Inputs = Generator[Any, None, None]  # closing it stops its reading


class Records(Protocol):
    schema: Schema

    def __getitem__(self, row: int) -> Any: ...

    def __len__(self) -> int: ...


@dataclass
class Loader(ABC):
    """Plans become *inputs* on the host. In the step, those and *resident* arrays make a batch."""

    records: Records
    spec: BatchSpec
    config: DataConfig
    compute_dtype: Any
    precompute: Callable[[Any], Any]
    mesh: Mesh

    @cached_property
    def collator(self) -> Collator:
        kind = ViewsCollator if self.spec.schema.is_views else SceneCollator
        return kind(self.records.schema, self.spec, self.config, self.compute_dtype)

    def resident_shapes(self) -> Any:
        """With their shardings."""
        return None

    def load_resident(self) -> Any:
        return None

    @abstractmethod
    def input_shapes(self, plan: BatchIndices) -> Any:
        """The shapes and types of a plan's inputs."""

    @abstractmethod
    def inputs(self, plans: Sequence[BatchIndices], sharding: NamedSharding) -> Inputs: ...

    @abstractmethod
    def _gather(self, resident: Any, inputs: Any) -> Any: ...

    def batch(self, resident: Any, inputs: Any) -> Any:
        """Pure: runs inside the step, on one member's share of the inputs."""
        batch = self._gather(resident, inputs)
        if batch.precomputed is None:
            batch = batch._replace(precomputed=self.precompute(batch))
        return self.collator.augmented(batch)
