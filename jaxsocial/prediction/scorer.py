"""Records in, answers out, with a program for each of a few sizes of crowd."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxsocial.data.loading.sampler import choose_frames
from jaxsocial.data.records import Record, Scene
from jaxsocial.data.spec import BatchSpec
from jaxsocial.models import model_class
from jaxsocial.models.figures import Example, Figure
from jaxsocial.prediction.answers import answer_of, rows_of, with_overall_scores
from jaxsocial.runs.run import Run
from jaxsocial.training.trained import RecordList, Trained

SMALLEST_CROWD = 4
MAX_PAIRS = 120  # of a frame in one example, which are those of 16 people; more take turns


class Answered(NamedTuple):
    """A record's answer, and all that is needed to draw it."""

    answer: dict[str, Any]
    record: Record
    spec: BatchSpec
    row: dict[str, Any]  # of what was inferred
    source_frames: np.ndarray | None  # of each of the layout's frames; -1: none


class Scorer:
    def __init__(self, run: Run) -> None:
        self.run, schema = run, run.spec.schema
        # Padding a batch costs little, unless a backbone runs on it.
        self.batch_size = 32 if schema.is_views else 1 if schema.image_size else 4
        self._held = RecordList(schema, [])
        self._programs: dict[tuple[int, int], Trained] = {}
        self._trained(run.spec)

    def answers(self, records: Sequence[Record]) -> list[Answered]:
        parts = [(n, part) for n, record in enumerate(records) for part in self._parts(record)]
        layouts, answered = list(map(self._layout, records)), {}
        for spec, alike in itertools.groupby(parts, lambda part: layouts[part[0]]):
            while batch := list(itertools.islice(alike, self.batch_size)):
                self._held.records = [part for _, part in batch]
                inferred = self._trained(spec).infer(np.arange(len(batch)), explain=True)
                for (n, _), row in zip(batch, rows_of(inferred), strict=True):
                    frames, record = None, records[n]
                    if isinstance(record, Scene):
                        chosen = self._chosen_frames(record)
                        frames = np.where(chosen >= 0, record.source_frames[chosen], -1)
                        if not spec.shows_tracks:  # they still say who is who
                            row["track"] = _tracks_in_slots(record, spec)[chosen]
                    answer = answer_of(row, spec, frames)
                    if n not in answered:
                        answered[n] = Answered(answer, record, spec, row, frames)
                    else:
                        _add_pairs(answered[n], answer["pairs"])
        return list(answered.values())

    def explain(self, answered: Answered) -> Sequence[Figure]:
        row, config = answered.row, self.run.config.model
        buffers: Any = self._trained(answered.spec).constants.buffers
        example = Example(row["outputs"], answered.record, buffers, row["mask"], row["pairs"])
        return model_class(config).explain(config, answered.spec, example)

    def _trained(self, spec: BatchSpec) -> Trained:
        if (size := (spec.people, spec.pairs)) not in self._programs:
            self._programs[size] = Trained(self.run, self._held, self.batch_size, spec)
        return self._programs[size]

    def _layout(self, record: Record) -> BatchSpec:
        spec = self.run.spec
        if not isinstance(record, Scene):
            return spec
        people = int(np.bincount(record.frame[record.is_person], minlength=1).max())
        pairs = int(np.bincount(record.frame[record.pairs[:, 0]], minlength=1).max())
        if spec.widened(people, min(pairs, MAX_PAIRS)) == spec:
            return spec
        crowd = max(1 << (people - 1).bit_length(), SMALLEST_CROWD)
        return spec.widened(crowd, min(crowd * (crowd - 1) // 2, MAX_PAIRS))

    def _parts(self, record: Record) -> Iterator[Record]:
        """The record, as often as its pairs need. All frames of a pair stay in one part."""
        if not isinstance(record, Scene) or len(record.pairs) <= MAX_PAIRS:
            yield record
            return
        track = record.track
        who = np.where(track >= 0, track, track.max() + 1 + np.arange(len(track)))
        number = np.unique(np.sort(who[record.pairs]), axis=0, return_inverse=True)[1].ravel()
        turn = number // MAX_PAIRS
        for own in turn == np.arange(turn.max() + 1)[:, None]:
            features = None if record.pair_features is None else record.pair_features[own]
            yield replace(record, pairs=record.pairs[own], pair_features=features)

    def _chosen_frames(self, scene: Scene) -> Int32[np.ndarray, " frames"]:
        """Returns the scene's frame for each of the layout's, or -1."""
        stored, resample = np.array(scene.num_frames), self.run.config.data.short_clips != "mask"
        return choose_frames(stored, np.zeros((), "u4"), self.run.spec.frames, resample=resample)


def _tracks_in_slots(scene: Scene, spec: BatchSpec) -> Int32[np.ndarray, "frames slots"]:
    slots = spec.arrange(scene.num_frames, scene.frame, scene.is_person, scene.score)
    return np.append(scene.track, -1)[slots]


def _add_pairs(answered: Answered, pairs: list[dict[str, Any]]) -> None:
    answer = answered.answer
    answer["pairs"] = sorted([*answer["pairs"], *pairs], key=lambda pair: pair["people"])
    answer |= with_overall_scores(answer, answered.spec.schema)
