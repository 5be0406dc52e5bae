"""The paper's annotation format, from AI Challenger 2018: `video,label[,label...]`, no header."""

import re
from itertools import dropwhile
from pathlib import Path

from jaxsocial.data.records import LabelGroup
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import VIDEO_SUFFIXES, Clip
from jaxsocial.sources.labels import DEFAULT_GROUP, label_groups
from jaxsocial.sources.listing import Item
from jaxsocial.sources.splits import with_splits
from jaxsocial.sources.table import read_rows
from jaxsocial.sources.video_views.options import VideoViewOptions
from jaxsocial.sources.videos import grouped_by_video, list_clips


def list_videos(
    source: Path, options: VideoViewOptions
) -> tuple[list[Item], list[Clip], dict[str, LabelGroup]]:
    """From annotation files, or else from whatever `prepare videos` takes."""
    is_text = source.is_file() and not _is_video(source.name)
    if not (is_text and _is_video(next(iter(_rows(source).values()), [""])[0])):
        if options.test_file:
            raise UserError(
                f"test_file goes with an annotation file. Give {source} a split column."
            )
        return list_clips(source, options)
    files = {"": source}
    if options.test_file:
        files = {"train": source, "test": Path(options.test_file).expanduser()}
    items, clips = [], []
    for split, path in files.items():
        root = Path(options.root).expanduser() if options.root else path.parent
        for line, (video, *labels) in _rows(path).items():
            name, where = video.replace("\\", "/"), f"{path}, line {line}"
            if any(map(_is_video, labels)):
                raise UserError(f"{where}: Give one video a line: video,label[,label...]")
            # pandas writes 9 as 9.0 in a column that has gaps.
            names = tuple(re.sub(r"^(\d+)\.0+$", r"\1", label) for label in labels if label)
            items.append(Item(name, where, {DEFAULT_GROUP: names}, split))
            clips.append(Clip(root / name))
    items = with_splits(grouped_by_video(items, clips), options)
    return items, clips, label_groups(items, options, {})


def _rows(path: Path) -> dict[int, list[str]]:
    """Those below any title or comment."""

    def is_title(row: tuple[int, list[str]]) -> bool:
        first, *others = row[1]
        return not _is_video(first) and (not others or first.startswith("#"))

    return dict(dropwhile(is_title, read_rows(path).items()))


def _is_video(name: str) -> bool:
    return Path(name).suffix.lower() in VIDEO_SUFFIXES
