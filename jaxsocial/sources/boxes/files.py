"""Reads a file of boxes in any of the formats, or a folder of such files."""

from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from jaxsocial.errors import UserError
from jaxsocial.sources.boxes import yolo
from jaxsocial.sources.boxes.box_set import BoxSet, join_frames
from jaxsocial.sources.boxes.coco import read_coco
from jaxsocial.sources.boxes.columns import LABEL_NAMES, ask_about_leftovers, find_box_columns
from jaxsocial.sources.boxes.layouts import read_layout
from jaxsocial.sources.boxes.mot import read_mot
from jaxsocial.sources.boxes.options import ReadContext
from jaxsocial.sources.boxes.rows import gather
from jaxsocial.sources.common.listing import children
from jaxsocial.sources.common.media_paths import is_image, is_video, read_paths
from jaxsocial.sources.tables.columns import ColumnFinder
from jaxsocial.sources.tables.table import TextTable, read_text
from jaxsocial.sources.tables.workbook import WORKBOOK_SUFFIXES

_SUFFIXES = (".txt", ".csv", ".tsv", ".json", *WORKBOOK_SUFFIXES)
_MOT_FILES = ("gt/gt.txt", "det/det.txt")
# Exports put these folders around their files. They are no part of an input's name.
_EXPORT_FOLDERS = ("labels", "obj_train_data", "annotations")


class InputBoxes(NamedTuple):
    """The boxes of one video or image, with the names under which they were found."""

    file: str  # the name of its file within the folder, without the suffix
    name: str  # what the file calls the input; empty if the file is named after it
    boxes: BoxSet
    is_image: bool  # which may be a photo, or a frame of a video


def read_box_files(path: Path, context: ReadContext) -> list[InputBoxes]:
    """Returns the boxes of each input that a file, or a folder of files, describes."""
    files = _list_files(path) if path.is_dir() else {path: _name_of(path)}
    sources = []
    if any(map(yolo.is_yolo, files)):
        files = {file: name for file, name in files.items() if not yolo.is_companion(file)}
        # An empty file is an image with nobody in it.
        labels = [file for file in files if yolo.is_yolo(file) or _is_empty_text(file)]
        for file, boxes in zip(labels, yolo.read_yolo(path, labels, context), strict=True):
            sources.append(InputBoxes(files.pop(file), "", boxes, is_image=True))
    for file, file_name in files.items():
        if file.suffix.lower() == ".json":
            sources += _read_json(file, file_name, context, in_folder=path.is_dir())
        else:
            sources += _read_text(file, file_name, context)
    return sources


def _read_json(
    path: Path, file_name: str, context: ReadContext, in_folder: bool
) -> list[InputBoxes]:
    inputs = read_coco(path, context)
    if in_folder and inputs and all(map(str.isdecimal, inputs)):
        return [InputBoxes(file_name, "", _as_frames(path, inputs, context), is_image=False)]
    return [
        InputBoxes(
            file_name, name, boxes, (is_image(name) or name.isdecimal()) and not boxes.frame.any()
        )
        for name, boxes in inputs.items()
    ]


def _as_frames(file: Path, images: dict[str, BoxSet], context: ReadContext) -> BoxSet:
    """Joins a result list that is named after its input, and whose image ids are frames."""
    if "0" not in images and context.options.first_frame is None:
        raise UserError(f"{file}: Say which image_id is frame one: first_frame=0 or first_frame=1.")
    first = context.first_frame(0)
    if min(map(int, images)) < first:
        raise UserError(f"{file} has an image_id below first_frame={first}. Lower that.")
    return join_frames({int(number) - first: boxes for number, boxes in images.items()})


def _read_text(path: Path, file_name: str, context: ReadContext) -> list[InputBoxes]:
    table = read_layout(path, context)
    if not isinstance(table, TextTable):
        return [InputBoxes(file_name, "", read_mot(path, table, context), is_image=False)]
    finder = ColumnFinder(table, asdict(context.options.columns), context.section)
    find_box_columns(finder, context.options.person)
    ask_about_leftovers(finder)
    has_actions = bool(finder.named([*LABEL_NAMES["person"], "action_id"]))
    column = finder.assigned.get("path")
    names = table.texts(None) if column is None else read_paths(table, column)
    has_frames = bool(finder.assigned.keys() & {"frame", "time"})
    sources = []
    for name, rows in gather(finder, names, context, has_actions).items():
        is_numbered = not has_frames and name[-1:].isdecimal() and not is_video(name)
        is_still = is_numbered or (is_image(name) and not rows.boxes.frame.any())
        sources.append(InputBoxes(file_name, name, rows.boxes, is_still))
    return sources


def _is_empty_text(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and not read_text(path).strip()


def _list_files(folder: Path) -> dict[Path, str]:
    """Returns a folder's files of boxes, each with its name. The folder may be a MOT sequence."""
    for name in _MOT_FILES:
        if (folder / name).is_file():
            return {folder / name: folder.absolute().name}
    files: dict[Path, str] = {}
    for path in children(folder):
        if path.is_dir():
            is_sequence = any((path / name).is_file() for name in _MOT_FILES)
            prefix = "" if is_sequence or path.name in _EXPORT_FOLDERS else f"{path.name}/"
            files |= {file: prefix + name for file, name in _list_files(path).items()}
        elif path.suffix.lower() in _SUFFIXES:
            files[path] = path.stem
    return files


def _name_of(file: Path) -> str:
    is_mot = f"{file.absolute().parent.name}/{file.name}" in _MOT_FILES
    return file.absolute().parent.parent.name if is_mot else file.stem
