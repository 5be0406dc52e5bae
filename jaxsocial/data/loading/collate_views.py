"""Views records as arrays. Each has the same shapes, so a table's row is a streamed example."""

from collections.abc import Sequence
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsocial.data.batch import ViewsBatch
from jaxsocial.data.loading.collate import RECORDS, Collator, Column, Tables, Take
from jaxsocial.data.loading.sampler import BatchIndices
from jaxsocial.data.records import Index, Views
from jaxsocial.data.spec import renumbered


class ViewsCollator(Collator):
    def counts(self, index: Index) -> dict[str, np.ndarray]:
        return {RECORDS: np.ones(len(index.name), np.int64)}

    def tables(self) -> dict[str, Column]:
        schema = self.spec.schema
        # Raw measurements in float32 stay so: they may lie far from 0, and vary little.
        dtype = np.float32 if schema.feature_dtype == "float32" else self.compute_dtype
        columns = {}
        for name, (width, most) in schema.views.items():
            columns[f"vectors/{name}"] = Column(dtype, (most * width,), features=True)
            columns[f"count/{name}"] = Column(np.int32)
        for name, most in schema.ids.items():
            columns[f"ids/{name}"] = Column(np.int32, (max(most, self.source.ids.get(name, 0)),))
        for name, group in schema.labels.items():
            several = Column(bool, (len(group.names),))
            columns[f"labels/{name}"] = several if group.multi else Column(np.int32)
            columns[f"labelled/{name}"] = Column(bool)
        return columns

    def streamed(self) -> dict[str, Column]:
        return self.tables()

    def pack(self, records: Sequence[Views], first: dict[str, int]) -> dict[str, list[np.ndarray]]:
        tables = {k: np.zeros((len(records), *c.shape), c.dtype) for k, c in self.tables().items()}
        for row, record in enumerate(records):
            self.fill({key: table[row, ...] for key, table in tables.items()}, record, None)
        return {key: [table] for key, table in tables.items()}

    def fill(self, arrays: Tables, record: Views, seed: np.ndarray | None) -> None:
        schema = self.spec.schema
        for name in schema.views.keys() & record.vectors.keys():
            vectors = record.vectors[name]
            arrays[f"vectors/{name}"][: vectors.size] = vectors.reshape(-1)
            arrays[f"count/{name}"][...] = len(vectors)
        for name in schema.ids.keys() & record.ids.keys():
            # One more than the row, so that zeros are no ids.
            arrays[f"ids/{name}"][: len(record.ids[name])] = self._ids[name][record.ids[name]] + 1
        for name in schema.labels.keys() & record.labels.keys():
            classes = self._classes[name][record.labels[name]]
            if schema.labels[name].multi:
                arrays[f"labels/{name}"][classes] = True
            else:
                arrays[f"labels/{name}"][...] = classes[0]
            arrays[f"labelled/{name}"][...] = True

    def gather(self, tables: Tables, row: Array, plan: BatchIndices, take: Take) -> ViewsBatch:
        arrays = {
            key: take(tables[key], row).take() if column.features else tables[key][row]
            for key, column in self.tables().items()
        }
        return self.assemble(arrays, plan)

    def assemble(self, arrays: Tables, plan: BatchIndices) -> ViewsBatch:
        schema, example = self.spec.schema, jnp.asarray(plan.example)
        real = example >= 0
        vectors, present, labels = {}, {}, {}
        for name, (width, most) in schema.views.items():
            present[name] = jnp.arange(most) < (arrays[f"count/{name}"] * real)[:, None]
            stored = arrays[f"vectors/{name}"].reshape(-1, most, width)
            vectors[name] = jnp.where(present[name][..., None], stored, 0)
        labelled = {name: arrays[f"labelled/{name}"] & real for name in schema.labels}
        for name, group in schema.labels.items():
            own = arrays[f"labels/{name}"]
            hot = own if group.multi else own[:, None] == jnp.arange(len(group.names))
            labels[name] = hot & labelled[name][:, None]
        ids = {name: arrays[f"ids/{name}"] * real[:, None] - 1 for name in schema.ids}
        return ViewsBatch(vectors, present, ids, labels, labelled, jnp.asarray(plan.seed), example)

    @cached_property
    def _classes(self) -> dict[str, np.ndarray]:
        return self.spec.class_numbers(self.source)

    @cached_property
    def _ids(self) -> dict[str, np.ndarray]:
        """The run's row for each of the source's. A name that the run never met is left out."""
        ours, theirs = self.spec.schema.tables, self.source.tables
        shared = self.spec.schema.ids.keys() & self.source.ids.keys()
        return {name: renumbered(theirs[name].tolist(), ours[name].tolist()) for name in shared}
