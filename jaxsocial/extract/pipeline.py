"""Clips in, scenes out: threads decode while the device detects and embeds."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsocial.backbones.pretrained import load_detector
from jaxsocial.backbones.weights import pinned
from jaxsocial.config.fields import apply
from jaxsocial.core.backend import CPU_OPTIONS, default_dtype
from jaxsocial.data.records import LabelGroup, Scene, Schema
from jaxsocial.errors import UserError
from jaxsocial.extract import detect, slots
from jaxsocial.extract.clips import Shot, Source, clip_of, name_of, read_spans
from jaxsocial.extract.config import ExtractionConfig, extraction_config
from jaxsocial.extract.decode import Clip, frame_times
from jaxsocial.extract.detect import Networks, Seen
from jaxsocial.extract.given import Boxed, with_all_pairs
from jaxsocial.extract.prefetch import Attempt, Pass, decode_ahead, run_ahead
from jaxsocial.extract.sampling import sliding_spans
from jaxsocial.extract.tracks import Identities

_BATCH_PIXELS = 64 * 480**2  # on an accelerator


class Segment(NamedTuple):
    start: float  # in seconds
    end: float
    scene: Scene


class Extractor:
    """Loads the networks of `config` once, for any number of clips: the detector when needed."""

    def __init__(self, config: ExtractionConfig) -> None:
        self.config = config
        on_cpu = jax.default_backend() == "cpu"
        self._dtype = default_dtype(jax.local_devices()[0])
        self._jit = functools.partial(jax.jit, compiler_options=CPU_OPTIONS if on_cpu else None)
        # The batch follows from the config alone, so a frame meets the same program in any company.
        self.batch_size = 1 if on_cpu else min(_BATCH_PIXELS // config.frame_size**2, 128)
        self._backbones = backbone, box_backbone = detect.load_backbones(config, self._dtype)
        self.frame_width = backbone.module.width if backbone else 0
        self.box_width = backbone.module.map_width * config.bands if backbone else 0
        if box_backbone:
            self.box_width = box_backbone.module.width
        # The detector's boxes are embedded in its own pass, unless the host must add to them first.
        self._is_fused = not (config.pairs or config.context)
        self._keeps_images = config.keep_frames

    @classmethod
    def for_dataset(cls, config: ExtractionConfig, detects: bool) -> "Extractor":
        """Returns an extractor whose schema names the hub revision of each network that it runs.

        `detects` says whether the clips come without boxes.
        """
        keys = ["backbone", "box_backbone"] if config.pixels else []
        keys += ["detector"] if detects or config.context else []
        names = {key: pinned(name) for key in keys if (name := getattr(config, key))}
        return cls(apply(config, names))

    @classmethod
    def for_schema(cls, schema: Schema) -> "Extractor":
        """Gives the scenes that a run with this schema reads, and loads no network in vain."""
        if schema.extraction is None:
            raise UserError(
                "The run was trained on features that jaxsocial did not extract, so it cannot read "
                "videos. Give it an .npz file of the same features."
            )
        needs = {"pixels": bool(schema.box_width), "pairs": bool(schema.groups("pair"))}
        extractor = cls(extraction_config(schema.extraction | needs))
        # Frames are still decoded as for the dataset, so that the same clip gives the same scene.
        extractor._keeps_images = bool(schema.image_size)
        return extractor

    def schema(self, labels: dict[str, LabelGroup]) -> Schema:
        config = self.config
        return Schema(
            labels,
            self.box_width,
            self.frame_width,
            "bfloat16",
            config.to_json(),
            pair_width=self.box_width * config.pairs,
            image_size=config.kept_size,
        )

    def scenes(self, clips: Iterable[Source]) -> Iterator[Scene]:
        """A scene for each clip, in order and without labels. Reads a bounded way ahead."""
        return map(_unless_failed, self.attempts(clips))

    def attempts(self, clips: Iterable[Source]) -> Iterator[Scene | UserError]:
        """As `scenes`, with its error in the place of a clip that cannot be read."""
        return self._through_networks(decode_ahead(clips, self.config))

    def segments(self, clip: Clip | Boxed, length: float, stride: float) -> Iterator[Segment]:
        """Yields a scene of `length` seconds every `stride`, in one pass over the video.

        The last ends where the clip does. A person has the same track in all of them.
        """
        first, seconds = frame_times(clip_of(clip, self.config))
        times, spans = sliding_spans(first, seconds, length, stride)
        last_given = int(clip.boxes.track.max(initial=-1)) if isinstance(clip, Boxed) else -1
        shots = read_spans(clip, spans, self.config, times)
        scenes = self._through_networks(shots, Identities(last_given + 1))
        for (start, end), scene in zip(times, scenes, strict=True):
            yield Segment(start, end, _unless_failed(scene))

    @functools.cached_property
    def networks(self) -> Networks:
        backbones = self._backbones if self._is_fused else (None, None)
        return Networks(load_detector(self.config.detector, self._dtype), *backbones)

    def look(self, pixels: Any) -> Seen:
        return self._programs["look"](self.networks, pixels, config=self.config)

    @functools.cached_property
    def _programs(self) -> dict[str, Any]:
        functions = detect.look, detect.embed_frames, detect.embed_boxes
        programs = {f.__name__: self._jit(f, static_argnames="config") for f in functions}
        return programs | {"colours": self._jit(detect.colours_of)}

    def _through_networks(
        self, shots: Iterable[Attempt], identities: Identities | None = None
    ) -> Iterator[Scene | UserError]:
        detected = functools.partial(self._detected, identities)
        needs_tracks = functools.partial(_needs_tracks, identities)
        tracked = functools.partial(_tracked, identities)
        for step in (
            Pass(self._needs_detector, _frames, self.look, detected, self._is_fused),
            Pass(needs_tracks, _frames_and_untracked, self._programs["colours"], tracked),
            Pass(self._needs_features, _frames_and_regions, self._embed, self._described, True),
        ):
            shots = run_ahead(shots, step, self.batch_size)
        for shot in shots:
            if isinstance(shot, UserError):
                yield shot
            else:
                scene = shot.selection.apply(shot.scene) if shot.selection else shot.scene
                yield scene if self._keeps_images else replace(scene, images=())

    def _needs_detector(self, shot: Shot) -> bool:
        return isinstance(shot.source, Clip) or self.config.context > 0

    def _needs_features(self, shot: Shot) -> bool:
        return self.config.pixels and shot.scene.box_features is None

    def _detected(self, identities: Identities | None, shot: Shot, seen: Seen) -> Scene:
        if not isinstance(shot.source, Clip):
            proposals = slots.build_scene(shot.scene, seen)
            return slots.with_proposals(shot.scene, proposals, self.config.context)
        found = slots.build_scene(shot.scene, seen, identities)
        found = replace(found, images=shot.scene.images, seconds=shot.scene.seconds)
        return with_all_pairs(name_of(shot.source), found) if self.config.pairs else found

    def _described(self, shot: Shot, features: tuple[np.ndarray, np.ndarray]) -> Scene:
        return slots.with_features(shot.scene, *features, self.config.pairs)

    def _embed(self, pixels: np.ndarray, boxes: np.ndarray, filled: np.ndarray) -> Any:
        """Two programs, so that a new number of boxes does not compile the backbone again."""
        (backbone, box_backbone), config = self._backbones, self.config
        images = jax.device_put(pixels)
        maps, frames = self._programs["embed_frames"](backbone, images, config=config)
        embed = self._programs["embed_boxes"]
        return embed(box_backbone, images, maps, boxes, filled, config=config), frames


def _unless_failed(attempt: Scene | UserError) -> Scene:
    if isinstance(attempt, UserError):
        raise attempt
    return attempt


def _frames(shot: Shot) -> list[tuple[np.ndarray]]:
    return list(zip(shot.pixels))


def _needs_tracks(identities: Identities | None, shot: Shot) -> bool:
    """Returns whether to link given people: all that lack an id to keep across segments."""
    untracked = shot.scene.track[shot.scene.is_person] < 0
    if not isinstance(shot.source, Boxed) or not untracked.any():
        return False
    return identities is not None or bool(untracked.all())


def _frames_and_untracked(shot: Shot) -> list[tuple[np.ndarray, ...]]:
    return list(zip(shot.pixels, slots.of_untracked(shot.scene).boxes, strict=True))


def _tracked(identities: Identities | None, shot: Shot, colours: np.ndarray) -> Scene:
    return slots.with_tracks(shot.scene, colours, identities)


def _frames_and_regions(shot: Shot) -> list[tuple[np.ndarray, ...]]:
    boxes, filled, _ = slots.of_regions(shot.scene)
    return list(zip(shot.pixels, boxes, filled, strict=True))
