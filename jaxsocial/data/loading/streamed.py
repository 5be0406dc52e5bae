"""The loader that reads each batch from disk, through grain, a few steps ahead of the device."""

import threading
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxsocial.data.batch import Batch
from jaxsocial.data.loading import Inputs, Loader
from jaxsocial.data.loading.collate import Tables
from jaxsocial.data.loading.sampler import BatchIndices
from jaxsocial.runtime.resources import available_cores

PREFETCH_BYTES = 3 << 30  # bounds the batches in flight, on the host and on the device
MAX_THREADS = 8


class StreamedLoader(Loader):
    """A loader whose inputs are a batch's indices together with the arrays of its examples.

    Nothing is resident. Each host reads only the examples of its own devices.
    """

    def input_shapes(self, indices: BatchIndices) -> tuple[BatchIndices, Tables]:
        return indices, {
            key: jax.ShapeDtypeStruct((*indices.example.shape, *column.shape), column.dtype)
            for key, column in self.collator.streamed().items()
        }

    def fetch(
        self, indices: BatchIndices, recycled: Tables | None = None
    ) -> tuple[BatchIndices, Tables]:
        """Reads the records of `indices`, and returns one step's inputs as NumPy arrays.

        The features overwrite those of `recycled`, an earlier result, since fresh memory costs more
        in page faults than filling it does. Old features may then remain outside the masks.
        """
        arrays = {
            key: recycled[key]
            if recycled and column.features
            else np.zeros((*indices.example.shape, *column.shape), column.dtype)
            for key, column in self.collator.streamed().items()
        }
        for position in zip(*np.nonzero(indices.example >= 0), strict=True):
            example = {key: array[*position, ...] for key, array in arrays.items()}
            self.collator.fill(
                example,
                self.records[int(indices.example[position])],
                np.array(indices.seed[position]),
            )
        return indices, arrays

    def inputs(self, batch_indices: Sequence[BatchIndices], sharding: NamedSharding) -> Inputs:
        # A CPU device may share the host's array instead of copying it.
        device_copies = jax.default_backend() != "cpu"
        thread_state = threading.local()

        def deliver(indices: BatchIndices) -> Any:
            recycled, shards = vars(thread_state), []
            for device, window in sharding.addressable_devices_indices_map(
                indices.example.shape
            ).items():
                fetched = self.fetch(
                    BatchIndices(indices.example[window], indices.seed[window]),
                    recycled.get(str(device)),
                )
                recycled[str(device)] = fetched[1] if device_copies else None
                shards.append(jax.device_put(fetched, device))

            def joined(*arrays: jax.Array) -> jax.Array:
                shape = (*indices.example.shape, *arrays[0].shape[indices.example.ndim :])
                return jax.make_array_from_single_device_arrays(shape, sharding, arrays)

            return jax.block_until_ready(jax.tree.map(joined, *shards))

        if len(batch_indices) <= 1:
            return (deliver(indices) for indices in batch_indices)
        import grain

        shapes = jax.tree.leaves(self.input_shapes(batch_indices[0]))
        size = sum(shape.size * shape.dtype.itemsize for shape in shapes) // jax.process_count()
        buffer_size = int(np.clip(PREFETCH_BYTES // size, 1, MAX_THREADS))
        threads = min(buffer_size, available_cores())
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=buffer_size)
        return _iterate(
            grain.MapDataset.source(batch_indices).map(deliver).to_iter_dataset(options)
        )

    def _collate(self, resident: None, inputs: tuple[BatchIndices, Tables]) -> Batch:
        indices, arrays = inputs
        return self.collator.assemble(arrays, indices)


def _iterate(batches: Any) -> Inputs:
    with closing(iter(batches)) as iterator:
        yield from iterator
