"""The path from listed video clips to entries, which every format with pixels shares."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from jaxsocial.config.fields import apply, flatten, leaves
from jaxsocial.data.records import LabelGroup, Scene
from jaxsocial.data.store import Entry
from jaxsocial.errors import UserError, unknown
from jaxsocial.extract.clips import check_frames
from jaxsocial.extract.config import ExtractionConfig, extraction_config
from jaxsocial.extract.decode import Clip
from jaxsocial.extract.given import Boxed
from jaxsocial.extract.rates import frame_rates, usual_rate
from jaxsocial.extract.sampling import usual_gap
from jaxsocial.sources.common.labels import entries
from jaxsocial.sources.common.listing import Contents, Item, Origin

Options = TypeVar("Options")


def divide_options(
    options: Options,
    values: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
    settled: Collection[str] = (),
) -> tuple[Options, ExtractionConfig]:
    """Divides the user's keys into a format's options and the extraction's config.

    Args:
        options: The format's options at their defaults.
        values: The user's keys.
        defaults: The format's defaults for keys of the extraction.
        settled: Keys of the extraction that the format sets itself, and users cannot.
    """
    values = flatten(values)
    format_keys = [key for key, _, _ in leaves(options)]
    settled = ("pairs", "sample_rate", "tracked", *settled)
    extraction_keys = [key for key, _, _ in leaves(ExtractionConfig()) if key not in settled]
    sections = {key.partition(".")[0] for key in format_keys}
    format_values = {
        key: value for key, value in values.items() if key.partition(".")[0] in sections
    }
    extraction_values = {key: value for key, value in values.items() if key not in format_values}
    for key in extraction_values:
        if key not in extraction_keys:
            namesakes = [known for known in format_keys if known.endswith(f".{key}")]
            raise unknown("key", key, namesakes or format_keys + extraction_keys)
    config = extraction_config({**(defaults or {}), **extraction_values})
    if "image_size" in extraction_values and not config.keep_frames:
        raise UserError("'image_size' is the size of the kept frames. Add keep_frames=true.")
    return apply(options, format_values), config


def extract(
    items: Sequence[Item],
    clips: Sequence[Clip],
    groups: dict[str, LabelGroup],
    config: ExtractionConfig,
    boxes: Mapping[Path, Scene] | None = None,
) -> Contents:
    """Loads the backbones, and returns contents whose entries are extracted on demand.

    `boxes` has a scene for each video, and stands in for the detector.
    """
    rates = frame_rates((clip.path for clip in clips), config.fps)
    for path, scene in (boxes or {}).items():
        check_frames(path, scene.source_frames)
        if path in rates and not config.offsets:  # frames between the listed ones add nothing
            rates[path] /= usual_gap(scene.source_frames) or 1
    config = replace(config, sample_rate=usual_rate(rates.values()))
    sources = [Boxed(clip, boxes[clip.path]) if boxes else clip for clip in clips]
    from jaxsocial.extract.pipeline import Extractor  # imports JAX, which mistakes need not await

    extractor = Extractor.for_dataset(config, detects=not boxes)

    def extracted_entries(indices: Sequence[int]) -> Iterator[Entry]:
        scenes = extractor.scenes([sources[index] for index in indices])
        return entries([items[index] for index in indices], groups, scenes)

    def origin(index: int) -> Origin:
        item, clip = items[index], clips[index]
        footage = clip.start, clip.end, boxes[clip.path].boxes if boxes else None
        return Origin(item.split, [clip.path], (item.group, item.labels, sources[index]), footage)

    return Contents.of(extractor.schema(groups), items, extracted_entries, origin)
