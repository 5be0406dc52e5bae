"""Turns users' inputs into records, in the way that the model's dataset was made."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from jaxsocial.data.records import Record, Scene, Schema, Views
from jaxsocial.data.spec import BatchSpec
from jaxsocial.data.store import Dataset, codec
from jaxsocial.errors import UserError, unknown
from jaxsocial.prediction.segments import Segmenting
from jaxsocial.sources import FORMATS, import_format
from jaxsocial.sources.common.listing import children

if TYPE_CHECKING:
    from jaxsocial.extract.decode import Clip
    from jaxsocial.extract.given import Boxed
    from jaxsocial.extract.pipeline import Extractor
    from jaxsocial.prediction.model import BoundModel
    from jaxsocial.sources.boxes.given import GivenBoxes

ARRAYS = ".npz"
RENDERED = ".explained"  # marks what `--render` makes, which a folder never gives as input

Input = str | os.PathLike[str] | Record | Dataset  # what `predict` takes


class FailedInput(NamedTuple):
    """An input that could not be read, and why."""

    input: str
    error: str

    @classmethod
    def of(cls, path: object, error: Exception) -> "FailedInput":
        """Returns the failure of `path`, with a message that names the file."""
        message = str(error)
        return cls(str(path), message if Path(str(path)).name in message else f"{path}: {message}")


File = Path | FailedInput  # a folder of frames counts as one


class ReadOptions(NamedTuple):
    """How the user wants files to be read."""

    segmenting: Segmenting
    boxes: "GivenBoxes | None"
    fps: float | None  # of folders of frames
    is_only_file: bool = False  # boxes then need not name their file

    @property
    def needs_video(self) -> bool:
        """Whether the user has set an option that only a video or photo can follow."""
        return self.segmenting.is_requested or self.boxes is not None


class Piece(NamedTuple):
    """A record to score: a whole input, or a segment of one."""

    input: tuple[int, int]  # the index of its file or dataset, and its index in there
    name: str
    record: Record | FailedInput
    picture: Path | None = None  # the video, folder of frames or photo
    span: tuple[float, float] | None = None  # of a segment, in seconds
    facts: Mapping[str, Any] = {}  # that its reader adds to the prediction
    fps: float | None = None  # of a folder of frames
    dataset: Path | None = None  # that it comes from
    schema: Schema | None = None  # of that dataset


def expand(path: Path, files: Set[str], frames: Set[str]) -> list[File]:
    """Returns a file itself, or the files with a suffix among `files` in and below a folder.

    A folder that has none of them, but has images with a suffix among `frames`, is one clip.
    """
    if not os.path.exists(path):  # which, unlike pathlib, never raises
        return [FailedInput.of(path, UserError(f"{path} does not exist."))]
    if not path.is_dir():
        return [path]
    kinds = ", ".join(sorted(files | frames))
    nothing = UserError(f"{path} holds no file that this run reads: {kinds}.")
    return list(_walk(path, files, frames, set())) or [FailedInput.of(path, nothing)]


def _walk(folder: Path, files: Set[str], frames: Set[str], visited: set[Path]) -> Iterator[File]:
    if folder.resolve() in visited:  # by way of a link
        return
    visited.add(folder.resolve())
    try:
        entries = [entry for entry in children(folder) if RENDERED not in entry.suffixes[-2:]]
    except OSError as error:
        yield FailedInput.of(folder, error)
        return
    suffixes = {entry.suffix.lower() for entry in entries}
    if suffixes & frames and not suffixes & files:
        yield folder
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry, files, frames, visited)
        elif entry.suffix.lower() in files:
            yield entry


def _guarded(index: int, origin: object, pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Yields the pieces, and then the failure if reading fails.

    That loses a video whole, and a table or dataset from that row on.
    """
    row = 0
    try:
        for piece in pieces:
            row = piece.input[1] if piece.span else piece.input[1] + 1
            yield piece
    except (UserError, OSError) as error:
        yield Piece((index, row), str(origin), FailedInput.of(origin, error))


def prepared_pieces(
    index: int, prepared: Record | Dataset, spec: BatchSpec, options: ReadOptions
) -> Iterator[Piece]:
    """Returns the pieces of a record or a dataset, which need no extraction."""
    name = str(prepared.path) if isinstance(prepared, Dataset) else f"record {index}"

    def pieces() -> Iterator[Piece]:
        if options.needs_video:
            raise UserError(f"{name} is already prepared. Leave out --boxes, --segment, --stride.")
        if isinstance(prepared, Dataset):
            yield from _dataset_pieces(index, prepared, spec)
        else:
            yield Piece((index, 0), name, _checked(name, prepared, spec))

    return _guarded(index, name, pieces())


def _dataset_pieces(index: int, dataset: Dataset, spec: BatchSpec) -> Iterator[Piece]:
    from jaxsocial.extract.retimed import at_rate_of

    schema = replace(dataset.schema, labels=spec.schema.labels)  # its own labels do not matter
    spec.check_dataset(dataset.path, schema)
    records = at_rate_of(spec.schema, dataset)
    for row, name in enumerate(dataset.index.name.tolist()):
        record = replace(records[row], labels={})
        if isinstance(record, Scene) and not dataset.schema.groups("pair"):
            record = _with_pairs(name, record, spec.schema)
        yield Piece((index, row), name, record, dataset=dataset.path, schema=schema)


def _checked(name: str, record: Record, spec: BatchSpec) -> Record:
    """Returns the part of a user's record that the model reads, or raises a `UserError`."""
    schema = replace(spec.schema, feature_dtype="float32")
    if isinstance(record, Views) != schema.is_views:
        wanted = "Views" if schema.is_views else "Scene"
        raise UserError(f"{name} is a {type(record).__name__}, and this model reads a {wanted}.")
    record = replace(record, labels={})
    if isinstance(record, Scene):
        _check_widths(name, record, spec)
        record = replace(
            record,
            box_features=_float32(record.box_features) if schema.box_width else None,
            frame_features=_float32(record.frame_features) if schema.frame_width else None,
            pair_features=_float32(record.pair_features) if schema.pair_width else None,
            images=record.images if schema.image_size else (),
        )
    codec.check(name, record, schema)
    return _with_pairs(name, record, schema) if isinstance(record, Scene) else record


def _float32(features: np.ndarray | None) -> np.ndarray | None:
    return None if features is None else np.asarray(features, np.float32)


def _check_widths(name: str, scene: Scene, spec: BatchSpec) -> None:
    features = scene.box_features, scene.frame_features
    spec.check_features(name, *(0 if x is None else x.shape[-1] for x in features))


def _with_pairs(name: str, scene: Scene, schema: Schema) -> Scene:
    """Pairs all people of a scene that lists no pairs, if the model can score those."""
    if len(scene.pairs) or not schema.groups("pair") or schema.pair_width:
        return scene
    from jaxsocial.extract.given import with_all_pairs

    return with_all_pairs(name, scene)


class _WholeClip(NamedTuple):
    number: int  # among the inputs
    path: Path
    source: "Clip | Boxed"


class SceneReader:
    """Reads videos, photos, folders of frames and `.npz` files as scenes."""

    def __init__(self, model: "BoundModel") -> None:
        self.model, self.schema = model, model.spec.schema

    def expand(self, path: Path) -> list[File]:
        """Returns the files that a path stands for."""
        if self.schema.extraction is None:
            return expand(path, {ARRAYS}, set())
        from jaxsocial.extract.decode import IMAGE_SUFFIXES, VIDEO_SUFFIXES

        if self.model.spec.frames == 1:
            return expand(path, {ARRAYS} | VIDEO_SUFFIXES | IMAGE_SUFFIXES, set())
        return expand(path, {ARRAYS} | VIDEO_SUFFIXES, IMAGE_SUFFIXES)

    def pieces(self, files: Iterable[tuple[int, File]], options: ReadOptions) -> Iterator[Piece]:
        """Yields the pieces of the numbered files in order.

        Whole clips in a row go to the extractor together, which decodes ahead.
        """
        plans = (self._plan(index, path, options) for index, path in files)
        for is_whole, alike in itertools.groupby(plans, lambda plan: isinstance(plan, _WholeClip)):
            if not is_whole:
                yield from itertools.chain.from_iterable(cast(Iterable[Iterator[Piece]], alike))
                continue
            ahead, behind = itertools.tee(cast(Iterable[_WholeClip], alike))
            scenes = self._extractor.attempts(clip.source for clip in ahead)
            for scene, (index, path, _) in zip(scenes, behind, strict=True):
                record = FailedInput.of(path, scene) if isinstance(scene, UserError) else scene
                yield Piece((index, 0), str(path), record, path, fps=self._fps(options))

    def _plan(self, index: int, path: File, options: ReadOptions) -> _WholeClip | Iterator[Piece]:
        """Returns a clip for the extractor to take whole, or else the file's pieces."""
        if isinstance(path, FailedInput):
            return iter([Piece((index, 0), path.input, path)])
        if path.suffix.lower() == ARRAYS and not path.is_dir():
            return _guarded(index, path, self._arrays(index, path, options))
        from jaxsocial.extract.decode import Clip
        from jaxsocial.extract.given import Boxed

        clip, boxes, model = Clip(path, fps=self._fps(options)), options.boxes, self.model
        source: Clip | Boxed = clip
        try:
            self._check_reads_videos(path)
            if boxes is not None:
                source = Boxed(clip, boxes.of(path, options.is_only_file).scene())
            cut = options.segmenting.for_clip(clip, model.clip_seconds, model.clip_frames)
        except (UserError, OSError) as error:
            return iter([Piece((index, 0), str(path), FailedInput.of(path, error))])
        if cut is None:
            return _WholeClip(index, path, source)
        return _guarded(index, path, self._segments(index, clip, source, *cut))

    def _fps(self, options: ReadOptions) -> float | None:
        return options.fps or (self.schema.extraction or {}).get("fps")

    def _check_reads_videos(self, path: Path) -> None:
        if self.schema.extraction is None:
            raise UserError(
                f"{self.model.path or 'The model'} was trained on features that jaxsocial did not "
                f"extract, so it cannot read videos or photos such as {path}. Give it an .npz file "
                "of the same features."
            )

    def _segments(
        self, index: int, clip: "Clip", source: "Clip | Boxed", length: float, stride: float
    ) -> Iterator[Piece]:
        for start, end, scene in self._extractor.segments(source, length, stride):
            yield Piece((index, 0), str(clip.path), scene, clip.path, (start, end), fps=clip.fps)

    def _arrays(self, index: int, path: Path, options: ReadOptions) -> Iterator[Piece]:
        from jaxsocial.sources.features import read_scenes

        if options.needs_video:
            raise UserError(f"{path} holds whole clips. Leave out --boxes, --segment and --stride.")
        if self.schema.image_size or self.schema.pair_width:
            raise UserError(f"This run reads pixels, which {path} lacks. Give it a photo or video.")
        for row, (name, scene) in enumerate(read_scenes(path)):
            _check_widths(name, scene, self.model.spec)
            scene = _with_pairs(name, replace(scene, labels={}), self.schema)
            yield Piece((index, row), name, scene)

    @cached_property
    def _extractor(self) -> "Extractor":
        from jaxsocial.extract.pipeline import Extractor

        return Extractor.for_schema(self.schema)


class ViewsReader:
    """Reads files as views, through the format that made the model's dataset.

    The format's module gives `read_inputs`, `INPUT_SUFFIXES` and, optionally, `describe_inputs`.
    """

    def __init__(self, model: "BoundModel") -> None:
        self.schema, owner = model.spec.schema, str(model.path or "The model")
        name = (self.schema.extraction or {}).get("format")
        if name is None:
            raise UserError(
                f"{owner} does not record the format of its input. Give it a prepared dataset."
            )
        if name not in FORMATS:
            raise unknown("format", name, FORMATS, owner)
        self._format = import_format(name)

    def expand(self, path: Path) -> list[File]:
        """Returns the files that a path stands for."""
        return expand(path, self._format.INPUT_SUFFIXES, set())

    def pieces(self, files: Iterable[tuple[int, File]], options: ReadOptions) -> Iterator[Piece]:
        """Yields the pieces of the numbered files in order."""
        if options.boxes is not None:
            raise UserError("This run reads no boxes. Leave out --boxes.")
        for index, path in files:
            if isinstance(path, FailedInput):
                yield Piece((index, 0), path.input, path)
            else:
                yield from _guarded(index, path, self._read(index, path, options.segmenting))

    def _read(self, index: int, path: Path, segmenting: Segmenting) -> Iterator[Piece]:
        from jaxsocial.extract.decode import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Clip, frame_times
        from jaxsocial.extract.sampling import sliding_spans

        is_video = path.suffix.lower() in VIDEO_SUFFIXES
        picture = path if is_video or path.suffix.lower() in IMAGE_SUFFIXES else None
        if is_video and (cut := segmenting.for_clip(Clip(path))):
            for start, end in sliding_spans(*frame_times(Clip(path)), *cut)[0]:
                [(name, views)] = self._format.read_inputs(path, self.schema, start, end)
                yield Piece((index, 0), name, views, picture, (start, end))
            return
        describe = getattr(self._format, "describe_inputs", None)
        descriptions = describe(path, self.schema) if describe else itertools.repeat({})
        rows = zip(self._format.read_inputs(path, self.schema), descriptions, strict=False)
        for row, ((name, views), description) in enumerate(rows):
            facts = {key: value for key, value in description.items() if key != "picture"}
            record = replace(views, labels={})
            yield Piece(
                (index, row), name, record, description.get("picture", picture), None, facts
            )
