"""YOLO labels: a file an image, of lines `class cx cy width height [confidence] [track]`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import yaml

from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.box_set import BoxSet, make_box_set
from jaxsocial.sources.boxes.options import ReadContext
from jaxsocial.sources.common.listing import children
from jaxsocial.sources.tables.table import locate, parse_number, read_rows, read_text

_BOX = 5  # numbers: the class, the centre and the sides
_POSE = 17 * 3  # numbers that a pose model writes after the box: COCO's joints
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "labels.txt", "_darknet.labels")
# What exports keep beside the labels: names of classes, lists of images and notes.
_COMPANION = re.compile(r"(classes|labels|train|val|valid|test|readme.*)\.txt|notes\.json", re.I)


def is_companion(path: Path) -> bool:
    """Tells whether a file is one that exports keep beside the labels."""
    return bool(_COMPANION.fullmatch(path.name))


def is_yolo(path: Path) -> bool:
    """Tells YOLO labels by their first line. In MOT text, the second number is a whole one."""
    if path.suffix.lower() != ".txt":
        return False
    cells = read_text(path).lstrip().partition("\n")[0].split()
    numbers = [number for cell in cells if (number := parse_number(cell)) is not None]
    if len(numbers) < max(len(cells), _BOX) or not all(-1 < n < 2 for n in numbers[1:_BOX]):
        return False
    return len(numbers) == _BOX or numbers[1] % 1 != 0


def read_yolo(root: Path, files: Sequence[Path], context: ReadContext) -> list[BoxSet]:
    """Returns each file's boxes. All are read together, as one file may not show the layout."""
    sources, rows = [], []
    for number, file in enumerate(files):
        for line, cells in read_rows(file).items():
            sources.append((number, line))
            rows.append(_numbers(cells, file, line))

    def where(row: int) -> str:
        return locate(files[sources[row][0]], sources[row][1])

    values = np.array(rows).reshape(-1, _BOX + 2)
    file_of = np.array([number for number, _ in sources], int)
    score, track = _score_and_track(values[:, _BOX:], file_of)
    centres, sides = values[:, 1:3], values[:, 3:_BOX]
    invalid = (values[:, 0] % 1 != 0) | (abs(values[:, 1:_BOX]) >= 2).any(1)
    if (invalid := invalid | (score < 0) | (score > 1) | (track % 1 != 0)).any():
        raise _not_a_label(where(int(invalid.argmax())))

    names_in = cache(lambda folder: _class_names(folder, root))
    names_of = [names_in(file.parent) for file in files]
    ids = [f"{number:.0f}" for number in values[:, 0].tolist()]
    names = [names_of[file].get(n, n) for file, n in zip(file_of.tolist(), ids, strict=True)]
    is_person = context.are_people(root, names, ids=ids)
    corners = np.concatenate([centres - sides / 2, centres + sides / 2], axis=1)
    has_scores = not np.isnan(score).all()
    score = np.nan_to_num(score, nan=1)
    boxes = make_box_set(where, np.zeros(len(ids)), corners, is_person, ids, track, score)
    boxes = replace(boxes, in_fractions=True)
    kept = np.flatnonzero(context.confident(boxes, has_scores))
    starts = np.searchsorted(file_of[kept], np.arange(1, len(files)))
    return [boxes.take(indices) for indices in np.split(kept, starts)]


def _numbers(cells: list[str], file: Path, line: int) -> list[float]:
    """Returns the class, the box and the two numbers after it, which are NaN if absent."""
    if len(cells) >= _BOX + _POSE:
        cells = cells[:_BOX] + cells[_BOX + _POSE :]
    numbers = [n for cell in cells if (n := parse_number(cell)) is not None and abs(n) < np.inf]
    if not _BOX <= len(numbers) == len(cells) <= _BOX + 2:
        raise _not_a_label(locate(file, line))
    return numbers + [np.nan] * (_BOX + 2 - len(numbers))


def _score_and_track(extra: np.ndarray, file_of: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Splits the numbers after the box. A lone one is a track if whole and unique in its image."""
    score, track = extra.T
    lone = ~np.isnan(score) & np.isnan(track)
    slots = set(zip(file_of[lone].tolist(), score[lone].tolist(), strict=True))
    is_whole = np.isnan(track).all() and not (score[lone] % 1).any()
    if is_whole and (len(slots) == lone.sum() or score[lone].max() > 1):
        score, track = track, score
    return score, np.nan_to_num(track, nan=-1)


def _not_a_label(where: str) -> UserError:
    return UserError(
        f"{where}: A YOLO label is 'class cx cy width height', in fractions of the image, and then "
        "perhaps a confidence and a track. Polygons and turned boxes are not read: export boxes."
    )


def _class_names(folder: Path, root: Path) -> dict[str, str]:
    """Finds the names of the classes in the labels' folder or above it, within their dataset."""
    folder, root = folder.absolute(), root.absolute()
    folders = [folder, *folder.parents]
    # A dataset keeps its names above `labels/train` or `train/labels`.
    top = folders.index(root) if root in folders else 0
    if any(above.name in ("labels", "obj_train_data") for above in folders[:2]):
        top = max(top, 2)
    for above in folders[: top + 1]:
        for name in _NAME_LISTS:
            if (above / name).is_file():
                lines = read_text(above / name).strip().splitlines()
                return {str(number): line.strip() for number, line in enumerate(lines)}
        for file in children(above):
            if file.suffix.lower() in (".yaml", ".yml") and (names := _yaml_names(file)):
                return names
    return {}


def _yaml_names(path: Path) -> dict[str, str]:
    text = read_text(path)
    if not re.search(r"^names\s*:", text, re.MULTILINE):
        return {}
    try:
        names = yaml.load(text, yaml.BaseLoader)["names"]  # every value stays text
    except (yaml.YAMLError, KeyError, TypeError, RecursionError):
        raise UserError(f"{path} is not valid YAML, so its class names cannot be read.") from None
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise UserError(f"{path}: 'names' must list the classes, as in names: [person, ball].")
    return names
