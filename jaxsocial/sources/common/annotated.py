"""The path from clips with given boxes and labels to entries, with or without their pixels."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsocial.data.records import LabelGroup, Scene, Schema
from jaxsocial.data.spec import extent
from jaxsocial.data.store import Entry
from jaxsocial.errors import UserError
from jaxsocial.extract.clips import Pictured, check_frames
from jaxsocial.extract.config import MAX_BOXES, ExtractionConfig
from jaxsocial.extract.decode import image_size
from jaxsocial.extract.given import check_shape, given_scene
from jaxsocial.sources.common import footage
from jaxsocial.sources.common.annotated_timing import Timing
from jaxsocial.sources.common.listing import Contents, Origin

__all__ = ["Annotated", "annotated_contents", "divide_options", "given_scene"]

_BOXES_ALONE = "add pixels=false to learn from boxes alone"


class Annotated(NamedTuple):
    name: str
    split: str
    group: str
    scene: Scene
    # An image for each frame, or a video, folder or photo that `scene.source_frames` count in.
    pixels: Sequence[str | Path] | Path | None = None


def divide_options(
    options: footage.Options, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> tuple[footage.Options, ExtractionConfig]:
    """A format's own options, and those of the extraction that its annotations leave open."""
    defaults = {"people": MAX_BOXES, **(defaults or {})}
    return footage.divide_options(options, values, defaults, ("frames", "offsets", "objects"))


def annotated_contents(
    clips: Sequence[Annotated], groups: dict[str, LabelGroup], config: ExtractionConfig
) -> Contents:
    """Checks that all pixels are there, and then loads the networks, if `config` needs either."""
    if not clips:
        raise UserError("There are no clips to write.")
    names = [clip.name for clip in clips]
    sources = _checked_sources(clips) if config.reads_images else []
    scenes = [clip.scene for clip in clips]
    timing = Timing(names, scenes, [clip.pixels for clip in clips], config.fps)
    config = _matching(scenes, groups, timing.sampling(config))

    def origin(place: int) -> Origin:
        _, split, group, scene, _ = clips[place]
        files = list(map(Path, sources[place].files if sources else ()))
        footage = (scene.source_frames, scene.boxes) if files else None
        return Origin(split, files, (group, scene, timing.rates[place]), footage)

    def as_given(places: Sequence[int]) -> Iterator[Entry]:
        for place in places:
            yield Entry(*clips[place][:3], timing.apply(place, scenes[place], groups))

    if not config.reads_images:
        return Contents(Schema(groups, 0, 0, "bfloat16", config.to_json()), names, as_given, origin)
    from jaxsocial.extract.pipeline import Extractor  # imports JAX, which boxes alone do without

    extractor = Extractor.for_dataset(config, detects=False)

    def some(places: Sequence[int]) -> Iterator[Entry]:
        extracted = extractor.scenes(sources[place] for place in places)
        for place, scene in zip(places, extracted, strict=True):
            scene = replace(scene, labels=_labels(scenes[place], scene, groups))
            yield Entry(*clips[place][:3], timing.apply(place, scene, groups))

    return Contents(extractor.schema(groups), names, some, origin)


def _matching(
    scenes: Sequence[Scene], groups: dict[str, LabelGroup], config: ExtractionConfig
) -> ExtractionConfig:
    """The settings with which a new video or photo gives a scene like these."""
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


def _labels(given: Scene, scene: Scene, groups: dict[str, LabelGroup]) -> dict[str, np.ndarray]:
    """The given labels, with none for the proposals that follow each frame's own boxes."""
    rank = np.arange(len(given.frame)) - np.searchsorted(given.frame, given.frame)
    labels = dict(given.labels)
    for name in labels:
        if groups[name].level == "person":
            labels[name] = np.full(len(scene.frame), -1, np.int32)
            labels[name][np.searchsorted(scene.frame, given.frame) + rank] = given.labels[name]
    return labels


def contents_of(
    clips: Sequence[Annotated], groups: dict[str, LabelGroup], config: ExtractionConfig
) -> Contents:
    """A size of (0, 0) is the picture's or, without pixels, the boxes' extent."""
    if config.reads_images or all(min(clip.scene.size) for clip in clips):
        return annotated_contents(clips, groups, config)
    clips = [
        clip._replace(scene=replace(clip.scene, size=extent(clip.scene.boxes))) for clip in clips
    ]
    contents = annotated_contents(clips, groups, config)
    return contents._replace(schema=replace(contents.schema, sized=False))
