"""The `Extractor`, which turns clips into scenes. Threads decode while the device works."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, UInt8

from jaxsocial.backbones.pretrained import load_detector
from jaxsocial.backbones.weights import pinned
from jaxsocial.config.fields import apply
from jaxsocial.data.records import LabelGroup, Scene, Schema
from jaxsocial.errors import UserError
from jaxsocial.extract import detect, slots
from jaxsocial.extract.clips import ClipSource, DecodedClip, clip_of, decode_spans, name_of
from jaxsocial.extract.config import ExtractionConfig, extraction_config
from jaxsocial.extract.decode import Clip, frame_times
from jaxsocial.extract.detect import FrameOutputs, Networks
from jaxsocial.extract.device import jit_network, network_dtype, on_cpu
from jaxsocial.extract.given import Boxed, with_all_pairs
from jaxsocial.extract.prefetch import ClipOrError, NetworkPass, prefetch_clips, run_pass
from jaxsocial.extract.sampling import sliding_spans
from jaxsocial.extract.tracks import Identities

_BATCH_PIXELS = 64 * 480**2  # on an accelerator


class Segment(NamedTuple):
    """One stretch of a long video, with its scene."""

    start: float  # in seconds
    end: float
    scene: Scene


class Extractor:
    """A pipeline from clips to scenes, which loads the networks of `config` only once.

    The detector is loaded when a clip first needs it. A clip is a `Clip`, or one of two wrappers
    whose boxes are already known: `Boxed` and `Pictured`.
    """

    def __init__(self, config: ExtractionConfig) -> None:
        self.config = config
        self._dtype = network_dtype()
        self._detect_and_embed = jit_network(detect.detect_and_embed, ["config"])
        self._embed_frames = jit_network(detect.embed_frames, ["config"])
        self._embed_boxes = jit_network(detect.embed_boxes, ["config"])
        self._colour_histograms = jit_network(detect.colour_histograms)
        # The batch follows from the config alone, so a frame meets the same program in any company.
        self.batch_size = 1 if on_cpu() else min(_BATCH_PIXELS // config.frame_size**2, 128)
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
        """Returns an extractor of just what a run with this schema reads."""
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
        """Returns the schema of a dataset of this extractor's scenes, with these label groups."""
        config = self.config
        return Schema(
            labels,
            self.box_width,
            self.frame_width,
            "bfloat16",
            config.to_json(),
            pair_width=self.box_width if config.pairs else 0,
            image_size=config.kept_size,
        )

    def scenes(self, clips: Iterable[ClipSource]) -> Iterator[Scene]:
        """Yields a scene without labels for each clip, in order. It reads a few clips ahead."""
        return map(_raise_if_error, self.attempts(clips))

    def attempts(self, clips: Iterable[ClipSource]) -> Iterator[Scene | UserError]:
        """Yields what `scenes` does, but a clip that cannot be read gives its error instead."""
        return self._through_networks(prefetch_clips(clips, self.config))

    def segments(self, clip: Clip | Boxed, length: float, stride: float) -> Iterator[Segment]:
        """Yields a scene of `length` seconds every `stride`, in one pass over the video.

        The last ends where the clip does. A person has the same track in all of them.
        """
        first, seconds = frame_times(clip_of(clip, self.config))
        times, spans = sliding_spans(first, seconds, length, stride)
        last_given_track = int(clip.boxes.track.max(initial=-1)) if isinstance(clip, Boxed) else -1
        decoded_clips = decode_spans(clip, spans, self.config, times)
        scenes = self._through_networks(decoded_clips, Identities(last_given_track + 1))
        for (start, end), scene in zip(times, scenes, strict=True):
            yield Segment(start, end, _raise_if_error(scene))

    @functools.cached_property
    def networks(self) -> Networks:
        """The detector, with the backbones if they run in its program."""
        backbones = self._backbones if self._is_fused else (None, None)
        return Networks(load_detector(self.config.detector, self._dtype), *backbones)

    def detect_and_embed(
        self, pixels: UInt8[np.ndarray | Array, "batch height width 3"]
    ) -> FrameOutputs:
        """Runs the detector's program on frames that are already scaled to its size."""
        return self._detect_and_embed(self.networks, pixels, config=self.config)

    def _through_networks(
        self, decoded_clips: Iterable[ClipOrError], identities: Identities | None = None
    ) -> Iterator[Scene | UserError]:
        """Yields each clip's scene, after those of the three passes that the clip needs."""
        detection = NetworkPass(
            needed=self._needs_detector,
            arguments=_frames,
            program=self.detect_and_embed,
            finish=functools.partial(self._add_detections, identities),
            is_last=self._is_fused,
        )
        tracking = NetworkPass(
            needed=functools.partial(_needs_tracks, identities),
            arguments=_frames_and_untracked,
            program=self._colour_histograms,
            finish=functools.partial(_add_tracks, identities),
        )
        embedding = NetworkPass(
            needed=self._needs_features,
            arguments=_frames_and_regions,
            program=self._embed,
            finish=self._add_features,
            is_last=True,
        )
        for network_pass in (detection, tracking, embedding):
            decoded_clips = run_pass(decoded_clips, network_pass, self.batch_size)
        for decoded in decoded_clips:
            if isinstance(decoded, UserError):
                yield decoded
                continue
            scene = decoded.selection.apply(decoded.scene) if decoded.selection else decoded.scene
            yield scene if self._keeps_images else replace(scene, images=())

    def _needs_detector(self, decoded: DecodedClip) -> bool:
        return isinstance(decoded.source, Clip) or self.config.context > 0

    def _needs_features(self, decoded: DecodedClip) -> bool:
        return self.config.pixels and decoded.scene.box_features is None

    def _add_detections(
        self, identities: Identities | None, decoded: DecodedClip, outputs: FrameOutputs
    ) -> Scene:
        if not isinstance(decoded.source, Clip):
            proposals = slots.build_scene(decoded.scene, outputs)
            return slots.with_proposals(decoded.scene, proposals, self.config.context)
        scene = slots.build_scene(decoded.scene, outputs, identities)
        scene = replace(scene, images=decoded.scene.images, seconds=decoded.scene.seconds)
        return with_all_pairs(name_of(decoded.source), scene) if self.config.pairs else scene

    def _add_features(self, decoded: DecodedClip, features: tuple[np.ndarray, np.ndarray]) -> Scene:
        return slots.with_features(decoded.scene, *features, self.config.pairs)

    def _embed(
        self, pixels: np.ndarray, boxes: np.ndarray, filled: np.ndarray
    ) -> tuple[Array, Array]:
        """Runs two programs, so that a new number of boxes does not recompile the backbone."""
        (backbone, box_backbone), config = self._backbones, self.config
        images = jax.device_put(pixels)
        maps, frames = self._embed_frames(backbone, images, config=config)
        return self._embed_boxes(box_backbone, images, maps, boxes, filled, config=config), frames


def _raise_if_error(attempt: Scene | UserError) -> Scene:
    if isinstance(attempt, UserError):
        raise attempt
    return attempt


def _frames(decoded: DecodedClip) -> list[tuple[np.ndarray]]:
    return list(zip(decoded.pixels))


def _needs_tracks(identities: Identities | None, decoded: DecodedClip) -> bool:
    """Returns whether to link given people: all that lack an id to keep across segments."""
    untracked = decoded.scene.track[decoded.scene.is_person] < 0
    if not isinstance(decoded.source, Boxed) or not untracked.any():
        return False
    return identities is not None or bool(untracked.all())


def _frames_and_untracked(decoded: DecodedClip) -> list[tuple[np.ndarray, ...]]:
    return list(zip(decoded.pixels, slots.untracked_slots(decoded.scene).boxes, strict=True))


def _add_tracks(identities: Identities | None, decoded: DecodedClip, colours: np.ndarray) -> Scene:
    return slots.with_tracks(decoded.scene, colours, identities)


def _frames_and_regions(decoded: DecodedClip) -> list[tuple[np.ndarray, ...]]:
    boxes, filled, _ = slots.region_slots(decoded.scene)
    return list(zip(decoded.pixels, boxes, filled, strict=True))
