"""Reads a list without a header, `path label`, as UCF101, MMAction2 and SlowFast write it."""

import os
import re
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from jaxsocial.errors import UserError
from jaxsocial.extract.decode import VIDEO_SUFFIXES
from jaxsocial.sources.common.listing import children
from jaxsocial.sources.common.media_paths import MediaFolder, is_image, is_video
from jaxsocial.sources.tables.cells import plain_name
from jaxsocial.sources.tables.table import (
    HEADER_WITHIN,
    TextTable,
    parse_number,
    read_lines,
    split_cells,
)

_VIDEO = rf"[^\t]+?(?:{'|'.join(map(re.escape, sorted(VIDEO_SUFFIXES)))})"
# A path may hold spaces and commas if it is quoted, or if a video's suffix shows where it ends.
_LINE = re.compile(
    rf'(?:"([^"]+)"|({_VIDEO})|([^,;|\t]+?(?= *[,;|\t])|\S+))(?: *([,;|\t])| +|$)(.*)',
    re.IGNORECASE,
)


class _Row(NamedTuple):
    path: str
    labels: list[str]
    delimiter: str = ""  # empty for spaces


def read_list(path: Path, folder: MediaFolder, multi_label: bool) -> TextTable | None:
    """Returns the list as a table of `path` and `label`, or None if the file is no list."""
    lines = [(number, line.strip()) for number, line in enumerate(read_lines(path), 1)]
    lines = [(number, line) for number, line in lines if line.strip(',;|\t "') and line[0] != "#"]
    rows = [(number, _split(line, multi_label)) for number, line in lines]

    def is_title(row: tuple[int, _Row]) -> bool:
        name = row[1].path.replace("\\", "/")
        return not is_video(name) and not os.path.exists(folder.resolve(name))

    if all(map(is_title, rows[:HEADER_WITHIN])):
        return None
    # A line with class ids is a clip whose folder is missing, and is reported later.
    titles = list(takewhile(lambda row: is_title(row) and not _has_class_id(row[1]), rows))
    rows = rows[len(titles) :]
    if titles and titles[-1][1].delimiter and _shape(titles[-1][1]) == _shape(rows[0][1]):
        return None  # a header with unusual names
    cells = {}
    for number, (name, labels, _) in rows:
        if any(map(is_video, labels)):
            raise UserError(f"{path}, line {number}: Give one video a line, and then its labels.")
        if len(labels) > 1 and _is_frame_count(labels[0], folder.resolve(name)):
            labels = labels[1:]
        cells[number] = [name, "\n".join(labels)]
    if not multi_label and any("\n" in labels for _, labels in cells.values()):
        _check_ragged(path, cells)
    return TextTable(path, ["path", "label"], cells)


def _split(line: str, multi_label: bool) -> _Row:
    match = _LINE.fullmatch(line)
    if match is None:
        return _Row(line, [])
    name, delimiter, rest = match[1] or match[2] or match[3], match[4], match[5].strip()
    if delimiter:
        return _Row(name, [cell for cell in split_cells(rest, delimiter) if cell], delimiter)
    # Between spaces, words are one class, such as `shake hands`, and numbers are several.
    if multi_label or any(parse_number(word) is not None for word in rest.split()):
        return _Row(name, rest.replace('"', "").split())
    return _Row(name, [rest.strip('"')] if rest else [])


def _shape(row: _Row) -> tuple[str, int]:
    return row.delimiter, len(row.labels)


def _has_class_id(row: _Row) -> bool:
    return bool(row.labels) and all(label.isdecimal() and len(label) < 4 for label in row.labels)


def _is_frame_count(cell: str, clip: Path) -> bool:
    """Tells whether the line is `folder frames label`, the form for folders of frames."""
    if not cell.isdecimal() or not os.path.isdir(clip):
        return False
    return abs(sum(map(is_image, children(clip))) - int(cell)) <= 1


def _check_ragged(path: Path, cells: dict[int, list[str]]) -> None:
    """Asks about several values after a path, which may be times or a split, and not labels."""
    rows = [labels.split("\n") for _, labels in cells.values()]
    kinds = {plain_name(label).isdecimal() for labels in rows for label in labels if label}
    if len(set(map(len, rows))) == 1 or len(kinds) > 1:
        number = next(number for number, (_, labels) in cells.items() if "\n" in labels)
        raise UserError(
            f"{path}, line {number}: Several values follow the path. If all are labels, add "
            "multi_label=true. If not, add a header row, such as path,start,end,label."
        )
