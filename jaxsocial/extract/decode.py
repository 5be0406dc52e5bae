"""Decodes frames in the same way from a video, a folder of frames or a single image."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float64, Int32, UInt8

from jaxsocial.errors import UserError
from jaxsocial.extract.media.images import image_size, read_image
from jaxsocial.extract.media.video import (
    Pixels,
    count_frames,
    read_video,
    video_frames,
    video_times,
)
from jaxsocial.extract.sampling import Size, spread

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".asf", ".avi", ".flv", ".gif", ".h264", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"}
    | {".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m"}
)
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif"}
    | {".tiff", ".webp"}
)
ASSUMED_FPS = 25.0  # of input that states no frame rate, unless the key `fps` gives one


@dataclass(frozen=True)
class Clip:
    """A video, a folder of frames or an image. A video may be cut to [start, end) in seconds."""

    path: Path
    start: float | None = None
    end: float | None = None
    fps: float | None = None  # of a folder of frames; a video states its own


@dataclass(frozen=True)
class Frames:
    """The sampled frames of a clip, upright and scaled."""

    size: Size  # as shown, before scaling
    source_frames: Int32[np.ndarray, " frames"]
    pixels: list[UInt8[np.ndarray, "height width 3"]]


def read_frames(clip: Clip, frames: int, scaled: Callable[[Size], Size]) -> Frames:
    """Returns at most `frames` frames, evenly spread over the clip.

    `scaled` maps the size at which the clip is shown to the size that its pixels are to have.
    """
    path = Path(clip.path)
    images = _images_of(clip)
    if not images:
        return Frames(*read_video(path, clip.start, clip.end, frames, scaled))
    numbers = spread(len(images), frames)
    _, sizes, pixels = zip(*image_frames(images, numbers, scaled), strict=True)
    return Frames(sizes[0], numbers, list(pixels))


def frame_times(clip: Clip) -> tuple[int, Float64[np.ndarray, " frames"]]:
    """Returns the number of the clip's first frame and each frame's seconds, without decoding."""
    if images := _images_of(clip):
        return 0, np.arange(len(images)) / (clip.fps or ASSUMED_FPS)
    return video_times(Path(clip.path), clip.start, clip.end)


def each_frame(
    path: Path, numbers: Int32[np.ndarray, " frames"] | None, scaled: Callable[[Size], Size]
) -> Iterator[tuple[int, Size, Pixels]]:
    """Yields the number, shown size and pixels of each of the ascending `numbers` that exists.

    If `numbers` is None, it yields every frame.
    """
    if images := _image_files(Path(path)):
        return image_frames(images, numbers, scaled)
    return video_frames(Path(path), numbers, scaled)


def image_frames(
    files: Sequence[Path], numbers: np.ndarray | None, scaled: Callable[[Size], Size]
) -> Iterator[tuple[int, Size, Pixels]]:
    """Yields what `each_frame` does, for a list of image files. All get the size of the first."""
    size = image_size(files[0])
    for number in range(len(files)) if numbers is None else numbers[numbers < len(files)].tolist():
        yield number, size, read_image(files[number], scaled(size))


def probe(path: Path) -> dict[str, int]:
    """Returns the number of `frames` as decoded, and the `width` and `height` as shown."""
    path = Path(path)
    width, height = read_frames(Clip(path), 1, lambda _: (32, 32)).size
    frames = len(_image_files(path)) or count_frames(path)
    return {"frames": frames, "width": width, "height": height}


def _images_of(clip: Clip) -> list[Path]:
    images = _image_files(Path(clip.path))
    if images and (clip.start or clip.end is not None):
        raise UserError(f"{clip.path}: Images have no times. Leave start and end empty.")
    return images


def _image_files(path: Path) -> list[Path]:
    """Returns the images that `path` stands for, in natural order. A video has none."""
    if not path.exists():
        raise UserError(f"{path}: No such file or folder.")
    if not path.is_dir():
        return [path] if path.suffix.lower() in IMAGE_SUFFIXES else []
    images = [
        file
        for file in path.iterdir()
        if file.suffix.lower() in IMAGE_SUFFIXES and not file.name.startswith(".")
    ]
    if not images:
        raise UserError(f"{path}: This folder holds no images. Name a video or a folder of frames.")
    return sorted(images, key=_natural_order)


def _natural_order(file: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", file.stem.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name
