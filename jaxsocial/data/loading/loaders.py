"""Brings the rows of each batch to the devices: from their own memory, or from the disk.

Resident data lies in *shards*. On several hosts, or with `ShardedLoader`, there is one for each
device: row `r` belongs to shard `r % devices`. Each host reads only the shards of its own devices,
and a table is all shards end to end. Otherwise there is just one shard.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxsocial.config.schema import DataConfig
from jaxsocial.core.rows import Rows
from jaxsocial.data.batch import Batch
from jaxsocial.data.loading.collate import RECORDS, Collator, SceneCollator, Tables, ViewsCollator
from jaxsocial.data.loading.sampler import BatchIndices
from jaxsocial.data.records import Record, Records
from jaxsocial.data.spec import BatchSpec
from jaxsocial.data.store import Dataset
from jaxsocial.runtime.progress import Advance, progress
from jaxsocial.runtime.resources import available_cores, prefetch_map

Inputs = Generator[Any, None, None]  # each step's inputs; closing it stops the reading

# Of resident data.
PIECE_BYTES = 128 << 20  # features that wait on the host for one upload
CHUNK_BYTES, CHUNK_CLIPS = 16 << 20, 512  # records that are read and packed together
READER_THREADS = 4
STEPS_PER_TRANSFER = 16  # steps whose indices go to the devices together
PRECOMPUTE_BATCH_SIZE = 16
PRECOMPUTED = "precomputed"  # the table of each record's result of `precompute`

# Of streamed data.
PREFETCH_BYTES = 3 << 30  # bounds the batches in flight, on the host and on the device
MAX_THREADS = 8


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
        if batch.precomputed is None:  # `Model.precompute` gives nothing that augmentation changes
            batch = batch._replace(precomputed=self.precompute(batch))
        return self.collator.augmented(batch)

    @abstractmethod
    def _collate(self, resident: Any, inputs: Any) -> Batch:
        """Returns the batch before augmentation."""


class _SmallUpload:
    """A table that is filled on the host and sent once, which compiles nothing."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, sharding: Sharding) -> None:
        self._table, self._filled, self._sharding = np.zeros(shape, dtype), 0, sharding

    def append(self, rows: np.ndarray) -> None:
        self._table[self._filled : self._filled + len(rows)] = rows
        self._filled += len(rows)

    def finish(self) -> Array:
        return jax.device_put(self._table, self._sharding)


class _LargeUpload:
    """A table that is sent in pieces, so that the host never holds all of it."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, sharding: Sharding) -> None:
        rows, width = shape
        self._table = jax.jit(partial(jnp.zeros, shape, dtype), out_shardings=sharding)()
        length = min(max(PIECE_BYTES // (width * self._table.dtype.itemsize), 1), rows)
        self._piece = np.zeros((length, width), dtype)
        self._sent = self._waiting = 0

    def append(self, rows: np.ndarray) -> None:
        while len(rows):
            count = min(len(rows), len(self._piece) - self._waiting)
            self._piece[self._waiting : self._waiting + count] = rows[:count]
            self._waiting, rows = self._waiting + count, rows[count:]
            if self._waiting == len(self._piece):
                self._send()

    def finish(self) -> Array:
        if self._waiting:
            self._send()
        return self._table

    def _send(self) -> None:
        # The piece is filled again at once, so the copy must be over.
        piece, start = self._piece[: self._waiting], np.int32(self._sent)
        self._table = _write(self._table, piece, start).block_until_ready()
        self._sent, self._waiting = self._sent + self._waiting, 0


@partial(jax.jit, donate_argnums=0)
def _write(table: Array, piece: Array, start: Array) -> Array:
    # Moved as integers: the CPU would widen a whole bfloat16 table to update a slice of it.
    bits = f"uint{8 * table.dtype.itemsize}"
    return lax.dynamic_update_slice(table.view(bits), piece.view(bits), (start, 0)).view(
        table.dtype
    )


class ResidentLoader(Loader):
    """A loader with which every device holds all data. A step's inputs are only its indices."""

    records: Dataset
    is_sharded = False

    def input_shapes(self, indices: BatchIndices) -> BatchIndices:
        return indices

    def inputs(self, batch_indices: Sequence[BatchIndices], sharding: NamedSharding) -> Inputs:
        # Sent in groups: two small copies a step would be a quarter of the host's work.
        for start in range(0, len(batch_indices), STEPS_PER_TRANSFER):
            # The last group repeats its last step, so that `_unstack` compiles once.
            group = [
                batch_indices[min(start + i, len(batch_indices) - 1)]
                for i in range(STEPS_PER_TRANSFER)
            ]
            stacked = BatchIndices(*map(np.stack, zip(*group, strict=True)))
            yield from _unstack(stacked, sharding)[: len(batch_indices) - start]

    def resident_shapes(self) -> Tables:
        tables = {
            key: jax.ShapeDtypeStruct(
                (self._num_shards * self._shard_rows[column.axis], *column.shape),
                column.dtype,
                sharding=self._sharded if column.features and self.is_sharded else self._replicated,
            )
            for key, column in self.collator.tables().items()
        }
        if self._stores_precomputed:
            tables[PRECOMPUTED] = self._precompute_all.trace(tables).out_info
        return tables

    def load_resident(self) -> Tables:
        devices = enumerate(self.mesh.devices.flat)
        local = {n: SingleDeviceSharding(d) for n, d in devices if d in self.mesh.local_devices}
        shardings = local if self._num_shards > 1 else {0: self._replicated}
        total = sum(len(range(shard, len(self.records), self._num_shards)) for shard in shardings)
        with progress("Loading clips", total) as advance:
            shards = [
                self._load_shard(shard, sharding, advance) for shard, sharding in shardings.items()
            ]
        if self._num_shards == 1:
            return self.with_precomputed(shards[0])
        tables, shapes = {}, self.resident_shapes()
        for key in self.collator.tables():
            parts = [shard.pop(key) for shard in shards]
            table = jax.make_array_from_single_device_arrays(
                shapes[key].shape, self._sharded, parts
            )
            tables[key] = jax.device_put(table, shapes[key].sharding)
        return self.with_precomputed(tables)

    def with_precomputed(self, tables: Tables) -> Tables:
        """Returns `tables` with this model's precomputed values, in place of any other's.

        Models with the same spec and mesh can share all other tables.
        """
        tables = {key: table for key, table in tables.items() if key != PRECOMPUTED}
        if self._stores_precomputed:
            tables[PRECOMPUTED] = self._precompute_all(tables)
        return tables

    def _collate(self, resident: Tables, inputs: BatchIndices) -> Batch:
        example = row = jnp.maximum(inputs.example, 0)
        if self._num_shards > 1:
            row = (
                example % self._num_shards * self._shard_rows[RECORDS] + example // self._num_shards
            )
        batch = self.collator.gather_resident(resident, row, inputs, self._take)
        precomputed = jax.tree.map(
            lambda table: table.at[example].get(mode="promise_in_bounds"), resident.get(PRECOMPUTED)
        )
        return batch._replace(precomputed=precomputed)

    def _take(self, table: Array, rows: Array) -> Rows:
        return Rows(table, rows)

    @property
    def _num_shards(self) -> int:
        return self.mesh.size if self.is_sharded or self.mesh.is_multi_process else 1

    @property
    def _replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def _sharded(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))

    @property
    def _stores_precomputed(self) -> bool:
        """Whether `precompute` runs once for each record, and not in each step."""
        return not (self.is_sharded or self.collator.varies_with_seed(self.records.index))

    @cached_property
    def _row_counts(self) -> dict[str, np.ndarray]:
        counts = self.collator.resident_row_counts(self.records.index)
        return {axis: per_record.astype(np.int64) for axis, per_record in counts.items()}

    @cached_property
    def _shard_rows(self) -> dict[str, int]:
        """The number of rows in a shard along each axis. All are padded to the largest."""
        return {
            axis: max(
                1, *(int(counts[n :: self._num_shards].sum()) for n in range(self._num_shards))
            )
            for axis, counts in self._row_counts.items()
        }

    def _load_shard(self, shard: int, sharding: Sharding, advance: Advance) -> Tables:
        """Reads one shard's records, and returns its part of each table on the devices."""
        uploads = {
            key: (_LargeUpload if column.features else _SmallUpload)(
                (self._shard_rows[column.axis], *column.shape), column.dtype, sharding
            )
            for key, column in self.collator.tables().items()
        }
        first = {axis: shard * size for axis, size in self._shard_rows.items()}
        for rows, records in self._read_chunks(
            np.arange(shard, len(self.records), self._num_shards)
        ):
            for key, pieces in self.collator.pack_resident(records, first).items():
                for piece in pieces:
                    uploads[key].append(piece)
            first = {
                axis: first[axis] + int(counts[rows].sum())
                for axis, counts in self._row_counts.items()
            }
            advance(len(rows))
        return {key: upload.finish() for key, upload in uploads.items()}

    def _read_chunks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, list[Record]]]:
        """Yields the `rows` in chunks, each with its records. Threads read the next chunks."""
        if not len(rows):
            return
        sizes = sum(
            self._row_counts[c.axis][rows] * int(np.prod(c.shape)) * np.dtype(c.dtype).itemsize
            for c in self.collator.tables().values()
        )
        sizes = np.maximum(sizes, CHUNK_BYTES // CHUNK_CLIPS)
        starts = np.flatnonzero(np.diff(np.cumsum(sizes) // CHUNK_BYTES)) + 1

        def read(rows: np.ndarray) -> tuple[np.ndarray, list[Record]]:
            return rows, [self.records[row] for row in rows.tolist()]

        # Small records cost only Python's time, for which threads would merely compete.
        threads = READER_THREADS if sizes.mean() > 8 * CHUNK_BYTES // CHUNK_CLIPS else 1
        yield from prefetch_map(
            read, np.split(rows, starts), threads=threads, buffer_size=threads - 1
        )

    @property
    def _precompute_all(self) -> jax.stages.Wrapped:
        def precompute_all(tables: Tables) -> Any:
            clips = len(self.records)
            # The last batch is filled up with the first rows again.
            rows = (
                jnp.arange(clips + -clips % PRECOMPUTE_BATCH_SIZE).reshape(
                    -1, PRECOMPUTE_BATCH_SIZE
                )
                % clips
            )
            batch_indices = BatchIndices(rows, jnp.zeros(rows.shape, np.uint32))
            values = lax.map(
                lambda indices: self.precompute(self._collate(tables, indices)), batch_indices
            )
            return jax.tree.map(lambda value: value.reshape(-1, *value.shape[2:]), values)

        return jax.jit(precompute_all, out_shardings=self._replicated)


class ShardedLoader(ResidentLoader):
    """A loader with which each device holds one shard of the features, and all of the rest."""

    is_sharded = True

    def _take(self, table: Array, indices: Array) -> Rows:
        """Passes the wanted rows around a ring of all devices, and each fills in those it holds."""
        axes, count = self.mesh.axis_names, self.mesh.size
        if not jax.sharding.get_abstract_mesh().manual_axes:  # only shapes are being worked out
            return Rows(table, indices)
        first = lax.axis_index(axes) * len(table)
        ring = [(n, (n + 1) % count) for n in range(count)]

        def hop(_: Array, travelling: tuple[Array, Array]) -> tuple[Array, Array]:
            wanted, rows = travelling
            is_local = (first <= wanted) & (wanted < first + len(table))
            local_rows = table.at[jnp.where(is_local, wanted - first, 0)].get(
                mode="promise_in_bounds"
            )
            return lax.ppermute(
                (wanted, jnp.where(is_local[:, None], local_rows, rows)), axes, ring
            )

        empty = jnp.zeros((indices.size, table.shape[1]), table.dtype)
        _, rows = lax.fori_loop(0, count, hop, (indices.reshape(-1), empty))
        return Rows(
            rows, jnp.where(indices >= 0, jnp.arange(indices.size).reshape(indices.shape), -1)
        )


@partial(jax.jit, static_argnums=1)
def _unstack(batch_indices: BatchIndices, sharding: Sharding) -> list[BatchIndices]:
    return lax.with_sharding_constraint(
        [BatchIndices(*indices) for indices in zip(*batch_indices, strict=True)], sharding
    )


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
