"""Scores records, with a compiled program for each of a few sizes of crowd."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int32

from jaxsocial.core.backend import CPU_OPTIONS, Backend
from jaxsocial.data.loading.collate import Tables
from jaxsocial.data.loading.sampler import BatchIndices, choose_frames
from jaxsocial.data.records import Record, Scene, Schema
from jaxsocial.data.spec import BatchSpec
from jaxsocial.models.base import Context, Params
from jaxsocial.models.figures import Example, Figure
from jaxsocial.prediction.answers import Json, answer_of, rows_of, with_overall_scores
from jaxsocial.prediction.batching import RecordBatcher
from jaxsocial.runtime.caches import cache_compilations

if TYPE_CHECKING:
    from jaxsocial.prediction.model import BoundModel

SMALLEST_CROWD = 4
MAX_PAIRS = 120  # of a frame in one example, which are those of 16 people; more take turns
_POSITIONS = ("frame_mask", "mask", "boxes", "track", "pairs")  # fields of a batch


class Scored(NamedTuple):
    """A record's answer, and all that is needed to draw it."""

    answer: Json
    record: Record
    spec: BatchSpec
    row: dict[str, Any]  # the example's scores, outputs and `_POSITIONS`
    source_frames: np.ndarray | None  # of each of the batch's frames; -1: none


class Scorer:
    """Answers for records. It compiles once for each size of batch, whatever the weights."""

    def __init__(self, model: "BoundModel") -> None:
        self.model, schema = model, model.spec.schema
        # Padding a batch costs little, unless a backbone runs on it.
        self.batch_size = 32 if schema.is_views else 1 if schema.image_size else 4
        self._programs: dict[tuple[int, int, bool], Callable[..., Any]] = {}
        self._batchers: dict[tuple[int, int], RecordBatcher] = {}

    def answers(
        self, params: Params, records: Sequence[Record], source: Schema | None = None
    ) -> list[Scored]:
        """Returns an answer for each record. `source` is their dataset's schema, if any."""
        parts = [(n, part) for n, record in enumerate(records) for part in _split_pairs(record)]
        specs = [self._spec_for(record) for record in records]
        scored: dict[int, Scored] = {}
        for spec, alike in itertools.groupby(parts, lambda part: specs[part[0]]):
            while batch := list(itertools.islice(alike, self.batch_size)):
                rows = self._infer(params, spec, [part for _, part in batch], source)
                for (n, _), row in zip(batch, rows, strict=True):
                    part = self._scored(records[n], spec, row)
                    if n in scored:
                        _add_pairs(scored[n], part.answer["pairs"])
                    else:
                        scored[n] = part
        return list(scored.values())

    def explain(self, scored: Scored) -> Sequence[Figure]:
        """Returns the figures with which the model explains an answer."""
        row, model = scored.row, self.model
        example = Example(row["outputs"], scored.record, model.buffers, row["mask"], row["pairs"])
        return model.module.explain(model.config.model, scored.spec, example)

    @cache_compilations()
    def _infer(
        self, params: Params, spec: BatchSpec, records: Sequence[Record], source: Schema | None
    ) -> list[dict[str, Any]]:
        backend, example = self.model.backend, np.arange(self.batch_size, dtype=np.int32)
        example[len(records) :] = -1
        indices = BatchIndices(example, np.zeros(self.batch_size, np.uint32))
        arrays = self._batcher(spec, source).pad(records, indices)
        arguments = params, self._fitted, arrays, indices
        rows = rows_of(jax.device_get(self._program(spec, backend)(*arguments)))[: len(records)]
        scores = jax.tree.leaves([row["scores"] for row in rows])
        if backend.kernels and any(np.isnan(x).any() for x in scores):
            # The LSTM's kernel gives NaN if it times out.
            plain = self._program(spec, replace(backend, kernels=False))
            return rows_of(jax.device_get(plain(*arguments)))[: len(records)]
        return rows

    @cached_property
    def _fitted(self) -> Any:
        """The statistics and buffers, on the device."""
        return jax.device_put((self.model.stats, self.model.buffers))

    def _batcher(self, spec: BatchSpec, source: Schema | None) -> RecordBatcher:
        """Returns the last one again if it can, since matching a catalogue's names takes long."""
        key = spec.people, spec.pairs
        if key not in self._batchers or self._batchers[key].source is not source:
            self._batchers[key] = RecordBatcher(
                spec, self.model.config.data, self.model.backend.dtype, source
            )
        return self._batchers[key]

    def _program(self, spec: BatchSpec, backend: Backend) -> Callable[..., Any]:
        if (key := (spec.people, spec.pairs, backend.kernels)) in self._programs:
            return self._programs[key]
        module = self.model.module_for(spec, backend)
        batcher = RecordBatcher(spec, self.model.config.data, backend.dtype)

        def infer(params: Params, fitted: Any, arrays: Tables, indices: BatchIndices) -> Json:
            batch = batcher.assemble(arrays, indices)
            stats, buffers = fitted
            outputs = module.forward(params, batch, Context(stats, buffers, deterministic=True))
            positions = {name: getattr(batch, name, None) for name in _POSITIONS}
            return {"scores": outputs["scores"], "outputs": outputs, **positions}

        options = CPU_OPTIONS if backend.platform == "cpu" else None
        self._programs[key] = jax.jit(infer, compiler_options=options)
        return self._programs[key]

    def _spec_for(self, record: Record) -> BatchSpec:
        """Returns the model's spec, widened to a power of two if the record has a larger crowd."""
        spec = self.model.spec
        if not isinstance(record, Scene):
            return spec
        people = int(np.bincount(record.frame[record.is_person], minlength=1).max())
        pairs = int(np.bincount(record.frame[record.pairs[:, 0]], minlength=1).max())
        if spec.widened(people, min(pairs, MAX_PAIRS)) == spec:
            return spec
        crowd = max(1 << (people - 1).bit_length(), SMALLEST_CROWD)
        return spec.widened(crowd, min(crowd * (crowd - 1) // 2, MAX_PAIRS))

    def _scored(self, record: Record, spec: BatchSpec, row: dict[str, Any]) -> Scored:
        source_frames = None
        if isinstance(record, Scene):
            resample = self.model.config.data.short_clips == "resample"
            stored, seed = np.array(record.num_frames), np.zeros((), np.uint32)
            frames = choose_frames(stored, seed, spec.frames, resample=resample)
            source_frames = np.where(frames >= 0, record.source_frames[frames], -1)
            if not spec.shows_tracks:  # they still say who is who
                row["track"] = _tracks_in_slots(record, spec)[frames]
        return Scored(answer_of(row, spec, source_frames), record, spec, row, source_frames)


def _split_pairs(record: Record) -> Iterator[Record]:
    """Yields copies of the record that share out its pairs. A pair's frames stay together."""
    if not isinstance(record, Scene) or len(record.pairs) <= MAX_PAIRS:
        yield record
        return
    track = record.track
    person = np.where(track >= 0, track, track.max() + 1 + np.arange(len(track)))
    pair = np.unique(np.sort(person[record.pairs]), axis=0, return_inverse=True)[1].ravel()
    for part in range(pair.max() // MAX_PAIRS + 1):
        chosen = pair // MAX_PAIRS == part
        features = None if record.pair_features is None else record.pair_features[chosen]
        yield replace(record, pairs=record.pairs[chosen], pair_features=features)


def _tracks_in_slots(scene: Scene, spec: BatchSpec) -> Int32[np.ndarray, "frames slots"]:
    slots = spec.arrange(scene.num_frames, scene.frame, scene.is_person, scene.score)
    return np.append(scene.track, -1)[slots]


def _add_pairs(scored: Scored, pairs: list[Json]) -> None:
    answer = scored.answer
    answer["pairs"] = sorted([*answer["pairs"], *pairs], key=lambda pair: pair["people"])
    answer |= with_overall_scores(answer, scored.spec.schema)
