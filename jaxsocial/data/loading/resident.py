"""A dataset held on the devices without padding its features. A step gathers its own batch.

On several hosts, or when sharded, records are dealt to the devices in turn. Each host reads its own
devices' shares, and a table is those shares end to end.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding
from jaxtyping import Array

from jaxsocial.core.rows import Rows
from jaxsocial.data.loading.base import Inputs, Loader
from jaxsocial.data.loading.collate import RECORDS, Tables
from jaxsocial.data.loading.sampler import BatchIndices
from jaxsocial.data.store import Dataset
from jaxsocial.runtime.progress import Advance, progress

PIECE_BYTES = 128 << 20  # of features on the host at a time


class SmallUpload:
    """Gathered on the host and sent once, which compiles nothing."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, sharding: jax.sharding.Sharding) -> None:
        self._table, self._filled, self._sharding = np.zeros(shape, dtype), 0, sharding

    def append(self, rows: np.ndarray) -> None:
        self._table[self._filled : self._filled + len(rows)] = rows
        self._filled += len(rows)

    def finish(self) -> Array:
        return jax.device_put(self._table, self._sharding)


class LargeUpload:
    """The host never holds all of it."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, sharding: jax.sharding.Sharding) -> None:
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


CHUNK_BYTES, CHUNK_CLIPS = 16 << 20, 512  # read and laid out together
READERS = 4
PLANS_SENT = 16  # to the device at a time
INVARIANT_CLIPS = 16  # computed at a time
INVARIANTS = "precomputed"  # of each record, where its seed changes nothing


class ResidentLoader(Loader):
    """Every device holds all of the data. Inputs are the plans themselves."""

    records: Dataset
    is_sharded = False

    def input_shapes(self, plan: BatchIndices) -> BatchIndices:
        return plan

    def inputs(self, plans: Sequence[BatchIndices], sharding: NamedSharding) -> Inputs:
        # Sent in groups: two small copies a step would be a quarter of the host's work.
        for start in range(0, len(plans), PLANS_SENT):
            group = [plans[min(start + i, len(plans) - 1)] for i in range(PLANS_SENT)]
            stacked = BatchIndices(*map(np.stack, zip(*group, strict=True)))
            yield from _unstacked(stacked, sharding)[: len(plans) - start]

    def resident_shapes(self) -> Tables:
        tables = {
            key: jax.ShapeDtypeStruct(
                (self._shares * self._room[column.axis], *column.shape),
                column.dtype,
                sharding=self._dealt if column.features and self.is_sharded else self._everywhere,
            )
            for key, column in self.collator.tables().items()
        }
        if self._keeps_invariants:
            tables[INVARIANTS] = self._all_invariants.eval_shape(tables)
        return tables

    def load_resident(self) -> Tables:
        devices = enumerate(self.mesh.devices.flat)
        own = {n: SingleDeviceSharding(d) for n, d in devices if d in self.mesh.local_devices}
        places = own if self._shares > 1 else {0: self._everywhere}
        total = sum(len(range(share, len(self.records), self._shares)) for share in places)
        with progress("Loading clips", total) as advance:
            shares = [self._load(share, place, advance) for share, place in places.items()]
        if self._shares == 1:
            return self.with_invariants(shares[0])
        tables, shapes = {}, self.resident_shapes()
        for key in self.collator.tables():
            parts = [share.pop(key) for share in shares]
            dealt = jax.make_array_from_single_device_arrays(shapes[key].shape, self._dealt, parts)
            tables[key] = jax.device_put(dealt, shapes[key].sharding)
        return self.with_invariants(tables)

    def with_invariants(self, tables: Tables) -> Tables:
        """Tasks of one layout and mesh can share all other tables."""
        tables = {key: table for key, table in tables.items() if key != INVARIANTS}
        if self._keeps_invariants:
            tables[INVARIANTS] = self._all_invariants(tables)
        return tables

    def _gather(self, resident: Tables, inputs: BatchIndices) -> Any:
        example = row = jnp.maximum(inputs.example, 0)
        if self._shares > 1:
            row = example % self._shares * self._room[RECORDS] + example // self._shares
        batch = self.collator.gather(resident, row, inputs, self._take)
        kept = jax.tree.map(
            lambda table: table.at[example].get(mode="promise_in_bounds"), resident.get(INVARIANTS)
        )
        return batch._replace(precomputed=kept)

    def _take(self, table: Array, at: Array) -> Rows:
        return Rows(table, at)

    @property
    def _shares(self) -> int:
        return self.mesh.size if self.is_sharded or self.mesh.is_multi_process else 1

    @property
    def _everywhere(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def _dealt(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))

    @property
    def _keeps_invariants(self) -> bool:
        return not (self.is_sharded or self.collator.varies(self.records.index))

    @cached_property
    def _counts(self) -> dict[str, np.ndarray]:
        counts = self.collator.counts(self.records.index)
        return {axis: own.astype(np.int64) for axis, own in counts.items()}

    @cached_property
    def _room(self) -> dict[str, int]:
        """The rows of each share, along each axis."""
        return {
            axis: max(1, *(int(own[n :: self._shares].sum()) for n in range(self._shares)))
            for axis, own in self._counts.items()
        }

    def _load(self, share: int, place: jax.sharding.Sharding, advance: Advance) -> Tables:
        uploads = {
            key: (LargeUpload if column.features else SmallUpload)(
                (self._room[column.axis], *column.shape), column.dtype, place
            )
            for key, column in self.collator.tables().items()
        }
        first = {axis: share * room for axis, room in self._room.items()}
        for rows, records in self._chunks(np.arange(share, len(self.records), self._shares)):
            for key, pieces in self.collator.pack(records, first).items():
                for piece in pieces:
                    uploads[key].append(piece)
            first = {axis: first[axis] + int(own[rows].sum()) for axis, own in self._counts.items()}
            advance(len(rows))
        return {key: upload.finish() for key, upload in uploads.items()}

    def _chunks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, list[Any]]]:
        """The records of `rows` in order, read a bounded way ahead."""
        if not len(rows):
            return
        sizes = sum(
            self._counts[c.axis][rows] * int(np.prod(c.shape)) * np.dtype(c.dtype).itemsize
            for c in self.collator.tables().values()
        )
        sizes = np.maximum(sizes, CHUNK_BYTES // CHUNK_CLIPS)
        starts = np.flatnonzero(np.diff(np.cumsum(sizes) // CHUNK_BYTES)) + 1

        def read(rows: np.ndarray) -> tuple[np.ndarray, list[Any]]:
            return rows, [self.records[row] for row in rows.tolist()]

        # Small records cost only Python's time, for which threads would merely compete.
        readers = READERS if sizes.mean() > 8 * CHUNK_BYTES // CHUNK_CLIPS else 1
        pending: deque[Future[tuple[np.ndarray, list[Any]]]] = deque()
        with ThreadPoolExecutor(readers) as pool:
            for chunk in np.split(rows, starts):
                pending.append(pool.submit(read, chunk))
                if len(pending) >= readers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    @property
    def _all_invariants(self) -> Any:
        def of_all(tables: Tables) -> Any:
            clips = len(self.records)
            rows = jnp.arange(clips + -clips % INVARIANT_CLIPS).reshape(-1, INVARIANT_CLIPS) % clips
            plans = BatchIndices(rows, jnp.zeros(rows.shape, np.uint32))
            values = lax.map(lambda plan: self.precompute(self._gather(tables, plan)), plans)
            return jax.tree.map(lambda value: value.reshape(-1, *value.shape[2:]), values)

        return jax.jit(of_all, out_shardings=self._everywhere)


class ShardedLoader(ResidentLoader):
    """Each device holds a share of the features, and all of the rest."""

    is_sharded = True

    def _take(self, table: Array, at: Array) -> Rows:
        """The wanted rows travel around a ring of all devices, and each fills in those it holds."""
        axes, count = self.mesh.axis_names, self.mesh.size
        if not jax.sharding.get_abstract_mesh().manual_axes:  # only shapes are being worked out
            return Rows(table, at)
        first, ring = (
            lax.axis_index(axes) * len(table),
            [(n, (n + 1) % count) for n in range(count)],
        )

        def hop(_: Array, travelling: tuple[Array, Array]) -> tuple[Array, Array]:
            wanted, rows = travelling
            held = (first <= wanted) & (wanted < first + len(table))
            own = table.at[jnp.where(held, wanted - first, 0)].get(mode="promise_in_bounds")
            return lax.ppermute((wanted, jnp.where(held[:, None], own, rows)), axes, ring)

        empty = jnp.zeros((at.size, table.shape[1]), table.dtype)
        _, rows = lax.fori_loop(0, count, hop, (at.reshape(-1), empty))
        return Rows(rows, jnp.where(at >= 0, jnp.arange(at.size).reshape(at.shape), -1))


@partial(jax.jit, static_argnums=1)
def _unstacked(plans: BatchIndices, sharding: jax.sharding.Sharding) -> list[BatchIndices]:
    return lax.with_sharding_constraint(
        [BatchIndices(*plan) for plan in zip(*plans, strict=True)], sharding
    )
