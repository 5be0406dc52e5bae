"""Scenes as arrays: boxes and pairs in slots, frame by frame, and features without padding."""

import io
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsocial.core.rows import Rows
from jaxsocial.data.augment import augmented
from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.loading.collate import RECORDS, Collator, Column, Tables, Take
from jaxsocial.data.loading.sampler import BatchIndices, choose_frames
from jaxsocial.data.records import Index, Scene

FRAMES, BOXES, PAIRS = "frames", "boxes", "pairs"
_ROWS = {"box_features": "box_rows", "pair_features": "pair_rows"}  # which fills each slot, or -1


class SceneCollator(Collator):
    def counts(self, index: Index) -> dict[str, np.ndarray]:
        counts = {FRAMES: index.frames, BOXES: index.boxes, PAIRS: index.pairs}
        return {RECORDS: np.ones_like(index.frames), **counts}

    def varies(self, index: Index) -> bool:
        return bool(index.frames.max() > self.spec.frames)

    def augmented(self, batch: SceneBatch) -> SceneBatch:
        return augmented(batch, self.config, self.spec.schema.labels)

    def tables(self) -> dict[str, Column]:
        # In the computed type: a CPU would widen all of a bfloat16 table at each gather.
        return {"first_frame": Column(np.int32), **self._columns(self.compute_dtype)}

    def streamed(self) -> dict[str, Column]:
        """Each example brings its own tables, in the narrower type: the fewest bytes to move."""
        spec, types = self.spec, (self.source.feature_dtype, self.compute_dtype)
        rows = {FRAMES: 1, BOXES: spec.slots, PAIRS: spec.pairs}
        columns = self._columns(min(map(np.dtype, types), key=lambda dtype: dtype.itemsize))
        if size := spec.schema.image_size:
            columns["images"] = Column(np.uint8, (size[1], size[0], 3), FRAMES, features=True)
        return {
            key: replace(c, shape=(spec.frames * rows[c.axis], *c.shape)) if c.axis in rows else c
            for key, c in columns.items()
        }

    def pack(self, records: Sequence[Scene], first: dict[str, int]) -> dict[str, list[np.ndarray]]:
        laid = self._lay_out(records)
        laid["first_frame"] = first[FRAMES] + laid["num_frames"].cumsum() - laid["num_frames"]
        for rows, axis in (("box_rows", BOXES), ("pair_rows", PAIRS)):
            if rows in laid:
                laid[rows] = np.where(laid[rows] >= 0, first[axis] + laid[rows], -1)
        return {
            key: [getattr(scene, key) for scene in records] if column.features else [laid[key]]
            for key, column in self._tables.items()
        }

    def gather(self, tables: Tables, row: Array, plan: BatchIndices, take: Take) -> SceneBatch:
        def rows(key: str, at: Array) -> Array:
            return tables[key].at[at].get(mode="promise_in_bounds")

        chosen = self._frames(rows("num_frames", row) * (plan.example >= 0), plan.seed)
        frame = rows("first_frame", row)[:, None] + jnp.maximum(chosen, 0)
        arrays: Tables = {
            key: rows(key, frame if column.axis == FRAMES else row)
            for key, column in self._tables.items()
            if not column.features
        }
        for key in _ROWS.keys() & tables.keys():
            at = jnp.where(chosen[..., None] >= 0, arrays[_ROWS[key]], -1)
            arrays[key] = take(tables[key], at)
        if "frame_features" in tables:
            table, at = take(tables["frame_features"], frame)
            arrays["frame_features"] = table.at[at].get(mode="promise_in_bounds")
        return self._batch(arrays, chosen >= 0, plan)

    def fill(self, arrays: Tables, record: Scene, seed: np.ndarray) -> None:
        frames = self._frames(np.array(record.num_frames), seed)
        frames = frames[frames >= 0]
        for key, values in self._lay_out([record]).items():
            if self._tables[key].axis == FRAMES:
                arrays[key][: len(frames)] = values[frames]
            else:
                arrays[key][...] = values[0]
        for key in _ROWS.keys() & arrays.keys():
            at = arrays[_ROWS[key]][: len(frames)]
            filled = at >= 0
            _take(getattr(record, key), at[filled], arrays[key])
            at[filled] = np.arange(filled.sum())
        if "frame_features" in arrays:
            _take(record.frame_features, frames, arrays["frame_features"])
        if "images" in arrays:
            from PIL import Image

            for place, frame in enumerate(frames):
                arrays["images"][place] = Image.open(io.BytesIO(record.images[frame])).convert(
                    "RGB"
                )

    def assemble(self, arrays: Tables, plan: BatchIndices) -> SceneBatch:
        arrays, frame_mask = dict(arrays), self._frames(arrays["num_frames"], plan.seed) >= 0
        for key in _ROWS.keys() & arrays.keys():
            tables, at = arrays[key].astype(self.compute_dtype), arrays[_ROWS[key]]
            first = jnp.arange(len(at))[:, None, None] * tables.shape[1]
            at = jnp.where(frame_mask[..., None] & (at >= 0), first + at, -1)
            arrays[key] = Rows(tables.reshape(-1, tables.shape[-1]), at)
        if "frame_features" in arrays:
            arrays["frame_features"] = arrays["frame_features"].astype(self.compute_dtype)
        return self._batch(arrays, frame_mask, plan)

    def _batch(self, arrays: Tables, frame_mask: Array, plan: BatchIndices) -> SceneBatch:
        shown, labels, labelled = frame_mask[..., None], {}, {}
        for name, group in self.spec.schema.labels.items():
            own = arrays[f"labels/{name}"]
            if group.level == "clip":
                labels[name] = own
                labelled[name] = arrays[f"labelled/{name}"] & (plan.example >= 0)
            else:
                labels[name] = own[..., None] == jnp.arange(len(group.names))
                labelled[name] = shown & (own >= 0)
        return SceneBatch(
            frame_mask=frame_mask,
            mask=shown & (arrays["box_rows"] >= 0),
            labels=labels,
            labelled=labelled,
            pairs=jnp.where(shown[..., None], arrays["pairs"], -1) if self.spec.pairs else None,
            seed=jnp.asarray(plan.seed),
            example=jnp.asarray(plan.example),
            **{key: arrays[key] for key in ("boxes", "track", "size")},
            **{key: arrays.get(key) for key in (*_ROWS, "frame_features", "images")},  # type: ignore[arg-type]
        )

    def _columns(self, dtype: Any) -> dict[str, Column]:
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

    def _lay_out(self, scenes: Sequence[Scene]) -> dict[str, np.ndarray]:
        """As if the scenes were one long clip: NumPy's cost for each call would exceed the work."""

        def joined(key: str) -> np.ndarray:
            return np.concatenate([getattr(scene, key) for scene in scenes])

        frames, boxes, pairs = np.array(
            [(scene.num_frames, len(scene.frame), len(scene.pairs)) for scene in scenes]
        ).T
        frame = joined("frame") + np.repeat(frames.cumsum() - frames, boxes)
        slots = self.spec.arrange(frames.sum(), frame, joined("is_person"), joined("score"))
        laid = {
            "num_frames": frames,
            "size": np.array([self.spec.size_of(scene) for scene in scenes]),
            "box_rows": slots,
            "boxes": _in_slots(joined("boxes"), slots, 0),
            "track": _in_slots(joined("track"), slots, -1),
        }
        if not self.spec.shows_tracks:
            laid["track"][:] = -1
        if self.spec.pairs:
            both = joined("pairs") + np.repeat(boxes.cumsum() - boxes, pairs)[:, None]
            own_frame, slot_of = frame[both[:, 0]], np.full(len(frame), -1)
            slot_of[slots[slots >= 0]] = np.nonzero(slots >= 0)[1]
            laid["pair_rows"] = np.full((len(slots), self.spec.pairs), -1)
            place = np.arange(len(both)) - np.searchsorted(own_frame, own_frame)
            laid["pair_rows"][own_frame, place] = np.arange(len(both))
            laid["pairs"] = _in_slots(slot_of[both], laid["pair_rows"], -1)
        for name, group in self.spec.schema.labels.items():
            numbers, given = self._classes[name], [scene.labels.get(name) for scene in scenes]
            if group.level == "clip":
                known = laid[f"labelled/{name}"] = np.array([own is not None for own in given])
                hot = laid[f"labels/{name}"] = np.zeros((len(scenes), len(group.names)), bool)
                if known.any():
                    hot[np.ix_(known, numbers[:-1])] = [own for own in given if own is not None]
            else:
                counts, at = (
                    (boxes, slots) if group.level == "person" else (pairs, laid["pair_rows"])
                )
                filled = zip(given, counts, strict=True)
                classes = np.concatenate([np.full(n, -1) if c is None else c for c, n in filled])
                laid[f"labels/{name}"] = _in_slots(numbers[classes], at, -1)
        return laid

    def _frames(self, stored: Any, seed: Any) -> Any:
        resample = self.config.short_clips == "resample"
        return choose_frames(stored, seed, self.spec.frames, resample=resample)

    @cached_property
    def _tables(self) -> dict[str, Column]:
        return self.tables()

    @cached_property
    def _classes(self) -> dict[str, np.ndarray]:
        return self.spec.class_numbers(self.source)


def _in_slots(values: np.ndarray, slots: np.ndarray, empty: int) -> np.ndarray:
    return np.concatenate([values, np.full((1, *values.shape[1:]), empty, values.dtype)])[slots]


def _take(features: Any, rows: np.ndarray, out: np.ndarray) -> None:
    """Copies `rows` to the top of `out`: where the types agree, in one pass and without the GIL."""
    if features.dtype == out.dtype:
        np.take(features.view("u2"), rows, axis=0, out=out[: len(rows)].view("u2"), mode="clip")
    else:
        out[: len(rows)] = features[rows]
