"""Annotated clips whose files may not say how large their pictures are."""

from collections.abc import Sequence
from dataclasses import replace

from jaxsocial.data.layout import extent
from jaxsocial.data.records import LabelGroup
from jaxsocial.extract.config import ExtractionConfig
from jaxsocial.sources.annotated import Annotated, annotated_contents
from jaxsocial.sources.listing import Contents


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
