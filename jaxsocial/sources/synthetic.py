"""Synthetic scenes whose labels depend on who meets whom, or what, for a few frames.

Each box has a kind, which its noisy features show. A class is a meeting of one *actor* (a kind
of person) with one *partner* (a kind of object or person) in the same frames. Every actor and
partner appears once in every clip, so only their timing tells the classes apart. All other boxes
are bystanders, and positions and frame features are noise.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jaxsocial.config.fields import apply, setting
from jaxsocial.data.records import FEATURE_DTYPES, LabelGroup, Scene, Schema
from jaxsocial.data.store import Entry, codec
from jaxsocial.errors import UserError
from jaxsocial.sources.common.listing import HELD_OUT_FRACTION, Contents

GROUP = "meeting"
SIZE = (640, 360)
NOISE = 0.3  # beside a kind's own features, which have unit variance
_BYSTANDER, _PROP, _FIRST_ACTOR = 0, 1, 2  # kinds; the partners follow the actors


@dataclass(frozen=True)
class SyntheticOptions:
    """The keys of `prepare synthetic`."""

    clips: int = setting(2000, low=1, high=10_000_000)
    frames: int = setting(16, low=1, high=codec.MAX_FRAMES)
    people: int = setting(3, low=1, high=1000)
    objects: int = setting(3, low=0, high=1000)
    box_features: int = setting(32, low=0, high=65_536)
    frame_features: int = setting(16, low=0, high=65_536)
    fill: float = setting(0.8, low=0, high=1)  # the fraction of slots that hold a box
    labels: int = setting(4, low=2, high=1024)
    multi_label: bool = False
    groups: int = setting(0, low=0)  # groups of clips, for folds
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    seed: int = setting(0, low=0)


def read(source: None, values: Mapping[str, Any]) -> Contents:
    """Returns the synthetic clips that the keys `values` describe."""
    clips = Synthetic(apply(SyntheticOptions(), values))
    return Contents(clips.schema, [f"clip{n}" for n in range(len(clips))], clips.entries)


class Synthetic:
    """A sequence of synthetic clips, each of which depends only on the options and its index."""

    def __init__(self, options: SyntheticOptions) -> None:
        if options.people + options.objects < 2:
            raise UserError("A meeting needs two boxes in a frame: raise 'people' or 'objects'.")
        if options.groups > options.clips:
            raise UserError(f"'groups' must be at most the {options.clips} clips.")
        self.options = options
        self._actors = math.isqrt(options.labels)
        partners = math.ceil(options.labels / self._actors)
        # Actors take the first person's slot. Partners take the first object's and the second
        # person's in turn, as far as those exist.
        slots = []
        if options.objects > 0:
            slots.append(options.people)
        if options.people > 1:
            slots.append(1)
        self._slots = np.array(
            [0] * self._actors + [slots[p % len(slots)] for p in range(partners)]
        )
        # A class is a pair of indices into `_slots`.
        self._pairs = [(c // partners, self._actors + c % partners) for c in range(options.labels)]
        cast = [
            f"{'person' if s < options.people else 'object'}{i}" for i, s in enumerate(self._slots)
        ]
        names = tuple(f"{cast[actor]}+{cast[partner]}" for actor, partner in self._pairs)
        self.schema = Schema(
            labels={GROUP: LabelGroup(names, options.multi_label)},
            box_width=options.box_features,
            frame_width=options.frame_features,
            feature_dtype=options.dtype,
        )
        max_boxes = options.frames * (options.people + options.objects)
        codec.check_size("synthetic", options.frames, max_boxes, self.schema)
        rng = np.random.default_rng([options.seed, 0])
        kinds = rng.standard_normal((_FIRST_ACTOR + len(cast), options.box_features), np.float32)
        self._box_feature_bank = self._feature_bank(rng, kinds, NOISE)
        self._frame_feature_bank = self._feature_bank(
            rng, np.zeros((1, options.frame_features), np.float32), 1
        )

    def __len__(self) -> int:
        return self.options.clips

    def __iter__(self) -> Iterator[Entry]:
        return self.entries(range(len(self)))

    def entries(self, clips: Sequence[int]) -> Iterator[Entry]:
        """Yields the clips with these indices. The last clips, or groups, are held out."""
        groups = self.options.groups
        units = groups or len(self)
        held_out = max(round(HELD_OUT_FRACTION * units), 1) if units >= 3 else 0
        for clip in clips:
            unit = clip % units
            split = "validation" if unit >= units - 2 * held_out else "train"
            split = "test" if unit >= units - held_out else split
            yield Entry(f"clip{clip}", split, str(unit) if groups else "", self._scene(clip))

    def _feature_bank(
        self, rng: np.random.Generator, kinds: np.ndarray, noise: float
    ) -> np.ndarray:
        """Returns noisy copies of each kind. Fresh noise would be most of a clip's cost."""
        copies = int(np.clip(2**22 // max(kinds.size, 1), 16, 16_384))
        samples = rng.standard_normal((len(kinds), copies, kinds.shape[1]), np.float32)
        return (kinds[:, None] + noise * samples).astype(FEATURE_DTYPES[self.options.dtype])

    def _scene(self, clip: int) -> Scene:
        options = self.options
        rng = np.random.default_rng([options.seed, 1, clip])
        windows = self._time_windows(rng)
        frame, slot = np.nonzero(self._filled(rng, windows))
        classes = self._classes(rng, clip, max_classes=len(windows))
        meetings = [self._pairs[c] for c in classes]
        met = {member for pair in meetings for member in pair}
        order = rng.permutation(len(self._slots)).tolist()
        decoys = [(member,) for member in order if member not in met]

        kinds = np.full((options.frames, options.people + options.objects), _PROP, np.int32)
        kinds[:, : options.people] = _BYSTANDER
        # A clip with too few frames leaves out the last decoys.
        for window, members in zip(windows, [*meetings, *decoys], strict=False):
            for member in members:
                kinds[window, self._slots[member]] = _FIRST_ACTOR + member
        kind, is_person = kinds[frame, slot], slot < options.people
        return Scene(
            size=SIZE,
            source_frames=np.arange(options.frames, dtype=np.int32),
            frame=frame.astype(np.int32),
            boxes=_drifting_boxes(rng, *kinds.shape)[frame, slot],
            is_person=is_person,
            category=kind,
            track=np.where(is_person, slot, -1).astype(np.int32),
            score=np.ones(len(frame), np.float32),
            box_features=_pick(rng, self._box_feature_bank, kind),
            frame_features=_pick(rng, self._frame_feature_bank, np.zeros(options.frames, int)),
            labels={GROUP: np.bincount(classes, minlength=options.labels) > 0},
        )

    def _time_windows(self, rng: np.random.Generator) -> np.ndarray:
        """Returns frames as [windows, duration], shuffled, and a frame apart if that fits."""
        frames = self.options.frames
        count = min(len(self._slots), frames)
        span = frames // count
        duration = max(min(span - 1, max(3, frames // 16)), 1)
        starts = span * rng.permutation(count) + rng.integers(max(span - duration, 1), size=count)
        offset = rng.integers(frames - starts.max() - duration + 1)
        return offset + starts[:, None] + np.arange(duration)

    def _filled(self, rng: np.random.Generator, windows: np.ndarray) -> np.ndarray:
        """Returns which [frames, slots] hold a box. That is drawn before the labels are."""
        rank = rng.random((self.options.frames, self.options.people + self.options.objects))
        rank[windows.reshape(-1, 1), self._slots] = -1
        filled = np.zeros(rank.shape, bool)
        for part in (np.s_[:, : self.options.people], np.s_[:, self.options.people :]):
            if count := round(self.options.fill * rank[part].size):
                filled[part] = rank[part] <= np.sort(rank[part], axis=None)[count - 1]
        return filled | (rank < 0)

    def _classes(self, rng: np.random.Generator, clip: int, max_classes: int) -> list[int]:
        """Draws a clip's classes. The first cycles within a group; no two share a member."""
        classes = [clip // max(self.options.groups, 1) % self.options.labels]
        if self.options.multi_label:
            wanted = min(int(rng.integers(1, self._actors + 1)), max_classes)
            for other in rng.permutation(self.options.labels).tolist():
                busy = {member for c in classes for member in self._pairs[c]}
                if len(classes) < wanted and busy.isdisjoint(self._pairs[other]):
                    classes.append(other)
        return classes


def _pick(rng: np.random.Generator, bank: np.ndarray, kind: np.ndarray) -> np.ndarray | None:
    _, copies, width = bank.shape
    rows = kind * copies + rng.integers(copies, size=len(kind))
    return bank.reshape(-1, width).take(rows, axis=0) if width else None


def _drifting_boxes(rng: np.random.Generator, frames: int, slots: int) -> np.ndarray:
    """Returns boxes as [frames, slots, 4], each of which moves in a straight line."""
    start, end = rng.uniform(0.2, 0.8, (2, slots, 2))
    centre = start + np.linspace(0, 1, frames)[:, None, None] * (end - start)
    half = rng.uniform(0.05, 0.2, (slots, 2))
    return (np.concatenate([centre - half, centre + half], -1) * (SIZE * 2)).astype(np.float32)
