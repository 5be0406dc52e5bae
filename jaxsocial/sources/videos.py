"""The user's own videos, listed by a table or sorted into a folder a class."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jaxsocial.data.records import LabelGroup
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import VIDEO_SUFFIXES, Clip
from jaxsocial.sources.footage import divide_options, extract
from jaxsocial.sources.labels import label_groups
from jaxsocial.sources.listing import Contents, Item, ListingOptions
from jaxsocial.sources.splits import with_splits
from jaxsocial.sources.video_columns import Columns
from jaxsocial.sources.video_folders import list_folders
from jaxsocial.sources.video_table import list_table


@dataclass(frozen=True)
class VideoOptions(ListingOptions):
    columns: Columns = field(default_factory=Columns)
    root: str | None = None  # where relative paths start; by default the table's folder
    separators: str = ";|,"  # each of these parts the labels in a cell


def read(source: Path, values: Mapping[str, Any]) -> Contents:
    options, config = divide_options(VideoOptions(), values)
    return extract(*list_clips(source, options), config)


def list_clips(
    source: Path, options: VideoOptions
) -> tuple[list[Item], list[Clip], dict[str, LabelGroup]]:
    """Checks all that can be checked without opening a video."""
    stored: dict[str, LabelGroup] = {}
    if source.is_dir():
        items, clips = list_folders(source)
    elif source.suffix.lower() in VIDEO_SUFFIXES:
        raise UserError(f"{source} is one video. Give a table of videos, or a folder of classes.")
    else:
        root = Path(options.root).expanduser() if options.root else source.parent
        items, clips, stored = list_table(source, options.columns, root, options.separators)
    items = with_splits(_grouped_by_video(items, clips), options)
    return items, clips, label_groups(items, options, stored)


def _grouped_by_video(items: Sequence[Item], clips: Sequence[Clip]) -> list[Item]:
    """Segments of one video share its people and place, so they are a group unless told apart."""
    missing = [i for i, clip in enumerate(clips) if not os.path.exists(clip.path)]
    if missing:
        others = f", nor do {len(missing) - 1} more" if len(missing) > 1 else ""
        raise UserError(
            f"{items[missing[0]].where}: {clips[missing[0]].path} does not exist{others}. "
            "Relative paths start at the table's folder, or at root=FOLDER."
        )
    videos = [clip.path.resolve() for clip in clips]
    seen: dict[tuple[Path, float | None, float | None], Item] = {}
    for item, clip, video in zip(items, clips, videos, strict=True):
        if (first := seen.setdefault((video, clip.start, clip.end), item)) is not item:
            raise UserError(
                f"{item.where}: The same clip as {first.where}. List it once, with all its labels."
            )
    if len(set(videos)) == len(videos) and not any(item.group for item in items):
        return list(items)
    groups = {video: item.group for video, item in zip(videos, items, strict=True) if item.group}
    return [
        replace(item, group=item.group or groups.setdefault(video, item.name.split("#t=")[0]))
        for item, video in zip(items, videos, strict=True)
    ]
