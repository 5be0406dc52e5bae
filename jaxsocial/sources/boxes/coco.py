"""COCO JSON: annotation files, their extension to videos, and detectors' result lists."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.found import (
    Boxes,
    are_people,
    checked_boxes,
    confident,
    corners_of,
    rows_by,
)
from jaxsocial.sources.boxes.options import BoxOptions
from jaxsocial.sources.table import read_json

_TRACK_KEYS = ("track_id", "instance_id", "tracking_id")
_FRAME_KEYS = ("frame_index", "frame_id")


class Image(NamedTuple):
    input: str  # its own name, or its video's
    frame: int = 0
    size: tuple[int, int] | None = None


def read_coco(path: Path, options: BoxOptions) -> dict[str, Boxes]:
    """By image or video. Crowds and boxes marked `ignore` are left out."""
    whole = read_json(path)
    listed = whole.get("annotations") if isinstance(whole, dict) else whole
    if not isinstance(listed, list):
        raise UserError(f"{path} is not COCO JSON: it has no list of annotations or results.")
    index_path = Path(options.coco_images).expanduser() if options.coco_images else path
    index = read_json(index_path) if options.coco_images else whole
    images, names = _index(index_path, index, options) if isinstance(index, dict) else ({}, {})

    def where(row: int) -> str:
        return f"{path}, box {row + 1}"

    rows: list[tuple[Image, str, list[float]]] = []
    with _entries(lambda: where(len(rows))):
        for box in listed:
            image = _id(box["image_id"])
            if images and image not in images:
                raise UserError(f"{where(len(rows))}: {index_path} lists no image {image}.")
            left, top, width, height = box["bbox"]
            ignored = bool(int(box.get("iscrowd") or box.get("ignore") or 0))
            numbers = [left, top, width, height, _track(box), box.get("score", 1), ignored]
            own = images.get(image) or Image(str(box.get("file_name", image)))
            rows.append((own, _id(box.get("category_id", "")), [float(n) for n in numbers]))
    values = np.array([numbers for _, _, numbers in rows]).reshape(-1, 7)
    for row in np.flatnonzero(~np.isfinite(values).all(1)).tolist():
        raise UserError(f"{where(row)}: Its numbers must be finite.")

    ids = [category for _, category, _ in rows]
    # `person` may give numbers where the file has names too.
    named = [n if n in options.person else names.get(n, n) for n in ids]
    is_person = are_people(path, named, options, usual=("1",))
    frame = np.array([image.frame for image, _, _ in rows])
    boxes = checked_boxes(where, frame, corners_of(values[:, :4]), is_person, ids, *values.T[4:6])
    kept = confident(boxes, options) & (values[:, 6] == 0)
    found = {image.input: np.zeros(0, int) for image in images.values()}
    found |= rows_by(image.input for image, _, _ in rows)
    sizes = {image.input: image.size for image in images.values()}
    return {name: boxes.take(own[kept[own]], sizes.get(name)) for name, own in found.items()}


def _index(
    path: Path, index: dict[str, Any], options: BoxOptions
) -> tuple[dict[str, Image], dict[str, str]]:
    """The images and the categories' names, by id."""
    with _entries(lambda: f"{path}, among its images, videos and categories"):
        names = {_id(own["id"]): str(own["name"]).strip() for own in index.get("categories", ())}
        videos = {
            own["id"]: own.get("file_name") or own.get("name") for own in index.get("videos", ())
        }
        images, frames = {}, {}
        for image in index.get("images", ()):
            key, name = _id(image["id"]), str(image["file_name"]).replace("\\", "/")
            size = int(image.get("width") or 0), int(image.get("height") or 0)
            frame = next((int(image[k]) for k in _FRAME_KEYS if k in image), None)
            if frame is not None and "video_id" in image:
                name = str(videos.get(image["video_id"]) or PurePosixPath(name).parent)
                frames[key] = frame
            images[key] = Image(name, 0, size if all(size) else None)
    # Every frame is listed, with boxes or without, so a file that lacks frame 0 counts from 1.
    first = options.first_frame
    first = int(0 not in frames.values()) if first is None else first
    return images | {k: images[k]._replace(frame=n - first) for k, n in frames.items()}, names


def _id(value: Any) -> str:
    """Detectors that keep classes in an array of floats write 1.0 for 1."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _track(box: dict[str, Any]) -> Any:
    for holder in (box, box.get("attributes") or {}):
        for key in _TRACK_KEYS:
            if key in holder and holder[key] is not None:
                return holder[key]
    return -1


@contextmanager
def _entries(where: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{where()}: An entry has no {error}.") from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise UserError(
            f"{where()}: This is not COCO JSON ({error}). A box is "
            '{"image_id": 1, "category_id": 1, "bbox": [left, top, width, height]}.'
        ) from None
