"""Lists clips from a table of paths, labels and, optionally, times, splits and groups."""

import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from jaxsocial.data.records import LabelGroup
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip
from jaxsocial.sources.common.listing import Item, refuse_keys
from jaxsocial.sources.common.media_paths import (
    MediaFolder,
    is_video,
    read_paths,
    refuse_web_addresses,
)
from jaxsocial.sources.tables.columns import SPLIT_FIELDS, ColumnFinder, Field
from jaxsocial.sources.tables.label_cells import CLASS_LIKE, TableOptions, read_clip_labels
from jaxsocial.sources.tables.table import TextTable, find_table, locate, no_header
from jaxsocial.sources.tables.time_columns import find_span, read_spans
from jaxsocial.sources.videos.list_file import read_list

Listing = tuple[list[Item], list[Clip], dict[str, LabelGroup]]

_PATH = Field(
    ("video_path", "file_path", "file", "filename", "video_file", "video", "clip"),
    (
        *("media_file", "media_file_path", "media_file_name", "clip_path", "video_name"),
        *("clip_name", "video_url", "video_id", "youtube_id"),
    ),
)
# The last two are SRIV's groups.
_LABEL = re.compile(r"labels?( .*|[0-9]+)?|.* labels?|class(es)?|(subjective|objective)( .*)?")
_REMARK = re.compile(
    r"(note|comment|remark|description|id|index|name|title|url|annotation id)s?|unnamed [0-9]+"
    r"|fps|duration.*"
)


@dataclass(frozen=True)
class VideoColumns:
    """The user's names for the table's columns. Empty means a usual name, and None no column."""

    path: str = ""
    label: tuple[str, ...] = ()
    start: str | None = ""
    end: str | None = ""
    duration: str | None = ""
    split: str | None = ""
    group: str | None = ""


@dataclass(frozen=True)
class VideoOptions(TableOptions):
    """The keys of `prepare videos`, besides those of the extraction."""

    columns: VideoColumns = field(default_factory=VideoColumns)


def list_table(path: Path, options: VideoOptions) -> Listing:
    """Returns the items, their clips, and the label group that the header lists, if any."""
    table = read_headed(path, options)
    if table is None and not options.columns.path:
        table = read_list(path, MediaFolder(path, options.root), options.multi_label)
        if table:
            refuse_keys(options, ["columns"], f"{path} has no header row")
    if table is None:
        raise no_header(path, options.columns.path or "path", "columns.path")
    return list_rows(table, options)


def read_headed(path: Path, options: VideoOptions) -> TextTable | None:
    """Reads the table if it has a header."""
    user_name = options.columns.path
    return find_table(path, [user_name] if user_name else ["path", *_PATH.names], is_data=is_video)


def list_rows(table: TextTable, options: VideoOptions) -> Listing:
    """Returns a table's items, their clips, and the label group that its header lists, if any."""
    finder = ColumnFinder(table, asdict(options.columns))
    finder.find({"path": _PATH, **SPLIT_FIELDS})
    if "path" not in finder.assigned:
        raise finder.which("path")
    labels = [table.index(name) for name in options.columns.label] or _named_labels(finder)
    find_span(finder)
    finder.ask_about_splits()
    if not options.columns.label:
        labels = _label_columns(finder, labels)
    finder.report_ignored()

    refuse_web_addresses(table, finder.assigned["path"])
    names, folder = (
        read_paths(table, finder.assigned["path"]),
        MediaFolder(table.path, options.root),
    )
    videos = [folder.resolve(name) for name in names]
    starts, ends = (np.nan_to_num(times).tolist() for times in read_spans(finder, videos))
    splits, groups = (table.texts(finder.assigned.get(key)) for key in SPLIT_FIELDS)
    classes, stored = read_clip_labels(table, labels, options)
    items, clips = [], []
    for row, line in enumerate(table.rows):
        name, start, end = names[row], starts[row], ends[row]
        clip = Clip(videos[row], start or None, end or None)
        if end and not videos[row].suffix and not os.path.exists(videos[row]):
            # Kinetics is distributed as clips that are cut already, and named after their times.
            cut = folder.resolve(f"{name}_{start:06.0f}_{end:06.0f}")
            clip = Clip(cut) if os.path.exists(cut) else clip
        if start or end:
            name += f"#t={start:.10g}" + (f",{end:.10g}" if end else "")
        row_labels = {key: cells[row] for key, cells in classes.items()}
        items.append(Item(name, locate(table.path, line), row_labels, splits[row], groups[row]))
        clips.append(clip)
    return items, clips, stored


def _named_labels(finder: ColumnFinder) -> list[int]:
    names = [finder.table.header[i] for i, name in finder.free().items() if _LABEL.fullmatch(name)]
    columns = [finder.table.index(name) for name in names]  # refuses two of one name
    finder.take(columns)
    return columns


def _label_columns(finder: ColumnFinder, named: list[int]) -> list[int]:
    """Returns the columns that are named as labels, or else the only one that can be labels."""
    table = finder.table
    others = {i: name for i, name in finder.free().items() if not _REMARK.fullmatch(name)}
    class_like = [i for i, name in others.items() if CLASS_LIKE.fullmatch(name)]
    class_like = _distinct(table, named, class_like)
    candidates = named + class_like or list(others)
    if not candidates:
        raise UserError(f"{table.path} has no label column. Add one named 'label'.")
    if candidates != named and len(candidates) > 1:
        all_columns = finder.key("label", ",".join(table.header[i] for i in candidates))
        first = finder.key("label", ",".join(table.header[i] for i in named or candidates[:1]))
        raise UserError(
            f"{table.path}: Say which columns hold labels, as in {first} or, for all that may, "
            f"{all_columns}"
        )
    finder.take(candidates)
    return candidates


def _distinct(table: TextTable, named: list[int], columns: list[int]) -> list[int]:
    """Drops each column that only renames the classes of another, keeping names over numbers."""

    def renames(column: int, other: int) -> bool:
        pairs = set(zip(table.texts(column), table.texts(other), strict=True))
        return len(pairs) == len(dict(pairs)) == len({second for _, second in pairs})

    kept: list[int] = []
    for column in sorted(columns, key=lambda i: "".join(table.texts(i)).isdecimal()):
        if not any(renames(column, other) for other in named + kept):
            kept.append(column)
    return kept
