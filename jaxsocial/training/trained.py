"""A run's best checkpoint, ready to score scenes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxsocial import settings
from jaxsocial.data.loader import Scenes
from jaxsocial.data.records import Scene, Schema
from jaxsocial.data.streamed import StreamedLoader
from jaxsocial.training import devices
from jaxsocial.training.checkpoints import Checkpoints
from jaxsocial.training.evaluation import infer_rows
from jaxsocial.training.program import Program, constants_of
from jaxsocial.training.run import Run
from jaxsocial.training.step import Task


@dataclass
class SceneList:
    """Scenes in memory, in place of a dataset."""

    schema: Schema
    scenes: Sequence[Scene]

    def __getitem__(self, row: int) -> Scene:
        return self.scenes[row]


class Trained:
    """Each scene is read once, so they stream, whatever their number."""

    def __init__(self, run: Run, scenes: Scenes, batch_size: int | None = None) -> None:
        """With a `batch_size` of its own it runs on one device, and otherwise as training did."""
        devices.cache_compilations()
        config = settings.replace(
            run.config, {"train.batch_size": batch_size} if batch_size else {}
        )
        task = Task(config, run.layout, devices.local_target(config.train), run.sources())
        mesh = devices.make_mesh(1, jax.local_devices()[:1] if batch_size else None)
        self._program = program = Program(task, StreamedLoader, scenes, 1, mesh)
        checkpoints = Checkpoints(run)
        self.step = checkpoints.best
        state, moments = checkpoints.load(self.step, program.state_shapes)
        self._params = program.stack([state.params])
        self._constants = program.stack([constants_of(config, 1, moments)])

    def infer(self, rows: np.ndarray) -> dict[str, Any]:
        return infer_rows(self._program, self._params, self._constants, [rows])[0]
