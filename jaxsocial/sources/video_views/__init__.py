"""Videos as the subspace paper sees them: a visual, an audio and a motion view."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsocial.config.fields import apply
from jaxsocial.data.records import Schema, Views
from jaxsocial.data.store import Entry
from jaxsocial.extract.decode import VIDEO_SUFFIXES, Clip
from jaxsocial.extract.rates import frame_rates
from jaxsocial.sources.common.label_words import require_word_model, with_words
from jaxsocial.sources.common.labels import clip_labels
from jaxsocial.sources.common.listing import Contents, Origin
from jaxsocial.sources.extras import require
from jaxsocial.sources.video_views.annotations import list_videos
from jaxsocial.sources.video_views.options import VideoViewOptions, ViewConfig

if TYPE_CHECKING:
    from jaxsocial.sources.video_views.extractor import ViewExtractor

INPUT_SUFFIXES = VIDEO_SUFFIXES


def read(source: Path, values: Mapping[str, Any]) -> Contents:
    """Returns the visual, audio and motion views of each listed video."""
    options = apply(VideoViewOptions(), values)
    _require_libraries()
    require_word_model(options)
    items, clips, groups = list_videos(source, options)
    schema = with_words(Schema(groups, 0, 0, "bfloat16"), options)
    frame_rates((clip.path for clip in clips), options.fps)  # finds bad videos early
    config = replace(_config(asdict(options)), backbone=_lasting_name(options.backbone))
    extractor = _extractor(config)
    extraction = {"format": "video_views", **asdict(config)}

    def entries(indices: Sequence[int]) -> Iterator[Entry]:
        extracted = extractor.each(clips[index] for index in indices)
        for index, vectors in zip(indices, extracted, strict=True):
            item = items[index]
            classes = {key: np.flatnonzero(hot) for key, hot in clip_labels(item, groups).items()}
            yield Entry(item.name, item.split, item.group, Views(vectors, labels=classes))

    def origin(index: int) -> Origin:
        item, clip = items[index], clips[index]
        return Origin(
            item.split, [clip.path], (item.group, item.labels, clip), (clip.start, clip.end)
        )

    schema = replace(schema, views=extractor.views, extraction=extraction)
    return Contents.of(schema, items, entries, origin)


def read_inputs(
    path: Path, schema: Schema, start: float | None = None, end: float | None = None
) -> Iterator[tuple[str, Views]]:
    """Yields the record of a video, or of its part from `start` to `end` in seconds."""
    _require_libraries()
    (vectors,) = _extractor(_config(schema.extraction or {})).each([Clip(path, start, end)])
    yield str(path), Views(vectors)


def _require_libraries() -> None:
    require("cv2", "kaldi_native_fbank", purpose="Computing a video's motion and audio views")


def _config(values: Mapping[str, Any]) -> ViewConfig:
    values = {"sample_rate": None, "fps": None, **values}  # which older runs lack
    return ViewConfig(**{field.name: values[field.name] for field in fields(ViewConfig)})


def _lasting_name(backbone: str) -> str:
    """Returns a name that means the same weights later and from any folder."""
    from jaxsocial.backbones.weights import pinned

    weights = Path(backbone).expanduser()
    return str(weights.absolute()) if weights.exists() else pinned(backbone)


def _extractor(config: ViewConfig) -> "ViewExtractor":
    # Imports JAX and OpenCV, which a mistake in the listing need not wait for.
    from jaxsocial.sources.video_views.extractor import extractor

    return extractor(config)
