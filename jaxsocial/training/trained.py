"""A run's best checkpoint, ready to score records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxsocial import settings
from jaxsocial.caches import cache_compilations
from jaxsocial.data.layout import Layout
from jaxsocial.data.loader import Records
from jaxsocial.data.records import Record, Schema
from jaxsocial.data.streamed import StreamedLoader
from jaxsocial.training import devices
from jaxsocial.training.checkpoints import Checkpoints
from jaxsocial.training.constants import constants_of
from jaxsocial.training.evaluation import infer_rows
from jaxsocial.training.program import Program
from jaxsocial.training.run import Run
from jaxsocial.training.step import Task


@dataclass
class RecordList:
    """Records in memory, in place of a dataset."""

    schema: Schema
    records: Sequence[Record]

    def __getitem__(self, row: int) -> Record:
        return self.records[row]

    def __len__(self) -> int:
        return len(self.records)


class Trained:
    """Each record is read once, so they stream, whatever their number."""

    @cache_compilations()
    def __init__(
        self,
        run: Run,
        records: Records,
        batch_size: int | None = None,
        layout: Layout | None = None,
    ) -> None:
        """With a `batch_size` of its own it runs on one device, and otherwise as training did.

        `layout` is the run's, widened for larger crowds.
        """
        alone = {"train.batch_size": batch_size, "train.accumulate": 1} if batch_size else {}
        config = settings.replace(run.config, alone)
        task = Task(config, layout or run.layout, devices.local_target(config.train), run.sources())
        mesh = devices.make_mesh(1, jax.local_devices()[:1] if batch_size else None)
        checkpoints = Checkpoints(run)
        self.step = checkpoints.best
        params, moments, fitted = checkpoints.load_weights(self.step)
        self.params, self.constants = params, constants_of(config, 1, moments, fitted)
        self.program = program = Program(task, StreamedLoader, records, 1, mesh, fitted)
        checkpoints.check_fit(params, program.state_shapes)
        self._placed = program.stack([self.params]), program.stack([self.constants])

    @cache_compilations()
    def infer(self, rows: np.ndarray, explain: bool = False) -> dict[str, Any]:
        return infer_rows(self.program, *self._placed, [rows], explain)[0]
