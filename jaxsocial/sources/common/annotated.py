"""The path from clips with given boxes and labels to entries, with or without their pixels."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsocial.core.groups import rank_in_group
from jaxsocial.data.records import LabelGroup, Scene, Schema, extent
from jaxsocial.data.store import Entry
from jaxsocial.errors import UserError
from jaxsocial.extract.clips import Pictured, check_frames
from jaxsocial.extract.config import MAX_BOXES, ExtractionConfig
from jaxsocial.extract.given import check_shape, given_scene
from jaxsocial.extract.media.images import image_size
from jaxsocial.sources.common import footage
from jaxsocial.sources.common.annotated_timing import Timing
from jaxsocial.sources.common.listing import Contents, Origin

__all__ = ["Annotated", "annotated_contents", "divide_options", "given_scene"]

_BOXES_ALONE = "add pixels=false to learn from boxes alone"


class Annotated(NamedTuple):
    """A clip whose boxes and labels come from annotations."""

    name: str
    split: str
    group: str
    scene: Scene
    # An image for each frame, or a video, folder or photo that `scene.source_frames` count in.
    pixels: Sequence[str | Path] | Path | None = None


def divide_options(
    options: footage.Options, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> tuple[footage.Options, ExtractionConfig]:
    """Returns a format's options, and the extraction's keys that annotations leave open."""
    defaults = {"people": MAX_BOXES, **(defaults or {})}
    return footage.divide_options(options, values, defaults, ("frames", "offsets", "objects"))


def annotated_contents(
    clips: Sequence[Annotated], groups: dict[str, LabelGroup], config: ExtractionConfig
) -> Contents:
    """Returns the clips as contents, with features or frames if `config` asks for them.

    It checks that all pictures exist before it loads the networks.
    """
    if not clips:
        raise UserError("There are no clips to write.")
    names = [clip.name for clip in clips]
    sources = _checked_sources(clips) if config.reads_images else []
    scenes = [clip.scene for clip in clips]
    timing = Timing(names, scenes, [clip.pixels for clip in clips], config.fps)
    config = _matching(scenes, groups, timing.sampling(config))

    def origin(index: int) -> Origin:
        _, split, group, scene, _ = clips[index]
        files = list(map(Path, sources[index].files if sources else ()))
        footage = (scene.source_frames, scene.boxes) if files else None
        return Origin(split, files, (group, scene, timing.rates[index]), footage)

    def boxes_only_entries(indices: Sequence[int]) -> Iterator[Entry]:
        for index in indices:
            yield Entry(*clips[index][:3], timing.apply(index, scenes[index], groups))

    if not config.reads_images:
        return Contents(
            Schema(groups, 0, 0, "bfloat16", config.to_json()), names, boxes_only_entries, origin
        )
    from jaxsocial.extract.pipeline import Extractor  # imports JAX, which boxes alone do without

    extractor = Extractor.for_dataset(config, detects=False)

    def extracted_entries(indices: Sequence[int]) -> Iterator[Entry]:
        extracted = extractor.scenes(sources[index] for index in indices)
        for index, scene in zip(indices, extracted, strict=True):
            scene = replace(scene, labels=_labels(scenes[index], scene, groups))
            yield Entry(*clips[index][:3], timing.apply(index, scene, groups))

    return Contents(extractor.schema(groups), names, extracted_entries, origin)


def _matching(
    scenes: Sequence[Scene], groups: dict[str, LabelGroup], config: ExtractionConfig
) -> ExtractionConfig:
    """Returns the settings with which a new video or photo gives a scene like these."""
    objects = (np.bincount(s.frame[~s.is_person]).max() for s in scenes if not s.is_person.all())
    return replace(
        config,
        objects=min(int(max(objects, default=0)), MAX_BOXES),
        tracked=config.frames == 1 or any((scene.track >= 0).any() for scene in scenes),
        context=config.context if config.reads_images else 0,
        pairs=any(group.level == "pair" for group in groups.values()),
    )


def _checked_sources(clips: Sequence[Annotated]) -> list[Pictured]:
    """Finds missing and unfitting pictures now, and not after hours of extraction."""
    sources = []
    for clip in clips:
        if not clip.pixels:
            raise UserError(f"{clip.name} has no image or video. Name one, or {_BOXES_ALONE}.")
        sources.append(Pictured(clip.scene, clip.pixels))
    files = dict.fromkeys(os.fspath(file) for source in sources for file in source.files)
    if missing := [file for file in files if not os.path.exists(file)]:
        others = f", nor do {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise UserError(
            f"{missing[0]} does not exist{others} of the {len(files):,} images and videos that "
            f"have boxes. Put them in place, or {_BOXES_ALONE}."
        )
    used: dict[Path, list[np.ndarray]] = {}
    for scene, pixels in sources:
        if isinstance(pixels, Path):
            used.setdefault(pixels, []).append(scene.source_frames)
        else:
            check_shape(pixels[0], scene.size, image_size(Path(pixels[0])))
    for path, numbers in used.items():
        check_frames(path, np.concatenate(numbers))
    return sources


def _labels(annotated: Scene, scene: Scene, groups: dict[str, LabelGroup]) -> dict[str, np.ndarray]:
    """Returns the annotated labels, with -1 for the proposals after each frame's given boxes."""
    rank = rank_in_group(annotated.frame)
    labels = dict(annotated.labels)
    for name in labels:
        if groups[name].level == "person":
            labels[name] = np.full(len(scene.frame), -1, np.int32)
            labels[name][np.searchsorted(scene.frame, annotated.frame) + rank] = annotated.labels[
                name
            ]
    return labels


def unsized_contents(
    clips: Sequence[Annotated], groups: dict[str, LabelGroup], config: ExtractionConfig
) -> Contents:
    """Does as `annotated_contents`, for clips whose size may be unknown, that is (0, 0).

    Such a clip gets the size of its picture or, without pixels, the extent of its boxes.
    """
    if config.reads_images or all(min(clip.scene.size) for clip in clips):
        return annotated_contents(clips, groups, config)
    clips = [
        clip._replace(scene=replace(clip.scene, size=extent(clip.scene.boxes))) for clip in clips
    ]
    contents = annotated_contents(clips, groups, config)
    return contents._replace(schema=replace(contents.schema, sized=False))
