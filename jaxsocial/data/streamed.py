"""Batches read from disk through grain, a few steps ahead of the device."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.loader import Loader, slot_values
from jaxsocial.data.order import Plan
from jaxsocial.graph.rows import Rows

BYTES_AHEAD = 3 << 30  # bounds the batches in flight, on the host and on the device
MOST_THREADS = 8


class StreamedLoader(Loader):
    """Inputs are whole batches, in which each example brings its own table of box features."""

    def input_shapes(self, plan: Plan) -> SceneBatch:
        frames, slots, schema = self.layout.frames, self.layout.slots, self.layout.schema

        def zeros(dtype: Any, *shape: int) -> Any:
            return np.zeros((*plan.example.shape, *shape), dtype)

        table = zeros(self.feature_dtype, frames * slots, schema.box_width)
        frame_features = zeros(self.feature_dtype, frames, schema.frame_width)
        return SceneBatch(
            frame_mask=zeros(bool, frames),
            mask=zeros(bool, frames, slots),
            boxes=zeros(np.float32, frames, slots, 4),
            track=zeros(np.int32, frames, slots),
            size=zeros(np.float32, 2),
            box_features=Rows(table, zeros(np.int32, frames, slots)) if schema.box_width else None,
            frame_features=frame_features if schema.frame_width else None,
            labels={name: zeros(bool, len(group.names)) for name, group in schema.labels.items()},
            labelled={name: zeros(bool) for name in schema.labels},
            seed=plan.seed,  # type: ignore[arg-type]
        )

    def fetch(self, plan: Plan) -> SceneBatch:
        batch = self.input_shapes(plan)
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

    def inputs(self, plans: Sequence[Plan], sharding: jax.sharding.Sharding) -> Iterator[Any]:
        import grain

        if not len(plans):
            return
        size = sum(array.nbytes for array in jax.tree.leaves(self.input_shapes(plans[0])))
        ahead = int(np.clip(BYTES_AHEAD // size, 1, MOST_THREADS))
        threads = min(ahead, os.cpu_count() or 1)
        batches = grain.MapDataset.source(plans).map(self.fetch)
        batches = batches.map(partial(jax.device_put, device=sharding))
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=ahead)
        yield from batches.to_iter_dataset(options)

    def _gather(self, resident: None, inputs: SceneBatch) -> SceneBatch:
        if inputs.box_features is None:
            return inputs
        tables, at = inputs.box_features
        first = jnp.arange(len(at))[:, None, None] * tables.shape[1]
        rows = Rows(tables.reshape(-1, tables.shape[-1]), jnp.where(inputs.mask, first + at, -1))
        return inputs._replace(box_features=rows)


def _take(features: Any, rows: np.ndarray, out: np.ndarray) -> None:
    """Copies `rows` to the top of `out`: where the types agree, in one pass and without the GIL."""
    if features.dtype == out.dtype:
        np.take(features.view("u2"), rows, axis=0, out=out[: len(rows)].view("u2"), mode="clip")
    else:
        out[: len(rows)] = features[rows]
