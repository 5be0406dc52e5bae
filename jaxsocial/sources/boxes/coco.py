"""COCO JSON: annotation files, their extension to videos, and result lists, AlphaPose's too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.box_set import BoxSet, group_rows, make_box_set, xywh_to_corners
from jaxsocial.sources.boxes.options import ReadContext
from jaxsocial.sources.tables.table import read_json

_TRACK_KEYS = ("track_id", "instance_id", "tracking_id", "idx")
_FRAME_KEYS = ("frame_index", "frame_id")


class CocoImage(NamedTuple):
    """An image of a COCO file: a photo, or a frame of a video."""

    input: str  # its own name, or its video's
    frame: int = 0
    size: tuple[int, int] | None = None


def read_coco(path: Path, context: ReadContext) -> dict[str, BoxSet]:
    """Returns the boxes of each image or video. Crowds and boxes marked `ignore` are left out."""
    context.used.add("coco_images")
    content = read_json(path)
    entries = content.get("annotations") if isinstance(content, dict) else content
    if not isinstance(entries, list):
        raise UserError(f"{path} is not COCO JSON: it has no list of annotations or results.")
    index_name = context.options.coco_images
    index_path = Path(index_name).expanduser() if index_name else path
    index = read_json(index_path) if index_name else content
    images, names = _index(index_path, index, context) if isinstance(index, dict) else ({}, {})

    def where(row: int) -> str:
        return f"{path}, box {row + 1}"

    rows: list[tuple[CocoImage, str, list[float]]] = []
    with _explaining_errors(lambda: where(len(rows))):
        for box in entries:
            image_id = _id(box["image_id"])
            if images and image_id not in images:
                raise UserError(f"{where(len(rows))}: {index_path} lists no image {image_id}.")
            left, top, width, height = box["box"] if _is_alphapose(box) else box["bbox"]
            ignored = bool(int(box.get("iscrowd") or box.get("ignore") or 0))
            numbers = [left, top, width, height, _track(box), box.get("score", 1), ignored]
            image = images.get(image_id) or CocoImage(str(box.get("file_name", image_id)))
            rows.append((image, _id(box.get("category_id", "")), [float(n) for n in numbers]))
    values = np.array([numbers for _, _, numbers in rows]).reshape(-1, 7)
    if not (finite := np.isfinite(values).all(1)).all():
        raise UserError(f"{where(int(finite.argmin()))}: Its numbers must be finite.")

    track, score, ignored = values.T[4:]
    if entries and _is_alphapose(entries[0]):
        # Without its tracker, AlphaPose gives all the people of an image the same `idx`.
        slots = set(zip((image for image, _, _ in rows), track.tolist(), strict=True))
        track = np.full_like(track, -1) if len(slots) < len(rows) and np.ptp(track) == 0 else track
    ids = [category for _, category, _ in rows]
    is_person = context.are_people(path, [names.get(n, n) for n in ids], ("1",), ids)
    frame = np.array([image.frame for image, _, _ in rows])
    boxes = make_box_set(where, frame, xywh_to_corners(values[:, :4]), is_person, ids, track, score)
    kept = context.confident(boxes, any("score" in box for box in entries)) & (ignored == 0)
    rows_of_input = {image.input: np.zeros(0, int) for image in images.values()}
    rows_of_input |= group_rows(image.input for image, _, _ in rows)
    sizes = {image.input: image.size for image in images.values()}
    return {
        name: boxes.take(indices[kept[indices]], sizes.get(name))
        for name, indices in rows_of_input.items()
    }


def _is_alphapose(box: dict[str, Any]) -> bool:
    return "bbox" not in box and "box" in box and "keypoints" in box


def _index(
    path: Path, index: dict[str, Any], context: ReadContext
) -> tuple[dict[str, CocoImage], dict[str, str]]:
    """Returns the images and the names of the categories, by id."""
    with _explaining_errors(lambda: f"{path}, among its images, videos and categories"):
        names = {_id(c["id"]): str(c["name"]).strip() for c in index.get("categories", ())}
        videos = {v["id"]: v.get("file_name") or v.get("name") for v in index.get("videos", ())}
        images, frames = {}, {}
        for image in index.get("images", ()):
            key, name = _id(image["id"]), str(image["file_name"]).replace("\\", "/")
            size = int(image.get("width") or 0), int(image.get("height") or 0)
            frame = next((int(image[k]) for k in _FRAME_KEYS if k in image), None)
            if frame is not None and "video_id" in image:
                name = str(videos.get(image["video_id"]) or PurePosixPath(name).parent)
                frames[key] = frame
            images[key] = CocoImage(name, 0, size if all(size) else None)
    # Every frame is listed, with boxes or without, so a file that lacks frame 0 counts from 1.
    first = context.first_frame(int(0 not in frames.values())) if frames else 0
    return images | {k: images[k]._replace(frame=n - first) for k, n in frames.items()}, names


def _id(value: object) -> str:
    """Returns an id as text. Detectors that keep classes in a float array write 1.0 for 1."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _track(box: dict[str, Any]) -> float:
    for holder in (box, box.get("attributes") or {}):
        for key in _TRACK_KEYS:
            if key in holder and holder[key] is not None:
                track = holder[key]  # which AlphaPose may wrap in lists
                return float(np.ravel(track).item() if isinstance(track, list) else track)
    return -1


@contextmanager
def _explaining_errors(where: Callable[[], str]) -> Iterator[None]:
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
