"""Scores for new input, through the extraction that made a run's dataset."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxsocial.data.records import Scene
from jaxsocial.errors import UserError
from jaxsocial.progress import progress
from jaxsocial.training.evaluation import named_scores
from jaxsocial.training.run import Run
from jaxsocial.training.trained import RecordList, Trained

BATCH_SIZE = 4


class Predictor:
    """Loads and compiles once, and then predicts any number of times."""

    def __init__(self, run: str | Path) -> None:
        self.run = Run(run)
        self._held = RecordList(self.run.layout.schema, [])
        self._trained = Trained(self.run, self._held, BATCH_SIZE)

    def predict(self, *inputs: str | Path) -> list[dict[str, Any]]:
        """`input` and `scores` for each video, folder of frames, photo, or clip in an .npz file.

        With several label groups, a score's key is `GROUP/label`.
        """
        paths = [Path(path).expanduser() for path in inputs]
        for path in paths:
            if not path.exists():
                raise UserError(f"{path} does not exist.")
        scenes, predictions = self._scenes(paths), []
        with progress("Predicting", len(paths)) as advance:
            while chunk := list(itertools.islice(scenes, BATCH_SIZE)):
                self._held.records = [self._as_stored(name, scene) for name, scene, _ in chunk]
                names, _, ends_input = zip(*chunk, strict=True)
                inferred = self._trained.infer(np.arange(len(chunk)))
                predictions += named_scores(inferred, self.run.layout.schema.labels, names)
                advance(sum(ends_input))
        return predictions

    def _scenes(self, paths: list[Path]) -> Iterator[tuple[str, Scene, bool]]:
        for is_arrays, group in itertools.groupby(paths, _holds_arrays):
            if is_arrays:
                from jaxsocial.sources.features import read_scenes

                for path in group:
                    scenes = read_scenes(path)
                    for count, (name, scene) in enumerate(scenes, start=1):
                        yield name, scene, count == len(scenes)
            else:
                from jaxsocial.extract.decode import Clip

                files = list(group)
                for path, scene in zip(
                    files, self._extractor.scenes(map(Clip, files)), strict=True
                ):
                    yield str(path), scene, True

    @cached_property
    def _extractor(self) -> Any:
        extraction = self.run.layout.schema.extraction
        if extraction is None:
            raise UserError(
                f"{self.run.path} was trained on features that jaxsocial did not extract, so it "
                "cannot read videos. Give it an .npz file of the same features."
            )
        from jaxsocial.extract.config import extraction_config
        from jaxsocial.extract.pipeline import Extractor

        return Extractor(extraction_config(extraction))

    def _as_stored(self, name: str, scene: Scene) -> Scene:
        features = (scene.box_features, scene.frame_features)
        self.run.layout.check_features(name, *(0 if f is None else f.shape[-1] for f in features))
        return replace(scene, labels={})


def _holds_arrays(path: Path) -> bool:
    files = path.iterdir() if path.is_dir() else [path]
    return any(file.suffix.lower() == ".npz" for file in files)
