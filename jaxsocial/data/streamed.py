"""Batches read from disk through grain, a few steps ahead of the device."""

import os
import threading
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.loader import Inputs, Loader, slot_values
from jaxsocial.data.order import Plan
from jaxsocial.graph.rows import Rows

BYTES_AHEAD = 3 << 30  # bounds the batches in flight, on the host and on the device
MOST_THREADS = 8


class StreamedLoader(Loader):
    """Inputs are whole batches, in which each example brings its own table of box features."""

    @property
    def feature_dtype(self) -> np.dtype:
        """The narrower of the stored and the computed type: the fewest bytes to move."""
        types = (np.dtype(self.scenes.schema.feature_dtype), np.dtype(self.compute_dtype))
        return min(types, key=lambda dtype: dtype.itemsize)

    def input_shapes(self, plan: Plan) -> SceneBatch:
        frames, slots, schema = self.layout.frames, self.layout.slots, self.layout.schema

        def array(dtype: Any, *shape: int) -> Any:
            return jax.ShapeDtypeStruct((*plan.example.shape, *shape), dtype)

        table = array(self.feature_dtype, frames * slots, schema.box_width)
        frame_features = array(self.feature_dtype, frames, schema.frame_width)
        return SceneBatch(
            frame_mask=array(bool, frames),
            mask=array(bool, frames, slots),
            boxes=array(np.float32, frames, slots, 4),
            track=array(np.int32, frames, slots),
            size=array(np.float32, 2),
            box_features=Rows(table, array(np.int32, frames, slots)) if schema.box_width else None,
            frame_features=frame_features if schema.frame_width else None,
            labels={name: array(bool, len(group.names)) for name, group in schema.labels.items()},
            labelled={name: array(bool) for name in schema.labels},
            seed=array(np.uint32),
        )

    def fetch(self, plan: Plan, spent: SceneBatch | None = None) -> SceneBatch:
        """A batch on the host. It takes over the features' memory of a `spent` batch.

        Fresh memory costs more in page faults than filling it does. Old features may remain
        outside the masks.
        """
        batch = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.input_shapes(plan))
        if spent is not None:
            boxes, frames = spent.box_features, spent.frame_features
            batch = batch._replace(box_features=boxes, frame_features=frames)
        batch.seed[...] = plan.seed
        for place in zip(*np.nonzero(plan.example >= 0), strict=True):
            self._fill(batch, place, int(plan.example[place]))
        return batch

    def _fill(self, batch: Any, place: tuple[int, ...], row: int) -> None:
        scene = self.scenes[row]
        frames = self.frames(np.array(scene.num_frames), np.array(batch.seed[place]))
        slots = np.where(frames[:, None] >= 0, self.layout.arrange(scene)[frames], -1)
        batch.frame_mask[place], batch.mask[place] = frames >= 0, slots >= 0
        batch.boxes[place] = slot_values(scene.boxes, slots)
        batch.track[place] = slot_values(scene.track, slots, empty=-1)
        batch.size[place] = scene.size
        if batch.box_features is not None:
            boxes = slots[slots >= 0]
            _take(scene.box_features, boxes, batch.box_features.table[place])
            batch.box_features.at[place][slots >= 0] = np.arange(len(boxes))
        if batch.frame_features is not None:
            _take(scene.frame_features, frames[frames >= 0], batch.frame_features[place])
        labels, labelled = self.layout.labels_of(scene, self.scenes.schema)
        for name in labels:
            batch.labels[name][place], batch.labelled[name][place] = labels[name], labelled[name]

    def inputs(self, plans: Sequence[Plan], sharding: jax.sharding.Sharding) -> Inputs:
        # A CPU device may share the host's array instead of copying it.
        copies = jax.default_backend() != "cpu"
        own = threading.local()

        def deliver(plan: Plan) -> SceneBatch:
            batch = self.fetch(plan, getattr(own, "spent", None))
            own.spent = batch if copies else None
            return jax.block_until_ready(jax.device_put(batch, sharding))

        if len(plans) <= 1:
            return (deliver(plan) for plan in plans)
        import grain

        shapes = jax.tree.leaves(self.input_shapes(plans[0]))
        size = sum(shape.size * shape.dtype.itemsize for shape in shapes)
        ahead = int(np.clip(BYTES_AHEAD // size, 1, MOST_THREADS))
        threads = min(ahead, os.cpu_count() or 1)
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=ahead)
        return _read(grain.MapDataset.source(plans).map(deliver).to_iter_dataset(options))

    def _gather(self, resident: None, inputs: SceneBatch) -> SceneBatch:
        if inputs.frame_features is not None:
            inputs = inputs._replace(
                frame_features=inputs.frame_features.astype(self.compute_dtype)
            )
        if inputs.box_features is None:
            return inputs
        tables, at = inputs.box_features.table.astype(self.compute_dtype), inputs.box_features.at
        first = jnp.arange(len(at))[:, None, None] * tables.shape[1]
        rows = Rows(tables.reshape(-1, tables.shape[-1]), jnp.where(inputs.mask, first + at, -1))
        return inputs._replace(box_features=rows)


def _read(batches: Any) -> Inputs:
    with closing(iter(batches)) as iterator:
        yield from iterator


def _take(features: Any, rows: np.ndarray, out: np.ndarray) -> None:
    """Copies `rows` to the top of `out`: where the types agree, in one pass and without the GIL."""
    if features.dtype == out.dtype:
        np.take(features.view("u2"), rows, axis=0, out=out[: len(rows)].view("u2"), mode="clip")
    else:
        out[: len(rows)] = features[rows]
