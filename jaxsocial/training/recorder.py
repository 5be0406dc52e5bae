"""Keeps a grid's journals and checkpoints in a thread, so that the device never waits for them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np

from jaxsocial.metrics import merit_of
from jaxsocial.runs.checkpoints import Snapshot, TrainState
from jaxsocial.runs.metric_log import MetricWriter
from jaxsocial.runtime import distributed
from jaxsocial.training.evaluation import metrics_of
from jaxsocial.training.grid import Grid


class Recorder:
    """There is one thread, so a checkpoint is on disk only after all the lines up to its step.

    All hosts make the same calls, and the first one writes.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid, self._writes = grid, distributed.is_first()
        members = enumerate(grid.members if self._writes else ())
        self._journals = [MetricWriter(member.run, int(grid.steps[m])) for m, member in members]
        self._unsound = [False] * len(grid.members)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="jaxsocial-recorder")
        self._pending: list[Future[None]] = []

    def log(self, due: np.ndarray, losses: np.ndarray) -> None:
        steps = self._grid.steps
        entries = [(m, int(steps[m]), float(losses[m])) for m in np.flatnonzero(due).tolist()]

        def write() -> None:
            for m, step, loss in entries:
                self._journals[m].write(step, "train", {"loss": loss})

        self._submit(write)

    def checkpoint(self, due: np.ndarray, validation: Sequence[Any]) -> None:
        """`validation` holds each member's inferred rows, or None. Call `wait` first."""
        grid = self._grid
        copy = grid.program.unstack_later(grid.state)  # the next step takes the state over
        speeds = grid.speeds.copy()
        self._submit(lambda: self._save(due, copy(), validation, speeds))

    def check(self) -> None:
        """Raises what went wrong so far, without waiting."""
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()

    def wait(self) -> np.ndarray:
        """Until all is written. Returns which members' weights were found not to be finite."""
        while self._pending:
            self._pending.pop(0).result()
        return np.array(distributed.run_on_host0(lambda: self._unsound))

    def close(self) -> None:
        with ExitStack() as stack:
            for journal in self._journals:
                stack.callback(journal.close)
            self._thread.shutdown()

    def _submit(self, job: Callable[[], None]) -> None:
        earlier = self._pending[-1:]

        def in_turn() -> None:
            # Nothing follows a failed write: a checkpoint would vouch for a line that is lost.
            while earlier:
                earlier.pop().result()
            job()

        if self._writes:
            self._pending.append(self._thread.submit(in_turn))

    def _save(
        self,
        due: np.ndarray,
        states: list[TrainState],
        validation: Sequence[Any],
        speeds: np.ndarray,
    ) -> None:
        task = self._grid.program.task
        best_by, groups = task.config.train.best_by, task.spec.schema.labels
        for m in np.flatnonzero(due).tolist():
            state, merit = states[m], None
            if state.diverged or not all(
                np.isfinite(p).all() for p in jax.tree.leaves((state.params, state.examples))
            ):
                self._unsound[m] = True
                continue
            if metrics := validation[m] and metrics_of(validation[m], groups, task.model):
                self._journals[m].write(int(state.step), "validation", metrics)
                merit = merit_of(metrics, best_by)
            self._journals[m].secure()
            own: Any = self._grid.own_constants[m]
            snapshot = Snapshot(state, own.stats, own.buffers)
            self._grid.checkpoints[m].save(snapshot, merit, float(speeds[m]))
