"""Answers for new input, through the extraction that made a run's dataset."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxsocial.config.fields import apply, flatten, parse_pairs
from jaxsocial.errors import InputsFailed, UserError
from jaxsocial.extract.config import ExtractionConfig
from jaxsocial.models.base import Params
from jaxsocial.prediction.files import check_out, write_out
from jaxsocial.prediction.inputs import Failure, Piece, Request, SceneReader, ViewsReader
from jaxsocial.prediction.scorer import Answered, Scorer
from jaxsocial.prediction.segments import Cutting, Timeline
from jaxsocial.runtime.paths import is_bucket, to_path
from jaxsocial.runtime.progress import Advance, progress

if TYPE_CHECKING:
    from jaxsocial.prediction.model import BoundModel

Json = dict[str, Any]
Input = str | Path


class Predictor:
    """Reads inputs and scores them. It loads and compiles once, for any number of calls."""

    def __init__(self, model: "BoundModel") -> None:
        self.model, self._scorer = model, Scorer(model)

    @cached_property
    def _reader(self) -> SceneReader | ViewsReader:
        return (ViewsReader if self.model.spec.schema.is_views else SceneReader)(self.model)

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
        """What `jaxsocial predict --json` prints, whose options these are.

        If some inputs fail, the others are still scored, drawn and written. `InputsFailed` is then
        raised, and holds the result.
        """
        if not inputs and boxes:
            raise UserError("Name the video or photo that --boxes belong to.")
        request = _read_request(Cutting(segment, stride), boxes, box_settings, fps)
        paths = [own for path in inputs for own in self._reader.expand(_local(path))]
        self._check_fps(paths, request.fps)
        if out is not None:
            check_out(out := _local(out), overwrite)
        renderer = None
        if render is not None:
            from jaxsocial.prediction.render.renderer import Renderer

            renderer = Renderer(_local(render), self._scorer, paths)
        predictions, failures, done = [], [], 0
        with progress("Predicting", len(paths)) as advance:
            scored = self._scored(params, self._reader.pieces(paths, request), advance)
            for (place, _), pieces in itertools.groupby(scored, lambda own: own[0].input):
                if place > done:
                    advance(place - done, " ")
                done, outcome = place, _prediction(pieces, renderer)
                if isinstance(outcome, Failure):
                    failures.append(outcome._asdict())
                else:
                    predictions.append(outcome)
            if predictions:
                advance(len(paths) - done, " ")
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

    def _check_fps(self, paths: Sequence[Path | Failure], fps: float | None) -> None:
        """Refuses an `fps` that would be ignored, and says where a rate has to be assumed."""
        found = [path for path in paths if isinstance(path, Path)]
        folders = [path for path in found if path.is_dir()]
        if fps or folders:
            from jaxsocial.extract.rates import fallback_rate, stated_rate

            stated = (rate for path in found if (rate := stated_rate(path)))
            fallback_rate(
                fps or (self.model.spec.schema.extraction or {}).get("fps"), stated, folders
            )

    def _scored(
        self, params: Params, pieces: Iterator[Piece], advance: Advance
    ) -> Iterator[tuple[Piece, Any]]:
        while batch := list(itertools.islice(pieces, self._scorer.batch_size)):
            records = [own.record for own in batch if not isinstance(own.record, Failure)]
            answers = iter(self._scorer.answers(params, records))
            for piece in batch:
                if piece.span:
                    advance(0, f"at {piece.span[1]:.0f} s of {Path(piece.name).name}")
                yield piece, piece.record if isinstance(piece.record, Failure) else next(answers)


def _prediction(pieces: Iterable[tuple[Piece, Any]], renderer: Any) -> Json | Failure:
    """Of one input. Each segment is drawn as it comes, and then forgotten."""
    timeline, drawing = Timeline[Answered](), None
    with ExitStack() as stack:
        try:
            for piece, answered in pieces:
                if isinstance(answered, Failure):
                    return answered
                if renderer:
                    drawing = drawing or stack.enter_context(renderer.drawing(piece))
                    drawing.add(answered, piece.span)
                if piece.span:
                    timeline.add(*piece.span, answered.answer, answered)
            answer, key = timeline.joined() if piece.span else (answered.answer, answered)
            prediction = {"input": piece.name, **answer, **piece.facts}
            return prediction | ({"files": drawing.finish(prediction, key)} if drawing else {})
        except UserError as error:
            return Failure.of(piece.name, error)


def _local(path: str | Path) -> Path:
    if is_bucket(located := to_path(path)):
        raise UserError(f"{path} lies in a bucket. Only the run may: give predict a local path.")
    return located


def _read_request(
    cutting: Cutting,
    boxes: str | Path | None,
    box_settings: Mapping[str, Any] | Sequence[str],
    fps: float | None,
) -> Request:
    """Checks the options and reads the boxes. `fps` may also come among the `box_settings`."""
    values = (
        flatten(box_settings) if isinstance(box_settings, Mapping) else parse_pairs(box_settings)
    )
    fps = apply(ExtractionConfig(), {"fps": values.pop("fps", fps)}).fps
    if boxes is None:
        if values:
            raise UserError(f"'{next(iter(values))}' says how to read --boxes, which is not given.")
        return Request(cutting, None, fps)
    from jaxsocial.sources.boxes.given import BoxOptions, read_boxes

    return Request(cutting, read_boxes(_local(boxes), apply(BoxOptions(), values), fps=fps), fps)
