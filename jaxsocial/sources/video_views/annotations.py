"""The paper's annotation format, from AI Challenger 2018: `video,label[,label...]`, no header."""

from dataclasses import replace
from pathlib import Path

from jaxsocial.errors import UserError
from jaxsocial.sources.common.assign_splits import with_splits
from jaxsocial.sources.common.labels import label_groups
from jaxsocial.sources.common.listing import refuse_keys
from jaxsocial.sources.common.media_paths import MediaFolder, is_video
from jaxsocial.sources.tables.table import TextTable
from jaxsocial.sources.video_views.options import VideoViewOptions
from jaxsocial.sources.videos import grouped_by_video, list_clips
from jaxsocial.sources.videos.list_file import read_list
from jaxsocial.sources.videos.table import Listing, list_rows, read_headed


def list_videos(source: Path, options: VideoViewOptions) -> Listing:
    """Lists the clips of annotation files, or else of whatever `prepare videos` takes."""
    table = _annotations(source, options)
    if table is None:
        if options.test_file:
            raise UserError(
                f"test_file goes with an annotation file. Give {source} a split column."
            )
        return list_clips(source, options)
    refuse_keys(options, ["columns"], f"{source} has no header row")
    tables = {"": table}
    if options.test_file:
        test_table = _annotations(Path(options.test_file).expanduser(), options)
        if test_table is None:
            raise UserError(f"{options.test_file} is not a file of lines video,label[,label...]")
        tables = {"train": table, "test": test_table}
    items, clips = [], []
    for split, table in tables.items():
        split_items, split_clips, _ = list_rows(table, options)
        items += [replace(item, split=split) for item in split_items]
        clips += split_clips
    items = with_splits(grouped_by_video(items, clips), options)
    return items, clips, label_groups(items, options, {})


def _annotations(path: Path, options: VideoViewOptions) -> TextTable | None:
    if path.is_dir() or is_video(path) or read_headed(path, options):
        return None
    return read_list(path, MediaFolder(path, options.root), multi_label=True)
