"""Batches read from disk through grain, a few steps ahead of the device."""

import threading
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxsocial.data.loading.base import Inputs, Loader
from jaxsocial.data.loading.collate import Tables
from jaxsocial.data.loading.sampler import BatchIndices
from jaxsocial.runtime.resources import available_cores

BYTES_AHEAD = 3 << 30  # bounds the batches in flight, on the host and on the device
MAX_THREADS = 8


class StreamedLoader(Loader):
    """Inputs are a plan and its examples' arrays. A host reads those of its own devices."""

    def input_shapes(self, plan: BatchIndices) -> tuple[BatchIndices, Tables]:
        return plan, {
            key: jax.ShapeDtypeStruct((*plan.example.shape, *column.shape), column.dtype)
            for key, column in self.collator.streamed().items()
        }

    def fetch(self, plan: BatchIndices, spent: Tables | None = None) -> tuple[BatchIndices, Tables]:
        """Inputs on the host. They take over the features' memory of `spent` arrays.

        Fresh memory costs more in page faults than filling it does. Old features may remain
        outside the masks.
        """
        arrays = {
            key: spent[key]
            if spent and column.features
            else np.zeros((*plan.example.shape, *column.shape), column.dtype)
            for key, column in self.collator.streamed().items()
        }
        for place in zip(*np.nonzero(plan.example >= 0), strict=True):
            own = {key: array[*place, ...] for key, array in arrays.items()}
            self.collator.fill(
                own, self.records[int(plan.example[place])], np.array(plan.seed[place])
            )
        return plan, arrays

    def inputs(self, plans: Sequence[BatchIndices], sharding: NamedSharding) -> Inputs:
        # A CPU device may share the host's array instead of copying it.
        copies = jax.default_backend() != "cpu"
        own = threading.local()

        def deliver(plan: BatchIndices) -> Any:
            spent, parts = vars(own), []
            for device, at in sharding.addressable_devices_indices_map(plan.example.shape).items():
                part = self.fetch(
                    BatchIndices(plan.example[at], plan.seed[at]), spent.get(str(device))
                )
                spent[str(device)] = part[1] if copies else None
                parts.append(jax.device_put(part, device))

            def joined(*shards: jax.Array) -> jax.Array:
                shape = (*plan.example.shape, *shards[0].shape[plan.example.ndim :])
                return jax.make_array_from_single_device_arrays(shape, sharding, shards)

            return jax.block_until_ready(jax.tree.map(joined, *parts))

        if len(plans) <= 1:
            return (deliver(plan) for plan in plans)
        import grain

        shapes = jax.tree.leaves(self.input_shapes(plans[0]))
        size = sum(shape.size * shape.dtype.itemsize for shape in shapes) // jax.process_count()
        ahead = int(np.clip(BYTES_AHEAD // size, 1, MAX_THREADS))
        threads = min(ahead, available_cores())
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=ahead)
        return _read(grain.MapDataset.source(plans).map(deliver).to_iter_dataset(options))

    def _gather(self, resident: None, inputs: tuple[BatchIndices, Tables]) -> Any:
        plan, arrays = inputs
        return self.collator.assemble(arrays, plan)


def _read(batches: Any) -> Inputs:
    with closing(iter(batches)) as iterator:
        yield from iterator
