"""Draws what `predict --render` makes: a picture or video for each input, and one page for all."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxsocial.data.records import Scene, Schema
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip, each_frame, frame_times
from jaxsocial.models.figures import Edges, Figure, Weights
from jaxsocial.prediction.inputs import RENDERED, Piece
from jaxsocial.prediction.render import cards, paint
from jaxsocial.prediction.render.marks import (
    PLAIN,
    GroupsLayer,
    Layer,
    Mark,
    PairsLayer,
    PeopleLayer,
    Tag,
    marks_of,
)
from jaxsocial.prediction.render.movie import Movie, MovieFrame, movie_frames
from jaxsocial.prediction.render.page import Page
from jaxsocial.prediction.render.scene_view import SceneView
from jaxsocial.prediction.scorer import Scored, Scorer
from jaxsocial.prediction.text import ranked
from jaxsocial.prediction.user_files import free_name, partial_name, publish, replacing

NEAR_SECONDS = 0.51  # further from any frame that the model saw, no box is drawn
BLANK_SECONDS = 0.25  # for each frame of a scene without pixels


class Renderer:
    """The folder of `--render`, with its page."""

    def __init__(self, folder: Path, scorer: Scorer, inputs: Sequence[Path]) -> None:
        if folder.exists() and not folder.is_dir():
            raise UserError(f"--render {folder} is a file. Name a folder.")
        if folder.resolve() in {path.resolve() for path in inputs}:
            raise UserError(f"--render {folder} would add pictures to a clip. Name another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.scorer, self.page = folder, scorer, Page(folder, scorer.model)

    def drawing(self, piece: Piece) -> "closing[Drawing]":
        """Returns an input's drawing, whose files are named after the input and the run."""
        source = piece.dataset or Path(piece.name).absolute()
        identity = (self.scorer.model.path, source, piece.input[1])
        digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:8]
        stem = re.sub(r"[^\w-]+", "_", Path(piece.name).stem)[:40].lstrip("-")
        return closing(Drawing(self, f"{stem}-{digest}{RENDERED}", piece))

    def write_page(self, failures: list[dict[str, str]]) -> Path:
        """Writes the page of all drawings and the `failures`, and returns its path."""
        return self.page.write(failures)


def _headline(scores: dict[str, float], schema: Schema) -> list[tuple[str, float]]:
    """Returns the clip's best label in the group with the most classes, which says the most."""
    groups = schema.groups("clip")
    if len(groups) > 1:
        finest = max(groups, key=lambda name: len(groups[name].names))
        scores = {label: score for label, score in scores.items() if label.startswith(f"{finest}/")}
    return ranked(scores)[:1] if groups else []


def _save(picture: Image.Image, path: Path, **options: int) -> Path:
    """Writes a JPEG at `path`, or beside it if the user has edited that file."""
    path = free_name(path)
    with replacing(path) as partial:
        picture.save(partial, "JPEG", **options)
    return path


class Overlay:
    """The layers and the caption that go on the frames of a clip or segment."""

    def __init__(self, scored: Scored, figures: Sequence[Figure]) -> None:
        answer = scored.answer
        self.view = SceneView(scored) if isinstance(scored.record, Scene) else None
        best = [] if "nobody" in answer else _headline(answer["scores"], scored.spec.schema)
        self._caption = [Tag(0, 0, PLAIN, f"{s:.0%}", label, "below") for label, s in best]
        groups, pairs = answer.get("groups", {}), answer.get("pairs", [])
        weights = [figure for figure in figures if isinstance(figure, Weights)]
        edges = [figure for figure in figures if isinstance(figure, Edges)]
        plainest = sorted(groups, key=lambda name: sum(map(len, groups[name])))
        self._layers: list[Layer] = [
            *map(GroupsLayer, plainest[:1]),
            *edges[:1],
            *[figure for figure in weights if figure.pair is None or len(pairs) == 1][:1],
            PairsLayer(pairs),
            PeopleLayer(named=True),
        ]

    def marks(self, source_frame: int, seconds: np.ndarray | None = None) -> list[Mark]:
        """Returns the marks of a frame of the source. `seconds` holds each frame's time."""
        if self.view is None:
            return [*self._caption]
        frame, boxes = self.view.between(source_frame)
        if seconds is not None:
            times = seconds.take([source_frame, self.view.source_frames[frame]], mode="clip")
            if np.ptp(times) > NEAR_SECONDS:
                return [*self._caption]
        return [*marks_of(self.view, frame, self._layers, boxes), *self._caption]


class Drawing:
    """The picture and video of one input. A segment is painted once the next one begins."""

    def __init__(self, renderer: Renderer, stem: str, piece: Piece) -> None:
        self._renderer, self._piece, self._stem = renderer, piece, stem
        clip = Clip(piece.picture, fps=piece.fps) if piece.picture else None
        self._seconds = frame_times(clip)[1] if clip else None
        self._movie: Movie | None = None
        self._partial_movie = partial_name(self._file(".mp4"))
        self._frames: Iterator[MovieFrame] = iter(())
        self._next: MovieFrame | None = None
        self._last: tuple[Overlay, tuple[float, float]] | None = None
        self._stills: dict[int, Image.Image] = {}

    def add(self, scored: Scored, span: tuple[float, float] | None) -> None:
        """Adds the answer of the next segment, or with no `span` that of the whole input."""
        overlay = Overlay(scored, self._renderer.scorer.explain(scored))
        if self._last and span:
            self._paint_until((self._last[1][1] + span[0]) / 2)
        elif frames := self._movie_frames(overlay.view):
            self._movie, self._frames, self._next = Movie(self._partial_movie), frames, next(frames)
        self._last = overlay, span or (0, np.inf)

    def finish(self, prediction: dict[str, Any], key: Scored) -> list[str]:
        """Writes the files, adds the input to the page, and returns the paths of the files."""
        figures, files = self._renderer.scorer.explain(key), []
        overlay = Overlay(key, figures)
        view = overlay.view
        if self._movie:
            self._paint_until(np.inf)
            self._movie.finish()
            files.append(free_name(self._file(".mp4")))
            publish(self._partial_movie, files[-1])
        if view or self._seconds is not None:
            number = int(view.source_frames[view.key]) if view else self._middle(prediction)
            picture = paint.smoothly_painted(self._still(number, view), overlay.marks(number))
            files.append(_save(picture, self._file(".jpg"), quality=90, subsampling=0))
        self._renderer.page.add(
            prediction,
            files,
            lambda: cards.cards_of(key, figures, view, lambda n: self._frame(n, view)),
        )
        return list(map(str, files))

    def close(self) -> None:
        """Removes a video that was not finished."""
        if self._movie:
            self._movie.close()
        self._partial_movie.unlink(missing_ok=True)

    def _middle(self, prediction: dict[str, Any]) -> int:
        """Returns the frame in the middle of the key segment, or of the whole input."""
        assert self._seconds is not None
        if "timeline" not in prediction:
            return len(self._seconds) // 2
        key = prediction["timeline"][prediction["key_segment"]]
        return int(abs(self._seconds - (key["start"] + key["end"]) / 2).argmin())

    def _movie_frames(self, view: SceneView | None) -> Iterator[MovieFrame] | None:
        if self._piece.picture and self._seconds is not None:
            return (
                movie_frames(self._piece.picture, self._seconds) if len(self._seconds) > 1 else None
            )
        if view is None or len(view.frames) < 2:
            return None
        numbers = enumerate(view.source_frames[view.frames].tolist())
        return (
            MovieFrame(n, index * BLANK_SECONDS, paint.blank(view.size)) for index, n in numbers
        )

    def _paint_until(self, seconds: float) -> None:
        assert self._last
        overlay, (start, end) = self._last
        while self._movie and (frame := self._next) and frame.seconds < seconds:
            within = start - 1e-3 <= frame.seconds <= end
            marks = overlay.marks(frame.number, self._seconds) if within else []
            self._movie.write(paint.painted(frame.image, marks), frame.seconds)
            self._next = next(self._frames, None)

    def _still(self, number: int, view: SceneView | None) -> Image.Image:
        if not self._piece.picture:
            assert view
            return paint.blank(view.size)
        if number not in self._stills:
            decoded = [*each_frame(self._piece.picture, np.array([number]), paint.picture_size)]
            if not decoded:
                raise UserError(f"{self._piece.picture}: Frame {number} cannot be decoded.")
            self._stills[number] = Image.fromarray(decoded[0][2])
        return self._stills[number]

    def _frame(self, number: int, view: SceneView | None) -> cards.Backdrop:
        """Saves a frame with nothing on it, for the page to draw on."""
        if self._seconds is None:
            return cards.Backdrop(None, None)
        file = self._file("") / f"{number}.jpg"
        file.parent.mkdir(exist_ok=True)
        file = _save(self._still(number, view), file, quality=82)
        seconds = self._seconds.take(number, mode="clip") if len(self._seconds) > 1 else None
        return cards.Backdrop(f"{self._stem}/{file.name}", seconds)

    def _file(self, suffix: str) -> Path:
        return self._renderer.folder / f"{self._stem}{suffix}"
