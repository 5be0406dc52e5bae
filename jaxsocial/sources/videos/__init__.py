"""The user's own videos, listed by a table or sorted into a folder a class."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from jaxsocial.config.fields import flatten
from jaxsocial.data.records import LabelGroup, Scene
from jaxsocial.errors import UserError
from jaxsocial.extract.config import MAX_BOXES
from jaxsocial.extract.decode import Clip
from jaxsocial.sources.boxes.given import read_boxes
from jaxsocial.sources.boxes.options import BoxColumns, BoxFilters, BoxOptions
from jaxsocial.sources.common.assign_splits import with_splits
from jaxsocial.sources.common.footage import divide_options, extract
from jaxsocial.sources.common.labels import label_groups
from jaxsocial.sources.common.listing import Contents, Item, refuse_keys
from jaxsocial.sources.common.media_paths import is_video
from jaxsocial.sources.videos.folders import list_folders
from jaxsocial.sources.videos.table import VideoOptions, list_table

__all__ = ["VideoOptions", "grouped_by_video", "list_clips", "read"]


@dataclass(frozen=True)
class _GivenOptions(VideoOptions, BoxFilters):
    boxes: str | None = None  # a file or folder of boxes, in place of the detector
    box_columns: BoxColumns = field(default_factory=BoxColumns)


def read(source: Path, values: Mapping[str, Any]) -> Contents:
    """Returns the listed clips, with boxes from the detector or from `boxes=PATH`."""
    if "boxes" not in values:
        box_keys = {"box_columns", *(key.name for key in fields(BoxFilters))}
        for key in flatten(values):
            if key.partition(".")[0] in box_keys:
                raise UserError(f"'{key}' says how to read boxes=PATH, which is not given.")
        options, config = divide_options(VideoOptions(), values)
        return extract(*list_clips(source, options), config)
    # Given boxes are all kept, so `predict` should detect as many people as it can.
    options, config = divide_options(_GivenOptions(), values, {"people": MAX_BOXES})
    items, clips, groups = list_clips(source, options)
    return extract(items, clips, groups, config, _given_boxes(options, clips, config.fps))


def _given_boxes(
    options: _GivenOptions, clips: Sequence[Clip], fps: float | None
) -> dict[Path, Scene]:
    if not options.boxes or not (path := Path(options.boxes).expanduser()).exists():
        raise UserError(f"boxes={options.boxes} does not exist. Give a file or folder of boxes.")
    filters = {key.name: getattr(options, key.name) for key in fields(BoxFilters)}
    box_options = BoxOptions(columns=options.box_columns, **filters)
    lookup = read_boxes(path, box_options, section="box_columns", fps=fps)
    videos = dict.fromkeys(clip.path for clip in clips)
    return {video: lookup.of(video, only=len(videos) == 1).scene() for video in videos}


def list_clips(
    source: Path, options: VideoOptions
) -> tuple[list[Item], list[Clip], dict[str, LabelGroup]]:
    """Lists the clips with their splits and label groups, without decoding any."""
    stored: dict[str, LabelGroup] = {}
    if source.is_dir():
        refuse_keys(options, ("columns", "root", "separators"), f"{source} is not a table")
        items, clips = list_folders(source)
    elif is_video(source):
        raise UserError(f"{source} is one video. Give a table of videos, or a folder of classes.")
    else:
        items, clips, stored = list_table(source, options)
    items = with_splits(grouped_by_video(items, clips), options)
    return items, clips, label_groups(items, options, stored)


def grouped_by_video(items: Sequence[Item], clips: Sequence[Clip]) -> list[Item]:
    """Checks that the clips exist once each, and makes the segments of a video a group.

    They share its people and its place. Groups that the source gives are kept.
    """
    missing = [i for i, clip in enumerate(clips) if not os.path.exists(clip.path)]
    if missing:
        others = f", nor do {len(missing) - 1} more" if len(missing) > 1 else ""
        raise UserError(
            f"{items[missing[0]].where}: {clips[missing[0]].path} does not exist{others}. "
            "Relative paths start at the table's folder, or at root=FOLDER."
        )
    videos = [clip.path.resolve() for clip in clips]
    first_items: dict[tuple[Path, float | None, float | None], Item] = {}
    for item, clip, video in zip(items, clips, videos, strict=True):
        if (first := first_items.setdefault((video, clip.start, clip.end), item)) is not item:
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
