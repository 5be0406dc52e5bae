"""The usual names of the columns in a table of boxes, and how corners and sizes are read."""

import re

import numpy as np
from jaxtyping import Float

from jaxsocial.data.records import Level
from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.options import PERSON_NAMES, BoxColumns
from jaxsocial.sources.tables.cells import plain_name
from jaxsocial.sources.tables.columns import ColumnFinder, Field
from jaxsocial.sources.tables.time_columns import counts_frames, find_time, looks_like_time

FIELDS = {
    "path": Field(
        (
            *("file", "file_name", "file_path", "input"),
            *("video", "video_path", "video_name", "video_id", "sequence"),
            *("image", "image_path", "image_name", "image_id", "photo"),
        )
    ),
    "frame": Field(
        ("frame_id", "frame_index", "frame_idx", "frame_number", "frame_no"), ("frame_num",)
    ),
    "x1": Field(("x_min", "left", "x", "bb_left", "bbox_x", "xtl"), ("bbox_left", "entity_box_x1")),
    "y1": Field(("y_min", "top", "y", "bb_top", "bbox_y", "ytl"), ("bbox_top", "entity_box_y1")),
    "x2": Field(("x_max", "right", "xbr"), ("entity_box_x2",)),
    "y2": Field(("y_max", "bottom", "ybr"), ("entity_box_y2",)),
    "centre_x": Field(("center_x", "x_center", "x_centre", "cx", "xc")),
    "centre_y": Field(("center_y", "y_center", "y_centre", "cy", "yc")),
    "width": Field(("w", "bb_width", "bbox_width", "bbox_w", "box_width")),
    "height": Field(("h", "bb_height", "bbox_height", "bbox_h", "box_height")),
    "image_width": Field(("img_width", "img_w", "frame_width", "video_width")),
    "image_height": Field(("img_height", "img_h", "frame_height", "video_height")),
    "track": Field(
        ("track_id", "tracker_id", "person", "person_id"),
        ("tracking_id", "object_id", "obj_id", "instance_id", "entity_id", "id"),
    ),
    "other": Field(("other_id", "other_track", "other_person", "partner")),
    "score": Field(("confidence", "conf")),
}
LABEL_NAMES: dict[Level, tuple[str, ...]] = {
    "clip": ("label", "labels", "clip_label", "activity", "group_activity"),
    "person": ("person_label", "action", "actions", "action_name", "action_label"),
    "pair": ("pair_label", "relation", "relationship"),
}
_CATEGORY_NAMES = Field(("category_name", "class_name"))
_CATEGORY_IDS = ("category_id", "class_id", "cls", "class_index", "class_idx")
_CATEGORY_LIKE = re.compile(r"\b(class(es)?|cls|categor\w+)\b|^(obj|object) (type|name|label)$")
_SCORE_LIKE = re.compile(r"((det|detection|b?box|obj|object) )?(conf(idence)?|score|prob)s?")
_PERHAPS_CATEGORY = re.compile(r"label( name| id)?|name|type|kind|object")


def landmarks(columns: BoxColumns) -> list[str]:
    """Returns the names that mark the header row."""
    user_names = [name for name in (columns.x1, columns.centre_x) if name]
    return user_names or ["x1", "centre_x", *FIELDS["x1"].names, *FIELDS["centre_x"].names]


def find_box_columns(finder: ColumnFinder, person: tuple[str, ...]) -> None:
    """Assigns the fields of `BoxColumns`, and `category_id` beside a category's name."""
    if "time" in finder.assigned:
        if "frame" in finder.assigned:
            raise UserError(
                f"{finder.section}.time has no effect beside {finder.section}.frame. Give one."
            )
        finder.find({name: field for name, field in FIELDS.items() if name != "frame"})
    else:
        finder.find(FIELDS)
    if finder.is_open("path"):
        finder.choose("path", finder.named(["clip", "clip_id"])[:1])
    if "frame" not in finder.assigned:
        find_time(finder, "time", "(?:middle|key)?(?:frame)?(?:time|timestamp)|t|secs?|seconds")
    _find_category(finder, person)


def ask_about_leftovers(finder: ColumnFinder) -> None:
    """Asks about the free columns whose loss would merge frames or make people of objects."""
    header = finder.table.header

    def is_frame(column: int, name: str) -> bool:
        if re.search(r"\b(image|img|step|frame)", name) and _varies_within_an_input(finder, column):
            return True
        return looks_like_time(finder, column) and counts_frames(header[column])

    if not finder.assigned.keys() & {"frame", "time"}:
        finder.ask("frame", is_frame)
        finder.ask(
            "time",
            lambda i, _: looks_like_time(finder, i) and not counts_frames(header[i]),
            "time in the video",
        )
    finder.ask("track", lambda _, name: name.startswith("track"))
    finder.ask("score", lambda _, name: _SCORE_LIKE.fullmatch(name))

    def is_category(column: int, name: str) -> bool:
        if _CATEGORY_LIKE.search(name):
            return bool(finder.values(column))
        if len(values := finder.values(column)) > 1 and not values.isdisjoint(PERSON_NAMES):
            return True
        return bool(_PERHAPS_CATEGORY.fullmatch(name)) and _varies_within_an_input(finder, column)

    finder.ask("category", is_category, "category that tells people from objects")


def _find_category(finder: ColumnFinder, person: tuple[str, ...]) -> None:
    """Prefers a column of names to one of numbers, which do not say what is a person."""
    if finder.settings["category"] is None:
        return
    people = {name.casefold() for name in person or PERSON_NAMES}

    def values(column: int) -> set[str]:
        return set(map(plain_name, finder.values(column)))

    finder.find({"category": _CATEGORY_NAMES})
    if finder.is_open("category"):
        columns = [
            column
            for column, name in finder.free().items()
            if _CATEGORY_LIKE.search(name) or _PERHAPS_CATEGORY.fullmatch(name)
            if any(not value.isdecimal() for value in values(column) & {*people, *PERSON_NAMES})
        ]
        finder.choose("category", columns)
    numbered = [i for i in finder.named(["class"]) if all(map(str.isdecimal, values(i)))]
    ids = [*finder.named(_CATEGORY_IDS), *numbered]
    if finder.is_open("category") and not ids:
        ids = [i for i in finder.named(["label", "label_id"]) if person and values(i) & people]
    if ids:
        finder.assign("category" if finder.is_open("category") else "category_id", ids[0])


def _varies_within_an_input(finder: ColumnFinder, column: int) -> bool:
    """Tells whether a column can describe boxes, and not just their clip."""
    table = finder.table
    inputs = (table.texts(finder.assigned.get(key)) for key in ("path", "clip"))
    filled = {row for row in zip(*inputs, table.texts(column), strict=True) if row[2]}
    return len(filled) > len({row[:2] for row in filled})


def read_geometry(
    finder: ColumnFinder,
) -> tuple[Float[np.ndarray, "rows 4"], Float[np.ndarray, "rows 2"]]:
    """Returns each row's corners, and the size of its image. They are NaN where it has none."""
    table, assigned = finder.table, finder.assigned

    def both(x: str, y: str) -> np.ndarray | None:
        if x not in assigned or y not in assigned:
            return None
        return np.stack([table.numbers(assigned[key], empty=np.nan) for key in (x, y)], axis=1)

    low, high, centre = both("x1", "y1"), both("x2", "y2"), both("centre_x", "centre_y")
    sides, size = both("width", "height"), both("image_width", "image_height")
    if low is not None and high is not None:
        # Beside corners, width and height are the image's, unless they repeat the box's.
        if (
            size is None
            and sides is not None
            and not (abs(high - low - sides) <= 1).all(where=high > low)
        ):
            size = sides
    elif sides is not None and low is not None:
        high = low + sides
    elif sides is not None and centre is not None:
        low, high = centre - sides / 2, centre + sides / 2
    else:
        raise UserError(
            f"{table.path} needs the columns x1, y1, x2, y2, or x, y, width, height. Name yours "
            f"with {finder.key('x1', 'NAME')}, {finder.key('y1', 'NAME')} and so on."
        )
    corners = np.concatenate([low, high], axis=1)
    empty = np.isnan(corners)
    if (partial := empty.any(1) != empty.all(1)).any():
        raise UserError(
            f"{table.where(partial.argmax())}: The box lacks a number. Give all four, or none."
        )
    return corners, np.full_like(low, np.nan) if size is None else size
