"""Records as batches for one device, and the dense form of a batch that users see."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxsocial.config.schema import DataConfig
from jaxsocial.core.rows import Rows
from jaxsocial.data.batch import Batch, SceneBatch
from jaxsocial.data.loading.collate import Collator, SceneCollator, Tables, ViewsCollator
from jaxsocial.data.loading.sampler import BatchIndices
from jaxsocial.data.records import Record, Schema
from jaxsocial.data.spec import BatchSpec


@dataclass(unsafe_hash=True)
class RecordBatcher:
    """A collator for records at hand: `pad` runs on the host, and the rest on a device.

    `source` is the schema of the records, if it is not the model's own. Batchers that do the same
    on a device are equal, and so share their compiled programs.
    """

    _key: str

    def __init__(
        self, spec: BatchSpec, config: DataConfig, dtype: DTypeLike, source: Schema | None = None
    ) -> None:
        kind = ViewsCollator if spec.schema.is_views else SceneCollator
        self.collator: Collator[Any, Any] = kind(source or spec.schema, spec, config, dtype)
        self.source, self._key = source, repr((spec, config, dtype))

    def pad(self, records: Sequence[Record], indices: BatchIndices) -> Tables:
        """Returns the records as arrays `[batch, ...]`. Rows past the last record are zeros."""
        arrays = {
            key: np.zeros((len(indices.example), *column.shape), column.dtype)
            for key, column in self.collator.streamed().items()
        }
        for row, record in enumerate(records):
            example = {key: array[row, ...] for key, array in arrays.items()}
            self.collator.fill(example, record, np.array(indices.seed[row]))
        return arrays

    def assemble(self, arrays: Tables, indices: BatchIndices) -> Batch:
        """Returns the batch that a model reads, from the arrays of `pad`."""
        return self.collator.assemble(arrays, indices)

    @partial(jax.jit, static_argnums=0)
    def dense(self, arrays: Tables, indices: BatchIndices) -> Batch:
        """Returns the batch that a user sees: with dense features, and augmented by its seeds."""
        return with_dense_features(self.collator.augmented(self.assemble(arrays, indices)))

    def zeros(self) -> Batch:
        """Returns a batch of one example that is all zeros."""
        indices = BatchIndices(np.zeros(1, np.int32), np.zeros(1, np.uint32))
        shapes = jax.eval_shape(self.assemble, self.pad([], indices), indices)
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


def with_dense_features(batch: Batch) -> Batch:
    """Returns the batch with its `Rows` gathered, so that all arrays have the batch axis first."""

    def is_rows(x: object) -> bool:
        return isinstance(x, Rows)

    return jax.tree.map(lambda x: x.take() if is_rows(x) else x, batch, is_leaf=is_rows)


def with_rows(batch: Batch) -> Batch:
    """Undoes `with_dense_features`. Whatever an empty slot holds then reads as zeros."""
    batch = jax.tree.map(jnp.asarray, batch)
    if not isinstance(batch, SceneBatch):
        return batch
    batch = batch._replace(box_features=_as_rows(batch.box_features, batch.mask))
    if batch.pairs is None:
        return batch
    return batch._replace(pair_features=_as_rows(batch.pair_features, batch.pairs[..., 0] >= 0))


def _as_rows(features: Array | Rows | None, mask: Array) -> Rows | None:
    if features is None or isinstance(features, Rows):
        return features
    rows = jnp.arange(mask.size).reshape(mask.shape)
    return Rows(features.reshape(mask.size, -1), jnp.where(mask, rows, -1))
