"""A run's best checkpoint, ready to score records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxsocial.config import fields
from jaxsocial.data.loading.base import Records
from jaxsocial.data.loading.streamed import StreamedLoader
from jaxsocial.data.records import Record, Schema
from jaxsocial.data.spec import BatchSpec
from jaxsocial.runs.checkpoints import Checkpoints
from jaxsocial.runs.run import Run
from jaxsocial.runtime import devices
from jaxsocial.runtime.caches import cache_compilations
from jaxsocial.training.constants import constants_of
from jaxsocial.training.evaluation import infer_rows
from jaxsocial.training.program import Program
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
        spec: BatchSpec | None = None,
    ) -> None:
        """With a `batch_size` of its own it runs on one device, and otherwise as training did.

        `layout` is the run's, widened for larger crowds.
        """
        alone = {"train.batch_size": batch_size, "train.accumulate": 1} if batch_size else {}
        config = fields.replace(run.config, alone)
        task = Task(
            config,
            spec or run.spec,
            devices.local_backend(config.train.precision, config.train.kernels),
            run.sources(),
        )
        mesh = devices.make_mesh(1, jax.local_devices()[:1] if batch_size else None)
        checkpoints = Checkpoints(run)
        self.step = checkpoints.best
        params, stats, buffers = checkpoints.load_weights(self.step)
        self.params, self.constants = params, constants_of(config, 1, stats, buffers)
        self.program = program = Program(task, StreamedLoader, records, 1, mesh, buffers)
        checkpoints.check_fit(params, program.state_shapes)
        self._placed = program.stack([self.params]), program.stack([self.constants])

    @cache_compilations()
    def infer(self, rows: np.ndarray, explain: bool = False) -> dict[str, Any]:
        return infer_rows(self.program, *self._placed, [rows], explain)[0]
