"""`predict --render`: a picture or video for each input, and one page for all."""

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
from jaxsocial.prediction.inputs import RENDERED, Failure, Piece
from jaxsocial.prediction.outputs import free_name, partial_name, publish, replacing
from jaxsocial.prediction.render import cards, paint
from jaxsocial.prediction.render.marks import (
    PLAIN,
    Groups,
    Layer,
    Mark,
    Pairs,
    People,
    Tag,
    marks_of,
)
from jaxsocial.prediction.render.movie import Movie, Shot, shots_of
from jaxsocial.prediction.render.page import Page
from jaxsocial.prediction.render.stage import Stage
from jaxsocial.prediction.scorer import Answered, Scorer
from jaxsocial.prediction.text import ranked

NEAR_SECONDS = 0.51  # further from any frame that the model saw, no box is drawn
BLANK_SECONDS = 0.25  # for each frame of a scene without pixels


class Renderer:
    def __init__(self, folder: Path, scorer: Scorer, inputs: Sequence[Path | Failure]) -> None:
        if folder.exists() and not folder.is_dir():
            raise UserError(f"--render {folder} is a file. Name a folder.")
        if folder.resolve() in {own.resolve() for own in inputs if isinstance(own, Path)}:
            raise UserError(f"--render {folder} would add pictures to a clip. Name another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.scorer, self.page = folder, scorer, Page(folder, scorer.model)

    def drawing(self, piece: Piece) -> "closing[Drawing]":
        """Names the files after the input and the run, so that they replace no other's."""
        whose = (self.scorer.model.path, Path(piece.name).absolute(), piece.input[1])
        digest = hashlib.sha256(ascii(whose).encode()).hexdigest()[:8]
        stem = re.sub(r"[^\w-]+", "_", Path(piece.name).stem)[:40].lstrip("-")
        return closing(Drawing(self, f"{stem}-{digest}{RENDERED}", piece))

    def write_page(self, failures: list[dict[str, str]]) -> Path:
        return self.page.write(failures)


def _headline(scores: dict[str, float], schema: Schema) -> list[tuple[str, float]]:
    """The clip's best label, of the group that has the most classes and so says the most."""
    groups = schema.groups("clip")
    if len(groups) > 1:
        finest = max(groups, key=lambda name: len(groups[name].names))
        scores = {label: own for label, own in scores.items() if label.startswith(f"{finest}/")}
    return ranked(scores)[:1] if groups else []


def _save(picture: Image.Image, path: Path, **options: int) -> Path:
    """Writes a JPEG at `path`, or beside it if the user has edited that file."""
    path = free_name(path)
    with replacing(path) as partial:
        picture.save(partial, "JPEG", **options)
    return path


class Overlay:
    """All that goes on the frames of a clip or segment at once."""

    def __init__(self, answered: Answered, shown: Sequence[Figure]) -> None:
        answer = answered.answer
        self.stage = Stage(answered) if isinstance(answered.record, Scene) else None
        best = [] if "nobody" in answer else _headline(answer["scores"], answered.spec.schema)
        self._caption = [Tag(0, 0, PLAIN, f"{s:.0%}", label, "below") for label, s in best]
        groups, pairs = answer.get("groups", {}), answer.get("pairs", [])
        weights = [own for own in shown if isinstance(own, Weights)]
        plainest = sorted(groups, key=lambda name: sum(map(len, groups[name])))
        self._layers: list[Layer] = [
            *map(Groups, plainest[:1]),
            *[own for own in shown if isinstance(own, Edges)][:1],
            *[own for own in weights if own.pair is None or len(pairs) == 1][:1],
            Pairs(pairs),
            People(named=True),
        ]

    def marks(self, source_frame: int, seconds: np.ndarray | None = None) -> list[Mark]:
        if self.stage is None:
            return [*self._caption]
        frame, boxes = self.stage.between(source_frame)
        if seconds is not None:
            times = seconds.take([source_frame, self.stage.source_frames[frame]], mode="clip")
            if np.ptp(times) > NEAR_SECONDS:
                return [*self._caption]
        return [*marks_of(self.stage, frame, self._layers, boxes), *self._caption]


class Drawing:
    """Of one input. A segment is painted once the next one shows where it ends."""

    def __init__(self, renderer: Renderer, stem: str, piece: Piece) -> None:
        self._renderer, self._piece, self._stem = renderer, piece, stem
        clip = Clip(piece.picture, fps=piece.fps) if piece.picture else None
        self._seconds = frame_times(clip)[1] if clip else None
        self._movie: Movie | None = None
        self._partial_movie = partial_name(self._file(".mp4"))
        self._shots: Iterator[Shot] = iter(())
        self._next: Shot | None = None
        self._last: tuple[Overlay, tuple[float, float]] | None = None
        self._stills: dict[int, Image.Image] = {}

    def add(self, answered: Answered, span: tuple[float, float] | None) -> None:
        overlay = Overlay(answered, self._renderer.scorer.explain(answered))
        if self._last and span:
            self._paint_until((self._last[1][1] + span[0]) / 2)
        elif shots := self._shots_of(overlay.stage):
            self._movie, self._shots, self._next = Movie(self._partial_movie), shots, next(shots)
        self._last = overlay, span or (0, np.inf)

    def finish(self, prediction: dict[str, Any], key: Answered) -> list[str]:
        """The files that were made."""
        shown, files = self._renderer.scorer.explain(key), []
        overlay = Overlay(key, shown)
        stage = overlay.stage
        if self._movie:
            self._paint_until(np.inf)
            self._movie.finish()
            files.append(free_name(self._file(".mp4")))
            publish(self._partial_movie, files[-1])
        if stage or self._seconds is not None:
            at = int(stage.source_frames[stage.key]) if stage else self._middle(prediction)
            picture = paint.smoothly_painted(self._still(at, stage), overlay.marks(at))
            files.append(_save(picture, self._file(".jpg"), quality=90, subsampling=0))
        self._renderer.page.add(
            prediction, files, lambda: cards.of(key, shown, stage, lambda n: self._frame(n, stage))
        )
        return list(map(str, files))

    def close(self) -> None:
        if self._movie:
            self._movie.close()
        self._partial_movie.unlink(missing_ok=True)

    def _middle(self, prediction: dict[str, Any]) -> int:
        """The frame in the middle of the key segment, or of all."""
        assert self._seconds is not None
        if "timeline" not in prediction:
            return len(self._seconds) // 2
        key = prediction["timeline"][prediction["key_segment"]]
        return int(abs(self._seconds - (key["start"] + key["end"]) / 2).argmin())

    def _shots_of(self, stage: Stage | None) -> Iterator[Shot] | None:
        if self._piece.picture and self._seconds is not None:
            return shots_of(self._piece.picture, self._seconds) if len(self._seconds) > 1 else None
        if stage is None or len(stage.frames) < 2:
            return None
        numbers = enumerate(stage.source_frames[stage.frames].tolist())
        return (Shot(n, place * BLANK_SECONDS, paint.blank(stage.size)) for place, n in numbers)

    def _paint_until(self, seconds: float) -> None:
        assert self._last
        overlay, (start, end) = self._last
        while self._movie and (shot := self._next) and shot.seconds < seconds:
            within = start - 1e-3 <= shot.seconds <= end
            marks = overlay.marks(shot.number, self._seconds) if within else []
            self._movie.write(paint.painted(shot.image, marks), shot.seconds)
            self._next = next(self._shots, None)

    def _still(self, number: int, stage: Stage | None) -> Image.Image:
        if not self._piece.picture:
            assert stage
            return paint.blank(stage.size)
        if number not in self._stills:
            found = [*each_frame(self._piece.picture, np.array([number]), paint.buffers)]
            if not found:
                raise UserError(f"{self._piece.picture}: Frame {number} cannot be decoded.")
            self._stills[number] = Image.fromarray(found[0][2])
        return self._stills[number]

    def _frame(self, number: int, stage: Stage | None) -> cards.Backdrop:
        """A frame with nothing on it, for the page to draw on."""
        if self._seconds is None:
            return cards.Backdrop(None, None)
        file = self._file("") / f"{number}.jpg"
        file.parent.mkdir(exist_ok=True)
        file = _save(self._still(number, stage), file, quality=82)
        seconds = self._seconds.take(number, mode="clip") if len(self._seconds) > 1 else None
        return cards.Backdrop(f"{self._stem}/{file.name}", seconds)

    def _file(self, suffix: str) -> Path:
        return self._renderer.folder / f"{self._stem}{suffix}"
