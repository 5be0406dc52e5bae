"""Collators, which turn records into padded batches. There is one for each kind of record.

A collator has a pipeline for each kind of loader, and both give the same batches.

Resident (the whole dataset lies on the devices):
    `tables` declares the columns of the whole dataset.
    `pack_resident` writes records into them, on the host and only once.
    `gather_resident` looks up a batch in them, inside each step.

Streamed (each batch is read from disk):
    `streamed` declares the columns of one example.
    `fill` writes a record into them, on the host and for each batch.
    `assemble` makes a batch of them, inside each step.
"""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxsocial.config.schema import DataConfig
from jaxsocial.core.rows import Rows
from jaxsocial.data.augment import augmented
from jaxsocial.data.batch import SceneBatch, ViewsBatch
from jaxsocial.data.loading.sampler import AnyArray, BatchIndices, choose_frames
from jaxsocial.data.records import Index, Scene, Schema, Views, rank_within_group
from jaxsocial.data.spec import BatchSpec, renumbered

# What a resident column has one row for.
RECORDS, FRAMES, BOXES, PAIRS = "records", "frames", "boxes", "pairs"
# For each column of features, the column that says which of its rows fills each slot.
_ROW_KEYS = {"box_features": "box_rows", "pair_features": "pair_rows"}

Tables = dict[str, Any]  # an array for each column, on the host or on the devices
Take = Callable[[Array, Array], Rows]  # looks up rows in a table of features, which may be sharded
RecordT = TypeVar("RecordT", Scene, Views)
BatchT = TypeVar("BatchT", SceneBatch, ViewsBatch)


@dataclass(frozen=True)
class Column:
    """The declaration of one array that a loader keeps.

    A resident column is `[rows along axis, *shape]`, and a streamed one is `[batch, *shape]`.
    """

    dtype: DTypeLike
    shape: tuple[int, ...] = ()
    axis: str = RECORDS
    features: bool = False  # large: uploaded in pieces, may be sharded, and its memory is reused


@dataclass
class Collator(ABC, Generic[RecordT, BatchT]):
    """The interface between a kind of record and the loaders, as the module describes it."""

    source: Schema  # the records' schema, whose classes may lie in another order than the run's
    spec: BatchSpec
    config: DataConfig
    compute_dtype: DTypeLike

    # The resident pipeline.

    @abstractmethod
    def tables(self) -> dict[str, Column]:
        """Returns the columns that hold a whole dataset on the devices."""

    @abstractmethod
    def resident_row_counts(self, index: Index) -> dict[str, np.ndarray]:
        """Returns, for each axis of those columns, how many rows each record takes."""

    @abstractmethod
    def pack_resident(
        self, records: Sequence[RecordT], first: dict[str, int]
    ) -> dict[str, list[np.ndarray]]:
        """Returns the records' rows of each column, in pieces to append in order.

        `first` gives, for each axis, the row at which these records will begin.
        """

    @abstractmethod
    def gather_resident(
        self, tables: Tables, row: Array, indices: BatchIndices, take: Take
    ) -> BatchT:
        """Returns the batch of `indices`, whose records lie at `row` of the resident `tables`."""

    def varies_with_seed(self, index: Index) -> bool:
        """Returns whether an example's seed can change what is gathered for it."""
        return False

    # The streamed pipeline.

    @abstractmethod
    def streamed(self) -> dict[str, Column]:
        """Returns the columns that hold one example."""

    @abstractmethod
    def fill(self, arrays: Tables, record: RecordT, seed: np.ndarray) -> None:
        """Writes a record into one example's `arrays`. All but the features must begin as zeros."""

    @abstractmethod
    def assemble(self, arrays: Tables, indices: BatchIndices) -> BatchT:
        """Returns the batch of `indices`, from the stacked `arrays` of its examples."""

    # Both pipelines.

    def augmented(self, batch: BatchT) -> BatchT:
        """Returns the batch with its training examples augmented."""
        return batch

    @cached_property
    def _class_numbers(self) -> dict[str, np.ndarray]:
        return self.spec.class_numbers(self.source)


class SceneCollator(Collator[Scene, SceneBatch]):
    """The collator of scenes. It puts boxes and pairs in slots, and stores features unpadded.

    The columns `box_rows` and `pair_rows` hold, for each slot of each frame, its row in the table
    of features, or -1 for an empty slot.
    """

    def resident_row_counts(self, index: Index) -> dict[str, np.ndarray]:
        counts = {FRAMES: index.frames, BOXES: index.boxes, PAIRS: index.pairs}
        return {RECORDS: np.ones_like(index.frames), **counts}

    def varies_with_seed(self, index: Index) -> bool:
        return bool(index.frames.max() > self.spec.frames)

    def augmented(self, batch: SceneBatch) -> SceneBatch:
        return augmented(batch, self.config, self.spec.schema.labels)

    def tables(self) -> dict[str, Column]:
        # In the computed type: a CPU would widen all of a bfloat16 table at each gather.
        return {"first_frame": Column(np.int32), **self._columns(self.compute_dtype)}

    def streamed(self) -> dict[str, Column]:
        """Returns columns with features in the narrower type, which has fewer bytes to move."""
        spec, types = self.spec, (self.source.feature_dtype, self.compute_dtype)
        rows = {FRAMES: 1, BOXES: spec.slots, PAIRS: spec.pairs}
        columns = self._columns(min(types, key=lambda dtype: np.dtype(dtype).itemsize))
        if size := spec.schema.image_size:
            columns["images"] = Column(np.uint8, (size[1], size[0], 3), FRAMES, features=True)
        return {
            key: replace(c, shape=(spec.frames * rows[c.axis], *c.shape)) if c.axis in rows else c
            for key, c in columns.items()
        }

    def pack_resident(
        self, records: Sequence[Scene], first: dict[str, int]
    ) -> dict[str, list[np.ndarray]]:
        arrays = self._arrange(records)
        arrays["first_frame"] = first[FRAMES] + arrays["num_frames"].cumsum() - arrays["num_frames"]
        for rows, axis in (("box_rows", BOXES), ("pair_rows", PAIRS)):
            if rows in arrays:
                arrays[rows] = np.where(arrays[rows] >= 0, first[axis] + arrays[rows], -1)
        return {
            key: [getattr(scene, key) for scene in records] if column.features else [arrays[key]]
            for key, column in self._resident_columns.items()
        }

    def gather_resident(
        self, tables: Tables, row: Array, indices: BatchIndices, take: Take
    ) -> SceneBatch:
        def lookup(key: str, rows: Array) -> Array:
            return tables[key].at[rows].get(mode="promise_in_bounds")

        chosen = self._choose_frames(
            lookup("num_frames", row) * (indices.example >= 0), indices.seed
        )
        frame = lookup("first_frame", row)[:, None] + jnp.maximum(chosen, 0)
        arrays: Tables = {
            key: lookup(key, frame if column.axis == FRAMES else row)
            for key, column in self._resident_columns.items()
            if not column.features
        }
        for key in _ROW_KEYS.keys() & tables.keys():
            rows = jnp.where(chosen[..., None] >= 0, arrays[_ROW_KEYS[key]], -1)
            arrays[key] = take(tables[key], rows)
        if "frame_features" in tables:
            table, rows = take(tables["frame_features"], frame)
            arrays["frame_features"] = table.at[rows].get(mode="promise_in_bounds")
        return self._make_batch(arrays, chosen >= 0, indices)

    def fill(self, arrays: Tables, record: Scene, seed: np.ndarray) -> None:
        frames = self._choose_frames(np.array(record.num_frames), seed)
        frames = frames[frames >= 0]
        for key, values in self._arrange([record]).items():
            if self._resident_columns[key].axis == FRAMES:
                arrays[key][: len(frames)] = values[frames]
            else:
                arrays[key][...] = values[0]
        for key in _ROW_KEYS.keys() & arrays.keys():
            rows = arrays[_ROW_KEYS[key]][: len(frames)]
            filled = rows >= 0
            _copy_rows(getattr(record, key), rows[filled], arrays[key])
            rows[filled] = np.arange(filled.sum())
        if "frame_features" in arrays and record.frame_features is not None:
            _copy_rows(record.frame_features, frames, arrays["frame_features"])
        if "images" in arrays:
            from PIL import Image

            for position, frame in enumerate(frames):
                image = Image.open(io.BytesIO(record.images[frame]))
                arrays["images"][position] = image.convert("RGB")

    def assemble(self, arrays: Tables, indices: BatchIndices) -> SceneBatch:
        arrays, frame_mask = (
            dict(arrays),
            self._choose_frames(arrays["num_frames"], indices.seed) >= 0,
        )
        for key in _ROW_KEYS.keys() & arrays.keys():
            tables, rows = arrays[key].astype(self.compute_dtype), arrays[_ROW_KEYS[key]]
            first = jnp.arange(len(rows))[:, None, None] * tables.shape[1]
            rows = jnp.where(frame_mask[..., None] & (rows >= 0), first + rows, -1)
            arrays[key] = Rows(tables.reshape(-1, tables.shape[-1]), rows)
        if "frame_features" in arrays:
            arrays["frame_features"] = arrays["frame_features"].astype(self.compute_dtype)
        return self._make_batch(arrays, frame_mask, indices)

    def _make_batch(self, arrays: Tables, frame_mask: Array, indices: BatchIndices) -> SceneBatch:
        in_clip, labels, labelled = frame_mask[..., None], {}, {}
        for name, group in self.spec.schema.labels.items():
            stored = arrays[f"labels/{name}"]
            if group.level == "clip":
                labels[name] = stored
                labelled[name] = arrays[f"labelled/{name}"] & (indices.example >= 0)
            else:
                labels[name] = stored[..., None] == jnp.arange(len(group.names))
                labelled[name] = in_clip & (stored >= 0)
        return SceneBatch(
            frame_mask=frame_mask,
            mask=in_clip & (arrays["box_rows"] >= 0),
            labels=labels,
            labelled=labelled,
            pairs=jnp.where(in_clip[..., None], arrays["pairs"], -1) if self.spec.pairs else None,
            seed=jnp.asarray(indices.seed),
            example=jnp.asarray(indices.example),
            boxes=arrays["boxes"],
            track=arrays["track"],
            size=arrays["size"],
            box_features=arrays.get("box_features"),
            frame_features=arrays.get("frame_features"),
            pair_features=arrays.get("pair_features"),
            images=arrays.get("images"),
        )

    def _columns(self, dtype: DTypeLike) -> dict[str, Column]:
        slots, pairs, schema = self.spec.slots, self.spec.pairs, self.spec.schema
        columns = {
            "num_frames": Column(np.int32),
            "size": Column(np.float32, (2,)),
            "box_rows": Column(np.int32, (slots,), FRAMES),
            "boxes": Column(np.float32, (slots, 4), FRAMES),
            "track": Column(np.int32, (slots,), FRAMES),
        }
        if pairs:
            columns["pair_rows"] = Column(np.int32, (pairs,), FRAMES)
            columns["pairs"] = Column(np.int32, (pairs, 2), FRAMES)
        for name, group in schema.labels.items():
            if group.level == "clip":
                columns[f"labels/{name}"] = Column(bool, (len(group.names),))
                columns[f"labelled/{name}"] = Column(bool)
            else:
                count = slots if group.level == "person" else pairs
                columns[f"labels/{name}"] = Column(np.int32, (count,), FRAMES)
        for key, axis, width in (
            ("box_features", BOXES, schema.box_width),
            ("frame_features", FRAMES, schema.frame_width),
            ("pair_features", PAIRS, schema.pair_width),
        ):
            if width:
                columns[key] = Column(dtype, (width,), axis, features=True)
        return columns

    def _arrange(self, scenes: Sequence[Scene]) -> dict[str, np.ndarray]:
        """Returns all columns but the features, with the scenes' boxes and pairs put in slots.

        The scenes are handled as one long clip, as NumPy's cost for each call exceeds the work.
        """

        def joined(key: str) -> np.ndarray:
            return np.concatenate([getattr(scene, key) for scene in scenes])

        num_frames, num_boxes, num_pairs = np.array(
            [(scene.num_frames, len(scene.frame), len(scene.pairs)) for scene in scenes]
        ).T
        frame = joined("frame") + np.repeat(num_frames.cumsum() - num_frames, num_boxes)
        box_rows = self.spec.arrange(num_frames.sum(), frame, joined("is_person"), joined("score"))
        arrays = {
            "num_frames": num_frames,
            "size": np.array([self.spec.size_of(scene) for scene in scenes]),
            "box_rows": box_rows,
            "boxes": _fill_slots(joined("boxes"), box_rows, 0),
            "track": _fill_slots(joined("track"), box_rows, -1),
        }
        if not self.spec.shows_tracks:
            arrays["track"][:] = -1
        if self.spec.pairs:
            pairs = joined("pairs") + np.repeat(num_boxes.cumsum() - num_boxes, num_pairs)[:, None]
            pair_frame, slot_of_box = frame[pairs[:, 0]], np.full(len(frame), -1)
            slot_of_box[box_rows[box_rows >= 0]] = np.nonzero(box_rows >= 0)[1]
            arrays["pair_rows"] = np.full((len(box_rows), self.spec.pairs), -1)
            arrays["pair_rows"][pair_frame, rank_within_group(pair_frame)] = np.arange(len(pairs))
            arrays["pairs"] = _fill_slots(slot_of_box[pairs], arrays["pair_rows"], -1)
        for name, group in self.spec.schema.labels.items():
            numbers = self._class_numbers[name]
            labels = [scene.labels.get(name) for scene in scenes]
            if group.level == "clip":
                is_known = np.array([label is not None for label in labels])
                flags = np.zeros((len(scenes), len(group.names)), bool)
                if known := [label for label in labels if label is not None]:
                    flags[np.ix_(is_known, numbers[:-1])] = known
                arrays[f"labels/{name}"], arrays[f"labelled/{name}"] = flags, is_known
            else:
                counts = num_boxes if group.level == "person" else num_pairs
                rows = box_rows if group.level == "person" else arrays["pair_rows"]
                classes = [
                    np.full(count, -1) if label is None else label
                    for label, count in zip(labels, counts, strict=True)
                ]
                arrays[f"labels/{name}"] = _fill_slots(numbers[np.concatenate(classes)], rows, -1)
        return arrays

    def _choose_frames(self, stored: AnyArray, seed: np.ndarray | Array) -> AnyArray:
        resample = self.config.short_clips == "resample"
        return choose_frames(stored, seed, self.spec.frames, resample=resample)

    @cached_property
    def _resident_columns(self) -> dict[str, Column]:
        return self.tables()


def _fill_slots(values: np.ndarray, rows: np.ndarray, empty: int) -> np.ndarray:
    """Returns `values[rows]`, with `empty` where the row is -1."""
    return np.concatenate([values, np.full((1, *values.shape[1:]), empty, values.dtype)])[rows]


def _copy_rows(features: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Copies `rows` to the top of `out`. With equal types, that is one pass without the GIL."""
    if features.dtype == out.dtype:
        np.take(features.view("u2"), rows, axis=0, out=out[: len(rows)].view("u2"), mode="clip")
    else:
        out[: len(rows)] = features[rows]


class ViewsCollator(Collator[Views, ViewsBatch]):
    """The collator of views. All have one shape, so both pipelines use the same columns."""

    def resident_row_counts(self, index: Index) -> dict[str, np.ndarray]:
        return {RECORDS: np.ones(len(index.name), np.int64)}

    def tables(self) -> dict[str, Column]:
        schema = self.spec.schema
        # Raw measurements in float32 stay so: they may lie far from 0, and vary little.
        dtype = np.float32 if schema.feature_dtype == "float32" else self.compute_dtype
        columns = {}
        for name, (width, max_count) in schema.views.items():
            columns[f"vectors/{name}"] = Column(dtype, (max_count * width,), features=True)
            columns[f"count/{name}"] = Column(np.int32)
        for name, max_count in schema.ids.items():
            columns[f"ids/{name}"] = Column(
                np.int32, (max(max_count, self.source.ids.get(name, 0)),)
            )
        for name, group in schema.labels.items():
            flags = Column(bool, (len(group.names),))
            columns[f"labels/{name}"] = flags if group.multi else Column(np.int32)
            columns[f"labelled/{name}"] = Column(bool)
        return columns

    def streamed(self) -> dict[str, Column]:
        return self.tables()

    def pack_resident(
        self, records: Sequence[Views], first: dict[str, int]
    ) -> dict[str, list[np.ndarray]]:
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
            # Ids are stored plus one, so that the initial zeros mean no id.
            arrays[f"ids/{name}"][: len(record.ids[name])] = (
                self._id_numbers[name][record.ids[name]] + 1
            )
        for name in schema.labels.keys() & record.labels.keys():
            classes = self._class_numbers[name][record.labels[name]]
            if schema.labels[name].multi:
                arrays[f"labels/{name}"][classes] = True
            else:
                arrays[f"labels/{name}"][...] = classes[0]
            arrays[f"labelled/{name}"][...] = True

    def gather_resident(
        self, tables: Tables, row: Array, indices: BatchIndices, take: Take
    ) -> ViewsBatch:
        arrays = {
            key: take(tables[key], row).take() if column.features else tables[key][row]
            for key, column in self.tables().items()
        }
        return self.assemble(arrays, indices)

    def assemble(self, arrays: Tables, indices: BatchIndices) -> ViewsBatch:
        schema, example = self.spec.schema, jnp.asarray(indices.example)
        is_real = example >= 0
        vectors, present, labels = {}, {}, {}
        for name, (width, max_count) in schema.views.items():
            present[name] = jnp.arange(max_count) < (arrays[f"count/{name}"] * is_real)[:, None]
            stored = arrays[f"vectors/{name}"].reshape(-1, max_count, width)
            vectors[name] = jnp.where(present[name][..., None], stored, 0)
        labelled = {name: arrays[f"labelled/{name}"] & is_real for name in schema.labels}
        for name, group in schema.labels.items():
            label = arrays[f"labels/{name}"]
            flags = label if group.multi else label[:, None] == jnp.arange(len(group.names))
            labels[name] = flags & labelled[name][:, None]
        ids = {name: arrays[f"ids/{name}"] * is_real[:, None] - 1 for name in schema.ids}
        return ViewsBatch(
            vectors, present, ids, labels, labelled, jnp.asarray(indices.seed), example
        )

    @cached_property
    def _id_numbers(self) -> dict[str, np.ndarray]:
        """The run's row for each row of the source's tables, or -1 for a name that it lacks."""
        ours, theirs = self.spec.schema.tables, self.source.tables
        shared = self.spec.schema.ids.keys() & self.source.ids.keys()
        return {name: renumbered(theirs[name].tolist(), ours[name].tolist()) for name in shared}
