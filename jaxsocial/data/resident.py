"""A dataset held on the device without padding its features. A step gathers its own batch."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.loader import Inputs, Loader, slot_values
from jaxsocial.data.order import Plan
from jaxsocial.data.records import Scene
from jaxsocial.data.store import Dataset
from jaxsocial.graph.rows import Rows
from jaxsocial.progress import progress

PIECE_BYTES = 128 << 20  # of features on the host at a time
CHUNK_BYTES, CHUNK_CLIPS = 16 << 20, 512  # read and laid out together
READERS = 4
PLANS_SENT = 16  # to the device at a time
INVARIANT_CLIPS = 16  # computed at a time


class Tables(NamedTuple):
    first_frame: Int32[Array, " clips"]
    num_frames: Int32[Array, " clips"]
    size: Float32[Array, "clips 2"]
    labels: dict[str, Bool[Array, "clips classes"]]
    labelled: dict[str, Bool[Array, " clips"]]
    rows: Int32[Array, "frames slots"]  # into `box_features`; -1: empty
    boxes: Float32[Array, "frames slots 4"]
    track: Int32[Array, "frames slots"]
    box_features: Float[Array, "boxes features"]
    frame_features: Float[Array, "frames features"]
    invariants: Any = None  # of each clip, where no clip's frames are drawn at random


_NOT_ON_HOST = ("box_features", "frame_features", "invariants")


class ResidentLoader(Loader):
    """Inputs are the plans themselves."""

    scenes: Dataset

    def input_shapes(self, plan: Plan) -> Plan:
        return plan

    def inputs(self, plans: Sequence[Plan], sharding: jax.sharding.Sharding) -> Inputs:
        # Sent in groups: two small copies a step would be a quarter of the host's work.
        for start in range(0, len(plans), PLANS_SENT):
            group = [plans[min(start + i, len(plans) - 1)] for i in range(PLANS_SENT)]
            stacked = Plan(*map(np.stack, zip(*group, strict=True)))
            yield from _unstacked(stacked, sharding)[: len(plans) - start]

    def resident_shapes(self) -> Tables:
        index, schema, slots = self.scenes.index, self.layout.schema, self.layout.slots
        clips, frames, boxes = len(index.frames), int(index.frames.sum()), int(index.boxes.sum())

        def array(dtype: Any, *shape: int) -> Any:
            return jax.ShapeDtypeStruct(shape, dtype)

        tables = Tables(
            first_frame=array(np.int32, clips),
            num_frames=array(np.int32, clips),
            size=array(np.float32, clips, 2),
            labels={name: array(bool, clips, len(g.names)) for name, g in schema.labels.items()},
            labelled={name: array(bool, clips) for name in schema.labels},
            rows=array(np.int32, frames, slots),
            boxes=array(np.float32, frames, slots, 4),
            track=array(np.int32, frames, slots),
            # In the computed type: a CPU would widen all of a bfloat16 table at each gather.
            box_features=array(self.compute_dtype, max(boxes, 1), schema.box_width),
            frame_features=array(self.compute_dtype, frames, schema.frame_width),
        )
        if not self._frames_are_fixed:
            return tables
        return tables._replace(invariants=jax.eval_shape(self._all_invariants, tables))

    def load_resident(self, sharding: jax.sharding.Sharding) -> Tables:
        shapes, index = self.resident_shapes(), self.scenes.index
        small = {key: v for key, v in shapes._asdict().items() if key not in _NOT_ON_HOST}
        host = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), small)
        host["num_frames"][:], host["first_frame"][1:] = index.frames, np.cumsum(index.frames[:-1])
        boxes, frames = (_Upload(s, sharding) for s in (shapes.box_features, shapes.frame_features))
        first_clip = first_box = 0
        with progress("Loading clips", len(self.scenes)) as advance:
            for scenes in self._chunks():
                self._lay_out(host, scenes, first_clip, first_box)
                for scene in scenes:
                    boxes.append(scene.box_features)
                    frames.append(scene.frame_features)
                first_clip += len(scenes)
                first_box += sum(len(scene.boxes) for scene in scenes)
                advance(len(scenes))
        placed = jax.device_put(host, sharding)
        tables = Tables(**placed, box_features=boxes.finish(), frame_features=frames.finish())
        return self.with_invariants(tables, sharding)

    def with_invariants(self, tables: Tables, sharding: jax.sharding.Sharding) -> Tables:
        """Tasks of one layout can share all other tables."""
        if not self._frames_are_fixed:
            return tables
        invariants = jax.jit(self._all_invariants, out_shardings=sharding)(tables)
        return tables._replace(invariants=invariants)

    @property
    def _frames_are_fixed(self) -> bool:
        return bool(self.scenes.index.frames.max() <= self.layout.frames)

    def _chunks(self) -> Iterator[list[Scene]]:
        """All scenes in order, read a bounded way ahead."""
        index, schema = self.scenes.index, self.scenes.schema
        values = index.boxes.astype(np.int64) * schema.box_width
        values += index.frames.astype(np.int64) * schema.frame_width
        sizes = np.maximum(
            values * np.dtype(self.compute_dtype).itemsize, CHUNK_BYTES // CHUNK_CLIPS
        )
        starts = np.flatnonzero(np.diff(np.cumsum(sizes) // CHUNK_BYTES)) + 1

        def read(rows: np.ndarray) -> list[Scene]:
            return [self.scenes[row] for row in rows.tolist()]

        # Small records cost only Python's time, for which threads would merely compete.
        readers = READERS if sizes.mean() > 8 * CHUNK_BYTES // CHUNK_CLIPS else 1
        pending: deque[Future[list[Scene]]] = deque()
        with ThreadPoolExecutor(readers) as pool:
            for rows in np.split(np.arange(len(sizes)), starts):
                pending.append(pool.submit(read, rows))
                if len(pending) >= readers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _lay_out(
        self, host: dict[str, Any], scenes: list[Scene], first_clip: int, first_box: int
    ) -> None:
        """As if the scenes were one long clip: NumPy's cost for each call would exceed the work."""

        def joined(key: str) -> np.ndarray:
            return np.concatenate([getattr(scene, key) for scene in scenes])

        clips = slice(first_clip, first_clip + len(scenes))
        starts, count = host["first_frame"][clips], host["num_frames"][clips].sum()
        frame = joined("frame") + np.repeat(starts - starts[0], self.scenes.index.boxes[clips])
        slots = self.layout.arrange_boxes(count, frame, joined("is_person"), joined("score"))
        frames = slice(starts[0], starts[0] + count)
        host["rows"][frames] = np.where(slots >= 0, first_box + slots, -1)
        host["boxes"][frames] = slot_values(joined("boxes"), slots)
        host["track"][frames] = slot_values(joined("track"), slots, empty=-1)
        host["size"][clips] = [scene.size for scene in scenes]
        truths = [self.layout.labels_of(scene, self.scenes.schema) for scene in scenes]
        for name in self.layout.schema.labels:
            host["labels"][name][clips] = [labels[name] for labels, _ in truths]
            host["labelled"][name][clips] = [labelled[name] for _, labelled in truths]

    def _all_invariants(self, tables: Tables) -> Any:
        clips = len(tables.num_frames)
        example = jnp.arange(clips + -clips % INVARIANT_CLIPS).reshape(-1, INVARIANT_CLIPS) % clips
        plans = Plan(example, jnp.zeros(example.shape, np.uint32))
        values = lax.map(lambda plan: self.invariants(self._gather(tables, plan)), plans)
        return jax.tree.map(lambda value: value.reshape(-1, *value.shape[2:]), values)

    def _gather(self, resident: Tables, inputs: Any) -> SceneBatch:
        real, clip = inputs.example >= 0, jnp.maximum(inputs.example, 0)

        def rows(table: Array, at: Array = clip) -> Array:
            return table.at[at].get(mode="promise_in_bounds")

        chosen = self.frames(jnp.where(real, rows(resident.num_frames), 0), inputs.seed)
        frame = rows(resident.first_frame)[:, None] + jnp.maximum(chosen, 0)
        at = jnp.where(chosen[..., None] >= 0, rows(resident.rows, frame), -1)
        schema = self.layout.schema
        return SceneBatch(
            frame_mask=chosen >= 0,
            mask=at >= 0,
            boxes=rows(resident.boxes, frame),
            track=rows(resident.track, frame),
            size=rows(resident.size),
            box_features=Rows(resident.box_features, at) if schema.box_width else None,
            frame_features=rows(resident.frame_features, frame) if schema.frame_width else None,
            labels=jax.tree.map(rows, resident.labels),
            labelled=jax.tree.map(lambda known: rows(known) & real, resident.labelled),
            seed=inputs.seed,
            invariants=jax.tree.map(rows, resident.invariants),
        )


@partial(jax.jit, static_argnums=1)
def _unstacked(plans: Plan, sharding: jax.sharding.Sharding) -> list[Plan]:
    return lax.with_sharding_constraint(
        [Plan(*plan) for plan in zip(*plans, strict=True)], sharding
    )


class _Upload:
    """Fills a table on the device piece by piece, so that the host never holds all of it."""

    def __init__(self, shape: Any, sharding: jax.sharding.Sharding) -> None:
        self._rows, width = shape.shape
        self._table = jax.jit(
            partial(jnp.zeros, shape.shape, shape.dtype), out_shardings=sharding
        )()
        length = min(PIECE_BYTES // max(width * shape.dtype.itemsize, 1), self._rows)
        self._piece = np.zeros((length, width), shape.dtype)
        self._sent = self._waiting = 0

    def append(self, features: np.ndarray | None) -> None:
        while features is not None and len(features) and self._piece.size:
            count = min(len(features), len(self._piece) - self._waiting)
            self._piece[self._waiting : self._waiting + count] = features[:count]
            self._waiting, features = self._waiting + count, features[count:]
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
