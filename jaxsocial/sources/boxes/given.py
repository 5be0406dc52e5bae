"""Finds each input's boxes among those that the user gives."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.box_set import BoxSet, frames_at, in_pixels, join_frames
from jaxsocial.sources.boxes.files import InputBoxes, read_box_files
from jaxsocial.sources.boxes.options import BoxOptions, ReadContext
from jaxsocial.sources.common.listing import children, folded
from jaxsocial.sources.common.media_paths import is_image, is_video

__all__ = ["BoxOptions", "GivenBoxes", "read_boxes"]

_LAST_NUMBER = re.compile(r"([0-9]{1,9})$")
_FRAME_OF = re.compile(r"(.+?)(?:[-_ .]frame)?[-_ .][0-9]{1,12}", re.IGNORECASE)  # walk_12
_FRAME_WORDS = ("frame", "img", "image")


def read_boxes(
    path: Path,
    options: BoxOptions = BoxOptions(),  # noqa: B008  # it is frozen
    *,
    section: str = "columns",
    fps: float | None = None,
) -> "GivenBoxes":
    """Reads a file of boxes, or a folder of files that are named after their inputs.

    `section` is the key under which the command takes `options.columns`. `fps` is the frame rate
    of folders of frames, for a table that gives times.
    """
    path, context = Path(path).expanduser(), ReadContext(options, section)
    sources = read_box_files(path, context)
    if not sources:
        raise UserError(f"{path} holds no boxes. Give a table, COCO JSON, MOT text or YOLO labels.")
    if any(_number(source) is not None for source in sources):
        context.used.add("first_frame")  # the images may be a video's frames
    context.finish(path, [source.boxes for source in sources])
    return GivenBoxes(path, sources, context, fps)


class GivenBoxes:
    """A lookup of the user's boxes by the name of their input."""

    def __init__(
        self, path: Path, sources: Sequence[InputBoxes], context: ReadContext, fps: float | None
    ) -> None:
        self.path, self._reading, self._fps = path, context, fps
        self._sources = _by_name(path, sources)
        self._all = _Names(path, self._sources)
        self._clips = _Names(path, [n for n, s in self._sources.items() if not s.is_image])
        self._frames: dict[str, list[InputBoxes]] = defaultdict(list)  # by the video they may be of
        for source in sources:
            for name in _videos_of(source):
                self._frames[name].append(source)
        self._videos = _Names(path, self._frames)
        self._has_zero = any(_number(source) == 0 for source in sources)

    def of(self, input: str | Path, only: bool = False) -> BoxSet:
        """Returns the boxes of a video, image or folder of frames, in pixels and frames.

        `only` says that this is the sole input, so that a file that names no input belongs to it.
        """
        path = Path(input).absolute()
        boxes = self._find(path, only)
        if boxes is None:
            names = list(self._sources)
            listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
            raise UserError(
                f"{self.path} has no boxes for {input}, only for: {listed}. Name it there by its "
                "path, or its file name."
            )
        if boxes.in_milliseconds:
            times, time_of_box = np.unique(boxes.frame, return_inverse=True)
            frames = frames_at(times, path, self.path, self._fps, self._reading.section)
            boxes = replace(boxes, frame=frames[time_of_box], in_milliseconds=False)
        return in_pixels(boxes, path, self.path)

    def _find(self, path: Path, only: bool) -> BoxSet | None:
        sources = self._sources
        if (name := (self._all if is_image(path) else self._clips).match(path)) is not None:
            return sources[name].boxes
        if only and len(sources) == 1 and not self.path.is_dir():
            [source] = sources.values()
            if not source.name and (is_image(path) or not source.is_image):
                return source.boxes
        if is_image(path):
            return None
        if path.is_dir():
            images = enumerate(filter(is_image, children(path)))
            names = {number: name for number, file in images if (name := self._all.match(file))}
            if names:
                return join_frames({number: sources[name].boxes for number, name in names.items()})
        if (name := self._videos.match(path)) is not None:
            return self._as_video(self._frames[name], path, is_named_after=True)
        if only and all(_number(source) is not None for source in sources.values()):
            return self._as_video(list(sources.values()), path, is_named_after=False)
        return None

    def _as_video(
        self, images: list[InputBoxes], video: Path, is_named_after: bool
    ) -> BoxSet | None:
        """Joins images whose names end in the numbers of a video's frames."""
        stems = {_image_stem(image).rstrip("0123456789") for image in images}
        frames = {_number(image) or 0: image.boxes for image in images}
        if len(frames) < len(images) or len(stems) > 1:
            return None
        # Ultralytics names a frame's labels after the video, and counts from 1.
        is_ultralytics = not images[0].name and stems == {f"{_stem(video.name)}_"}
        if self._reading.options.first_frame is None and not (
            (self._has_zero and (is_named_after or not _prefix(images[0]))) or is_ultralytics
        ):
            raise UserError(
                f"{self.path} has boxes for numbered images. If they are the frames of {video}, "
                "add first_frame=0 or first_frame=1."
            )
        first = self._reading.first_frame(0 if self._has_zero else 1)
        if min(frames) < first:
            raise UserError(f"{self.path} has a frame {min(frames)}, before first_frame={first}.")
        return join_frames({number - first: boxes for number, boxes in frames.items()})


class _Names:
    """A matcher of paths to names that never gives two inputs the same name."""

    def __init__(self, file: Path, names: Iterable[str]) -> None:
        self._file = file
        self._owners: dict[str, Path] = {}
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_stem[_stem(name)].append(name)

    def match(self, path: Path) -> str | None:
        """Returns the name with the input's stem that agrees with the most of its path."""
        if path.name == "img1" and path.is_dir():  # where a MOT sequence keeps its frames
            path = path.parent
        stem = _stem(path.name)
        names = self._by_stem.get(stem, [])
        if not names and is_image(path) and (number := _LAST_NUMBER.search(stem)):
            image_id = str(int(number[1]))  # COCO's file names end in the image's id
            names = [name for name in self._by_stem.get(image_id, []) if name == image_id]
        ranks = {name: _agreement(name, path) for name in names}
        # `train/1.jpg` is not `test/1.jpg`.
        ranks = {name: rank for name, rank in ranks.items() if rank[0] or not _folders(name)}
        best = [name for name, rank in ranks.items() if rank == max(ranks.values())]
        if not best:
            return None
        owner = self._owners.setdefault(best[0], path)
        if len(best) > 1 or owner.resolve() != path.resolve():
            one, other = best[:2] if len(best) > 1 else (owner, path)
            raise UserError(
                f"{self._file} does not tell {one} from {other}. Name inputs there by their paths."
            )
        return best[0]


def _by_name(path: Path, sources: Sequence[InputBoxes]) -> dict[str, InputBoxes]:
    """Indexes the sources. Where files name their images alike, each file's name goes in front."""
    images = [source.name for source in sources if source.name and source.is_image]
    are_alike = len(set(images)) < len(images)
    named: dict[str, InputBoxes] = {}
    for source in sources:
        name = source.name or source.file
        if are_alike and source.name and source.is_image:
            name = f"{source.file}/{name}"
        if named.setdefault(name, source) is not source:
            raise UserError(f"{path} has boxes of '{name}' twice, as in {source.file}.")
    return named


def _videos_of(source: InputBoxes) -> set[str]:
    """Returns the names of the videos of which a numbered image may be a frame.

    They come from the image's file, from the folders around it and from its own name.
    """
    if _number(source) is None:
        return set()
    file, image = PurePosixPath(source.file), PurePosixPath(source.name or source.file)
    names = {file, *file.parents, image.parent} - {image}
    if prefix := _prefix(source):
        names.add(image.parent / prefix)
    return {name.as_posix() for name in names if name.name}


def _prefix(image: InputBoxes) -> str:
    """Returns the `walk` of `walk_12.jpg`."""
    match = _FRAME_OF.fullmatch(_image_stem(image))
    return match[1] if match and match[1] not in _FRAME_WORDS else ""


def _number(source: InputBoxes) -> int | None:
    """Returns the number in which the name of an image ends."""
    match = _LAST_NUMBER.search(_image_stem(source)) if source.is_image else None
    return int(match[1]) if match else None


def _image_stem(image: InputBoxes) -> str:
    return _stem(image.name or image.file)


def _stem(name: str) -> str:
    path = PurePosixPath(folded(name))
    return path.stem if is_image(path) or is_video(path) else path.name


def _folders(name: str) -> list[str]:
    """Returns the folders of a name, from the innermost."""
    parts = PurePosixPath(folded(name)).parent.parts
    return [part for part in reversed(parts) if part not in ("/", "..")]


def _agreement(name: str, path: Path) -> tuple[int, bool]:
    """Returns in how many folders a name agrees with a path, and whether in the suffix."""
    same = [a == b for a, b in zip(_folders(name), _folders(path.as_posix()), strict=False)]
    return [*same, False].index(False), PurePosixPath(name).suffix.lower() == path.suffix.lower()
