"""Users' files become records, in the way that a run's dataset was made."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from jaxsocial.data.records import Record
from jaxsocial.errors import UserError, unknown
from jaxsocial.prediction.segments import Cutting
from jaxsocial.sources import FORMATS, import_format
from jaxsocial.sources.common.listing import children

RENDERED = ".explained"  # marks what `--render` makes, which a folder never gives as input


class Failure(NamedTuple):
    input: str
    error: str

    @classmethod
    def of(cls, path: object, error: Exception) -> "Failure":
        """With a message that names the file."""
        message = str(error)
        return cls(str(path), message if Path(str(path)).name in message else f"{path}: {message}")


def expand(path: Path, files: Set[str], frames: Set[str]) -> list[Path | Failure]:
    """A file itself, or those with the suffixes `files` in and below a folder.

    A folder that has none of them, but has `frames`, is itself one clip.
    """
    if not os.path.exists(path):  # which, unlike pathlib, never raises
        return [Failure.of(path, UserError(f"{path} does not exist."))]
    if not path.is_dir():
        return [path]
    kinds = ", ".join(sorted(files | frames))
    nothing = Failure.of(path, UserError(f"{path} holds no file that this run reads: {kinds}."))
    return list(_walk(path, files, frames, set())) or [nothing]


def _walk(
    folder: Path, files: Set[str], frames: Set[str], visited: set[Path]
) -> Iterator[Path | Failure]:
    if folder.resolve() in visited:  # by way of a link
        return
    visited.add(folder.resolve())
    try:
        entries = [own for own in children(folder) if RENDERED not in own.suffixes[-2:]]
    except OSError as error:
        yield Failure.of(folder, error)
        return
    suffixes = {own.suffix.lower() for own in entries}
    if suffixes & frames and not suffixes & files:
        yield folder
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry, files, frames, visited)
        elif entry.suffix.lower() in files:
            yield entry


if TYPE_CHECKING:
    from jaxsocial.extract.decode import Clip
    from jaxsocial.extract.given import Boxed
    from jaxsocial.extract.pipeline import Extractor
    from jaxsocial.prediction.model import BoundModel
    from jaxsocial.sources.boxes.given import GivenBoxes

ARRAYS = ".npz"


class Request(NamedTuple):
    """How the user wants the inputs read."""

    cutting: Cutting
    boxes: "GivenBoxes | None"
    fps: float | None  # of folders of frames


class _WholeClip(NamedTuple):
    place: int
    path: Path
    source: "Clip | Boxed"


class Piece(NamedTuple):
    """A record to score: a whole input, or a segment of one."""

    input: tuple[int, int]  # the place of its file, and its place in that file
    name: str
    record: Record | Failure
    picture: Path | None = None  # the video, folder of frames or photo
    span: tuple[float, float] | None = None  # of a segment, in seconds
    facts: Mapping[str, Any] = {}  # that its reader adds to the prediction
    fps: float | None = None  # of a folder of frames


def _guarded(place: int, path: Path, pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Ends with the failure, if there is one. A video is then lost whole, and a table's rest."""
    number = 0
    try:
        for piece in pieces:
            number = piece.input[1] + (piece.span is None)
            yield piece
    except (UserError, OSError) as error:
        yield Piece((place, number), str(path), Failure.of(path, error))


class SceneReader:
    def __init__(self, model: "BoundModel") -> None:
        self.model, self.schema = model, model.spec.schema

    def expand(self, path: Path) -> list[Path | Failure]:
        if self.schema.extraction is None:
            return expand(path, {ARRAYS}, set())
        from jaxsocial.extract.decode import IMAGE_SUFFIXES, VIDEO_SUFFIXES

        if self.model.spec.frames == 1:
            return expand(path, {ARRAYS} | VIDEO_SUFFIXES | IMAGE_SUFFIXES, set())
        return expand(path, {ARRAYS} | VIDEO_SUFFIXES, IMAGE_SUFFIXES)

    def pieces(self, paths: Sequence[Path | Failure], request: Request) -> Iterator[Piece]:
        """Yields the pieces of all inputs in order.

        Whole clips in a row go to the extractor together, which decodes ahead.
        """
        plans = (
            self._plan(place, path, request, len(paths) == 1) for place, path in enumerate(paths)
        )
        for is_whole, alike in itertools.groupby(plans, lambda plan: isinstance(plan, _WholeClip)):
            if not is_whole:
                yield from itertools.chain.from_iterable(cast(Iterable[Iterator[Piece]], alike))
                continue
            asked, behind = itertools.tee(cast(Iterable[_WholeClip], alike))
            scenes = self._extractor.attempts(plan.source for plan in asked)
            for scene, (place, path, _) in zip(scenes, behind, strict=True):
                record = Failure.of(path, scene) if isinstance(scene, UserError) else scene
                yield Piece((place, 0), str(path), record, path, fps=self._fps(request))

    def _plan(
        self, place: int, path: Path | Failure, request: Request, only: bool
    ) -> _WholeClip | Iterator[Piece]:
        if isinstance(path, Failure):
            return iter([Piece((place, 0), path.input, path)])
        cutting, boxes, _ = request
        if path.suffix.lower() == ARRAYS and not path.is_dir():
            has_video_options = cutting.is_asked or boxes is not None
            return _guarded(place, path, self._arrays(place, path, has_video_options))
        from jaxsocial.extract.decode import Clip
        from jaxsocial.extract.given import Boxed

        clip = Clip(path, fps=self._fps(request))
        try:
            self._check_reads_videos(path)
            source = clip if boxes is None else Boxed(clip, boxes.of(path, only).scene())
            cut = cutting.of(clip, self.model.clip_seconds, self.model.clip_frames)
        except (UserError, OSError) as error:
            return iter([Piece((place, 0), str(path), Failure.of(path, error))])
        if cut is None:
            return _WholeClip(place, path, source)
        return _guarded(place, path, self._segments(place, clip, source, *cut))

    def _fps(self, request: Request) -> float | None:
        return request.fps or (self.schema.extraction or {}).get("fps")

    def _check_reads_videos(self, path: Path) -> None:
        if self.schema.extraction is None:
            raise UserError(
                f"{self.model.path or 'The model'} was trained on features that jaxsocial did not "
                f"extract, so it cannot read videos or photos such as {path}. Give it an .npz file "
                "of the same features."
            )

    def _segments(
        self, place: int, clip: "Clip", source: "Clip | Boxed", length: float, stride: float
    ) -> Iterator[Piece]:
        for start, end, scene in self._extractor.segments(source, length, stride):
            yield Piece((place, 0), str(clip.path), scene, clip.path, (start, end), fps=clip.fps)

    def _arrays(self, place: int, path: Path, has_video_options: bool) -> Iterator[Piece]:
        from jaxsocial.sources.features import read_scenes

        if has_video_options:
            raise UserError(f"{path} holds whole clips. Leave out --boxes, --segment and --stride.")
        if self.schema.image_size or self.schema.pair_width:
            raise UserError(f"This run reads pixels, which {path} lacks. Give it a photo or video.")
        for number, (name, scene) in enumerate(read_scenes(path)):
            features = (scene.box_features, scene.frame_features)
            widths = (0 if own is None else own.shape[-1] for own in features)
            self.model.spec.check_features(name, *widths)
            if self.schema.groups("pair"):
                from jaxsocial.extract.given import with_all_pairs

                scene = with_all_pairs(name, scene)
            yield Piece((place, number), name, replace(scene, labels={}))

    @cached_property
    def _extractor(self) -> "Extractor":
        from jaxsocial.extract.pipeline import Extractor

        return Extractor.for_schema(self.schema)


class ViewsReader:
    """Through the format's `read_inputs`, `INPUT_SUFFIXES` and, if any, `describe_inputs`."""

    def __init__(self, model: "BoundModel") -> None:
        self.schema = model.spec.schema
        name = (self.schema.extraction or {}).get("format")
        if name is None:
            raise UserError(
                f"{model.path or 'The model'} does not record the format of its input. Use evaluate."
            )
        if name not in FORMATS:
            raise unknown("format", name, FORMATS, str(model.path or ""))
        self._format = import_format(name)

    def expand(self, path: Path) -> list[Path | Failure]:
        return expand(path, self._format.INPUT_SUFFIXES, set())

    def pieces(self, paths: Sequence[Path | Failure], request: Request) -> Iterator[Piece]:
        if request.boxes is not None:
            raise UserError("This run reads no boxes. Leave out --boxes.")
        for place, path in enumerate(paths):
            if isinstance(path, Failure):
                yield Piece((place, 0), path.input, path)
            else:
                yield from _guarded(place, path, self._read(place, path, request.cutting))

    def _read(self, place: int, path: Path, cutting: Cutting) -> Iterator[Piece]:
        from jaxsocial.extract.decode import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Clip, frame_times
        from jaxsocial.extract.sampling import sliding_spans

        is_video = path.suffix.lower() in VIDEO_SUFFIXES
        picture = path if is_video or path.suffix.lower() in IMAGE_SUFFIXES else None
        if is_video and (cut := cutting.of(Clip(path))):
            for start, end in sliding_spans(*frame_times(Clip(path)), *cut)[0]:
                [(name, views)] = self._format.read_inputs(path, self.schema, start, end)
                yield Piece((place, 0), name, views, picture, (start, end))
            return
        describe = getattr(self._format, "describe_inputs", None)
        about = describe(path, self.schema) if describe else itertools.repeat({})
        read = zip(self._format.read_inputs(path, self.schema), about, strict=False)
        for number, ((name, views), own) in enumerate(read):
            facts = {key: value for key, value in own.items() if key != "picture"}
            record = replace(views, labels={})
            yield Piece((place, number), name, record, own.get("picture", picture), None, facts)
