"""Finds a table's columns of boxes under their usual names, and reads corners and sizes."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.found import PERSON_NAMES
from jaxsocial.sources.boxes.options import BoxColumns
from jaxsocial.sources.table import Table, column_key

NAMES = {
    "path": (
        *("file", "file_name", "file_path", "input"),
        *("video", "video_path", "video_name", "video_id", "sequence"),
        *("image", "image_path", "image_name", "image_id", "photo"),
    ),
    "frame": ("frame_id", "frame_index", "frame_idx", "frame_number", "frame_no"),
    "x1": ("x_min", "left", "x", "bb_left", "bbox_x", "xtl"),
    "y1": ("y_min", "top", "y", "bb_top", "bbox_y", "ytl"),
    "x2": ("x_max", "right", "xbr"),
    "y2": ("y_max", "bottom", "ybr"),
    "centre_x": ("center_x", "x_center", "x_centre", "cx", "xc"),
    "centre_y": ("center_y", "y_center", "y_centre", "cy", "yc"),
    "width": ("w", "bb_width", "bbox_width", "bbox_w", "box_width"),
    "height": ("h", "bb_height", "bbox_height", "bbox_h", "box_height"),
    "image_width": ("img_width", "img_w", "frame_width", "video_width"),
    "image_height": ("img_height", "img_h", "frame_height", "video_height"),
    "track": ("track_id", "tracker_id", "person", "person_id", "id"),
    "other": ("other_id", "other_track", "other_person", "partner"),
    "category": ("category_id", "category_name", "class_id", "class_name"),
    "score": ("confidence", "conf"),
}
_PERHAPS_CATEGORY = ("class", "label", "name", "type", "object")


def landmarks(columns: BoxColumns) -> list[str]:
    """Names that mark the header row."""
    given = [name for name in (columns.x1, columns.centre_x) if name]
    return given or ["x1", "centre_x", *NAMES["x1"], *NAMES["centre_x"]]


def find_columns(table: Table, columns: BoxColumns, taken: set[int]) -> dict[str, int]:
    """The place of each field that the table has. A column serves one field at most."""
    places = {f: table.place(name) for f in NAMES if (name := getattr(columns, f))}

    def free() -> Table:
        return without(table, {*taken, *places.values()})

    for field, usual in NAMES.items():
        if getattr(columns, field) == "" and (place := free().find(field, "", usual)) is not None:
            places[field] = place
    if "path" not in places and (place := free().find("clip", "", ("clip_id",))) is not None:
        places["path"] = place
    if "category" not in places and columns.category is not None:
        for place, name in enumerate(free().header):
            if column_key(name) in _PERHAPS_CATEGORY and _holds_categories(table, place):
                places["category"] = place
    for field in ("frame", "track"):
        if field not in places and getattr(columns, field) == "":
            refuse_look_alike(free(), field)
    return places


def refuse_look_alike(free: Table, field: str) -> None:
    """Dropping `frame_nr` or `split1` unasked would merge frames, or leak test data."""
    for name in free.header:
        if column_key(name).startswith(field):
            raise UserError(
                f"{free.path}: Is '{name}' the {field}? If so, add columns.{field}={name}; to "
                f"ignore it, add columns.{field}=none."
            )


def without(table: Table, places: set[int]) -> Table:
    """The table with these columns' names blanked, so that no search finds them."""
    return replace(table, header=["" if i in places else n for i, n in enumerate(table.header)])


def _holds_categories(table: Table, place: int) -> bool:
    cells = {cell.casefold() for cell in table.texts(place)}
    numbered = column_key(table.header[place]) == "class" and all(map(str.isdecimal, cells - {""}))
    return numbered or not cells.isdisjoint(PERSON_NAMES)


def read_geometry(
    table: Table, places: dict[str, int]
) -> tuple[Float[np.ndarray, "rows 4"], Float[np.ndarray, "rows 2"]]:
    """Each row's corners, and the size of its image. NaN where it has none."""

    def both(x: str, y: str) -> np.ndarray | None:
        if x not in places or y not in places:
            return None
        return np.stack([table.numbers(places[key], empty=np.nan) for key in (x, y)], axis=1)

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
    elif sides is not None and (low is not None or centre is not None):
        low = centre - sides / 2 if low is None else low  # type: ignore[operator]
        high = low + sides
    else:
        raise UserError(
            f"{table.path} needs the columns x1, y1, x2, y2, or x, y, width, height. Name yours "
            "with columns.x1=NAME, columns.y1=NAME and so on."
        )
    corners = np.concatenate([low, high], axis=1)
    size = np.full_like(low, np.nan) if size is None else size
    empty = np.isnan(corners)
    for row in np.flatnonzero(empty.any(1) != empty.all(1)):
        raise UserError(f"{table.where(row)}: The box lacks a number. Give all four, or none.")
    if not empty.all() and np.nanmax(corners) < 2:  # fractions, which may leave the image a little
        for row in np.flatnonzero(~empty.all(1) & np.isnan(size).any(1)):
            raise UserError(
                f"{table.where(row)}: The boxes are fractions of the image. Give them in pixels, "
                "or add the columns image_width and image_height."
            )
        corners *= np.tile(size, 2)
    return corners, size
