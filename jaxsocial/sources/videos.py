"""The user's own videos, listed by a table or sorted into a folder a class."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from jaxsocial.data.records import LabelGroup, Scene
from jaxsocial.errors import UserError
from jaxsocial.extract.config import MOST_BOXES
from jaxsocial.extract.decode import VIDEO_SUFFIXES, Clip
from jaxsocial.sources.boxes.given import read_boxes
from jaxsocial.sources.boxes.options import BoxColumns, BoxOptions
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


@dataclass(frozen=True)
class _GivenOptions(VideoOptions, BoxOptions):  # type: ignore[misc]  # `columns` is the videos'
    boxes: str | None = None  # a file or folder of boxes, in place of the detector
    box_columns: BoxColumns = field(default_factory=BoxColumns)


def read(source: Path, values: Mapping[str, Any]) -> Contents:
    if "boxes" not in values:
        options, config = divide_options(VideoOptions(), values)
        return extract(*list_clips(source, options), config)
    # Given boxes are all kept, so `predict` should detect as many people as it can.
    options, config = divide_options(_GivenOptions(), values, {"people": MOST_BOXES})
    items, clips, groups = list_clips(source, options)
    return extract(items, clips, groups, config, _given_boxes(options, clips))


def _given_boxes(options: _GivenOptions, clips: Sequence[Clip]) -> dict[Path, Scene]:
    if not options.boxes or not (path := Path(options.boxes).expanduser()).exists():
        raise UserError(f"boxes={options.boxes} does not exist. Give a file or folder of boxes.")
    own = {key.name: getattr(options, key.name) for key in fields(BoxOptions)}
    given = read_boxes(path, replace(BoxOptions(**own), columns=options.box_columns))
    videos = dict.fromkeys(clip.path for clip in clips)
    return {video: given.of(video, only=len(videos) == 1).scene() for video in videos}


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
    items = with_splits(grouped_by_video(items, clips), options)
    return items, clips, label_groups(items, options, stored)


def grouped_by_video(items: Sequence[Item], clips: Sequence[Clip]) -> list[Item]:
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
