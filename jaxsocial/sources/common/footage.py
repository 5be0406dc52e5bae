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
    """A format's own options, and the extraction's.

    Of the extraction's keys, the format may have its own `defaults`, and settle some itself.
    """
    values = flatten(values)
    ours = [key for key, _, _ in leaves(options)]
    settled = ("pairs", "sample_rate", "tracked", *settled)
    theirs = [key for key, _, _ in leaves(ExtractionConfig()) if key not in settled]
    sections = {key.partition(".")[0] for key in ours}
    own = {key: value for key, value in values.items() if key.partition(".")[0] in sections}
    rest = {key: value for key, value in values.items() if key not in own}
    for key in rest:
        if key not in theirs:
            namesakes = [known for known in ours if known.endswith(f".{key}")]
            raise unknown("key", key, namesakes or ours + theirs)
    config = extraction_config({**(defaults or {}), **rest})
    if "image_size" in rest and not config.keep_frames:
        raise UserError("'image_size' is the size of the kept frames. Add keep_frames=true.")
    return apply(options, own), config


def extract(
    items: Sequence[Item],
    clips: Sequence[Clip],
    groups: dict[str, LabelGroup],
    config: ExtractionConfig,
    boxes: Mapping[Path, Scene] | None = None,
) -> Contents:
    """Loads the backbones. The entries are extracted as they are asked for.

    The `boxes` of each video stand in for the detector.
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

    def some(places: Sequence[int]) -> Iterator[Entry]:
        scenes = extractor.scenes([sources[place] for place in places])
        return entries([items[place] for place in places], groups, scenes)

    def origin(place: int) -> Origin:
        item, clip = items[place], clips[place]
        footage = clip.start, clip.end, boxes[clip.path].boxes if boxes else None
        return Origin(item.split, [clip.path], (item.group, item.labels, sources[place]), footage)

    return Contents.of(extractor.schema(groups), items, some, origin)
