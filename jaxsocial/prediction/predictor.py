"""Runs `predict`: reads the inputs, scores them, and draws and writes the answers."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from jaxsocial.config.fields import apply, flatten, parse_pairs
from jaxsocial.data.records import Record
from jaxsocial.data.store import Dataset, is_dataset
from jaxsocial.errors import InputsFailed, UserError
from jaxsocial.extract.config import ExtractionConfig
from jaxsocial.models.base import Params
from jaxsocial.prediction.answers import Json
from jaxsocial.prediction.inputs import (
    FailedInput,
    File,
    Input,
    Piece,
    ReadOptions,
    SceneReader,
    ViewsReader,
    prepared_pieces,
)
from jaxsocial.prediction.output import check_out, write_out
from jaxsocial.prediction.scorer import Scored, Scorer
from jaxsocial.prediction.segments import SegmentAnswers, Segmenting
from jaxsocial.runtime.paths import is_bucket, to_path
from jaxsocial.runtime.progress import Advance, progress

if TYPE_CHECKING:
    from jaxsocial.prediction.model import BoundModel
    from jaxsocial.prediction.render.renderer import Renderer

Item = File | Record | Dataset  # an input, once folders are expanded and datasets opened
Outcome = tuple[Piece, Scored | FailedInput]


class Predictor:
    """The reader and scorer of a model, which load and compile once for any number of calls."""

    def __init__(self, model: "BoundModel") -> None:
        self.model, self._scorer = model, Scorer(model)

    def result(
        self,
        params: Params,
        *inputs: Input,
        boxes: str | Path | None = None,
        box_settings: Mapping[str, Any] | Sequence[str] = (),
        fps: float | None = None,
        segment: float | None = None,
        stride: float | None = None,
        render: str | Path | None = None,
        out: str | Path | None = None,
        overwrite: bool = False,
    ) -> Json:
        """Returns `BoundModel.result` for these weights."""
        if not inputs and boxes:
            raise UserError("Name the video or photo that --boxes belong to.")
        options = _read_options(Segmenting(segment, stride), boxes, box_settings, fps)
        items = [item for argument in inputs for item in self._expand(argument)]
        paths = [item for item in items if isinstance(item, Path)]
        options = options._replace(is_only_file=len(items) == 1)
        self._check_fps(paths, options.fps)
        if out is not None:
            check_out(out := _local(out), overwrite)
        renderer = None
        if render is not None:
            from jaxsocial.prediction.render.renderer import Renderer

            renderer = Renderer(_local(render), self._scorer, paths)

        predictions, failures = self._predict_all(params, items, options, renderer)
        result: Json = {"predictions": predictions} | ({"failures": failures} if failures else {})
        if failures and not predictions:  # a mistyped name must not wipe earlier answers
            raise InputsFailed(result)
        if renderer:
            result["page"] = str(renderer.write_page(failures))
        if out is not None:
            write_out(out, result, overwrite)
        if failures:
            raise InputsFailed(result)
        return result

    @cached_property
    def _reader(self) -> SceneReader | ViewsReader:
        return (ViewsReader if self.model.spec.schema.is_views else SceneReader)(self.model)

    def _expand(self, argument: Input) -> Sequence[Item]:
        if isinstance(argument, Record | Dataset):
            return [argument]
        if type(argument) in (list, tuple):  # a batch is a subclass of tuple
            return [
                item
                for element in cast(Sequence[Input], argument)
                for item in self._expand(element)
            ]
        if not isinstance(argument, str | os.PathLike):
            raise UserError(
                f"predict takes paths, records and datasets, and not a {type(argument).__name__}. "
                "Give a batch to model.apply."
            )
        path = _local(argument)
        try:
            if is_dataset(path):
                return [Dataset(path)]
        except (UserError, OSError) as error:
            return [FailedInput.of(argument, error)]
        return self._reader.expand(path)

    def _check_fps(self, paths: Sequence[Path], fps: float | None) -> None:
        """Refuses an `fps` that would be ignored, and says where a rate has to be assumed."""
        folders = [path for path in paths if path.is_dir()]
        if fps or folders:
            from jaxsocial.extract.rates import fallback_rate, stated_rate

            stated = (rate for path in paths if (rate := stated_rate(path)))
            extraction = self.model.spec.schema.extraction or {}
            fallback_rate(fps or extraction.get("fps"), stated, folders)

    def _predict_all(
        self,
        params: Params,
        items: Sequence[Item],
        options: ReadOptions,
        renderer: "Renderer | None",
    ) -> tuple[list[Json], list[Json]]:
        """Returns the predictions and the failures."""
        predictions, failures, done = [], [], 0
        # Progress counts files, and the records of a dataset.
        sizes = [len(item) if isinstance(item, Dataset) else 1 for item in items]
        starts = list(itertools.accumulate(sizes, initial=0))
        with progress("Predicting", starts[-1]) as advance:
            outcomes = self._score(params, self._pieces(items, options), advance)
            for (index, row), parts in itertools.groupby(outcomes, lambda part: part[0].input):
                if (position := starts[index] + min(row, sizes[index] - 1)) > done:
                    advance(position - done, " ")
                    done = position
                prediction = _prediction(parts, renderer)
                if isinstance(prediction, FailedInput):
                    failures.append(prediction._asdict())
                else:
                    predictions.append(prediction)
            if predictions:
                advance(starts[-1] - done, " ")
        return predictions, failures

    def _pieces(self, items: Sequence[Item], options: ReadOptions) -> Iterator[Piece]:
        """Yields the pieces of all items in order. Files in a row go to the reader together."""
        for is_file, alike in itertools.groupby(enumerate(items), lambda x: isinstance(x[1], File)):
            if is_file:
                yield from self._reader.pieces(cast(Iterable[tuple[int, File]], alike), options)
                continue
            for index, prepared in cast(Iterable[tuple[int, Record | Dataset]], alike):
                yield from prepared_pieces(index, prepared, self.model.spec, options)

    def _score(
        self, params: Params, pieces: Iterable[Piece], advance: Advance
    ) -> Iterator[Outcome]:
        # A batch is of one schema, since each dataset numbers its ids in its own way.
        for _, alike in itertools.groupby(pieces, lambda piece: piece.dataset):
            while batch := list(itertools.islice(alike, self._scorer.batch_size)):
                records = [x.record for x in batch if not isinstance(x.record, FailedInput)]
                answers = iter(self._scorer.answers(params, records, batch[0].schema))
                for piece in batch:
                    if piece.span:
                        advance(0, f"at {piece.span[1]:.0f} s of {Path(piece.name).name}")
                    if isinstance(piece.record, FailedInput):
                        yield piece, piece.record
                    else:
                        yield piece, next(answers)


def _prediction(parts: Iterable[Outcome], renderer: "Renderer | None") -> Json | FailedInput:
    """Returns the prediction for one input. Each segment is drawn as it comes, and forgotten."""
    segments, drawing = SegmentAnswers[Scored](), None
    with ExitStack() as stack:
        try:
            for piece, scored in parts:
                if isinstance(scored, FailedInput):
                    return scored
                if renderer:
                    drawing = drawing or stack.enter_context(renderer.drawing(piece))
                    drawing.add(scored, piece.span)
                if piece.span:
                    segments.add(*piece.span, scored.answer, scored)
                answer, key = scored.answer, scored
            if piece.span:
                answer, key = segments.joined()
            prediction = {"input": piece.name, **answer, **piece.facts}
            return prediction | ({"files": drawing.finish(prediction, key)} if drawing else {})
        except UserError as error:
            return FailedInput.of(piece.name, error)


def _local(path: str | os.PathLike[str]) -> Path:
    if is_bucket(located := to_path(path)):
        raise UserError(f"{path} lies in a bucket. Only the run may: give predict a local path.")
    return located


def _read_options(
    segmenting: Segmenting,
    boxes: str | Path | None,
    box_settings: Mapping[str, Any] | Sequence[str],
    fps: float | None,
) -> ReadOptions:
    """Checks the options and reads the boxes. `fps` may also come among the `box_settings`."""
    values = (
        flatten(box_settings) if isinstance(box_settings, Mapping) else parse_pairs(box_settings)
    )
    fps = apply(ExtractionConfig(), {"fps": values.pop("fps", fps)}).fps
    if boxes is None:
        if values:
            raise UserError(f"'{next(iter(values))}' says how to read --boxes, which is not given.")
        return ReadOptions(segmenting, None, fps)
    from jaxsocial.sources.boxes.given import read_boxes
    from jaxsocial.sources.boxes.options import BoxOptions

    box_options = apply(BoxOptions(), values)
    return ReadOptions(segmenting, read_boxes(_local(boxes), box_options, fps=fps), fps)
