"""Turns a dataset's records into the batches of a compiled step.

`sampler` decides which rows are in each batch, and gives each a seed: the `BatchIndices`. A
`Loader` only fetches them, so all loaders give the same batches:

- `resident.ResidentLoader` copies the whole dataset to every device once. For each step the host
  sends only the indices, and the step gathers its batch. This is the fastest.
- `resident.ShardedLoader` does the same with the features divided among the devices.
- `streamed.StreamedLoader` reads each batch's records from disk, a few steps in advance. It is for
  datasets that do not fit on the devices, and for encoded frames.

Loaders move arrays and know nothing of their meaning. A collator of `collate` lays out the records
as those arrays, and makes the batch of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxsocial.config.schema import DataConfig
from jaxsocial.data.batch import Batch
from jaxsocial.data.loading.collate import Collator, SceneCollator, ViewsCollator
from jaxsocial.data.loading.sampler import BatchIndices
from jaxsocial.data.records import Records
from jaxsocial.data.spec import BatchSpec

Inputs = Generator[Any, None, None]  # each step's inputs; closing it stops the reading


@dataclass
class Loader(ABC):
    """A way to feed a compiled step. The caller uses it like this:

        resident = loader.load_resident()  # once
        for inputs in loader.inputs(batch_indices, sharding):  # on the host
            batch = loader.batch(resident, inputs)  # inside the step

    `resident` and `inputs` are trees of arrays, whose form is up to each kind of loader.
    """

    records: Records
    spec: BatchSpec
    config: DataConfig
    compute_dtype: DTypeLike
    precompute: Callable[[Any], Any]  # the model's work on a batch that needs no parameters
    mesh: Mesh

    @cached_property
    def collator(self) -> Collator[Any, Any]:
        """The collator for this kind of record."""
        kind = ViewsCollator if self.spec.schema.is_views else SceneCollator
        return kind(self.records.schema, self.spec, self.config, self.compute_dtype)

    def resident_shapes(self) -> Any:
        """Returns the shapes, types and shardings of what `load_resident` would return."""
        return None

    def load_resident(self) -> Any:
        """Returns the arrays that stay on the devices for all steps, if this loader has any."""
        return None

    @abstractmethod
    def input_shapes(self, indices: BatchIndices) -> Any:
        """Returns the shapes and types of the inputs of a step with these `indices`."""

    @abstractmethod
    def inputs(self, batch_indices: Sequence[BatchIndices], sharding: NamedSharding) -> Inputs:
        """Yields the inputs of one step for each of `batch_indices`, placed on the devices."""

    def batch(self, resident: Any, inputs: Any) -> Batch:
        """Returns the augmented batch of one run's inputs. It is pure, and runs inside the step."""
        batch = self._collate(resident, inputs)
        if batch.precomputed is None:
            batch = batch._replace(precomputed=self.precompute(batch))
        return self.collator.augmented(batch)

    @abstractmethod
    def _collate(self, resident: Any, inputs: Any) -> Batch:
        """Returns the batch before augmentation."""
