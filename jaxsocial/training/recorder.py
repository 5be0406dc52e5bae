"""Keeps a grid's journals and checkpoints in a thread, so that the device never waits for them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxsocial.training.checkpoints import Checkpoints, Snapshot
from jaxsocial.training.evaluation import metrics_of
from jaxsocial.training.journal import Journal
from jaxsocial.training.program import Program
from jaxsocial.training.step import Constants, State


class Recorder:
    """There is one thread, so a checkpoint is on disk only after all the lines up to its step."""

    def __init__(
        self,
        program: Program,
        journals: Sequence[Journal],
        checkpoints: Sequence[Checkpoints],
        constants: Sequence[Constants],
    ) -> None:
        self._program, self._journals = program, journals
        self._checkpoints, self._constants = checkpoints, constants
        self._unsound = np.zeros(len(journals), bool)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="jaxsocial-recorder")
        self._pending: list[Future[None]] = []

    def log(self, due: np.ndarray, steps: np.ndarray, losses: np.ndarray) -> None:
        entries = [(m, int(steps[m]), float(losses[m])) for m in np.flatnonzero(due).tolist()]

        def write() -> None:
            for m, step, loss in entries:
                self._journals[m].write(step, "train", {"loss": loss})

        self._pending.append(self._thread.submit(write))

    def checkpoint(
        self, due: np.ndarray, state: State, validation: Sequence[Any], speeds: np.ndarray
    ) -> None:
        """`validation` holds each member's inferred rows, or None. Call `wait` first."""
        copy = self._program.unstack_later(state)  # the next step takes `state` over
        self._pending.append(self._thread.submit(self._save, due, copy, validation, speeds))

    def wait(self) -> np.ndarray:
        """Until all is written. Returns which members' weights were found not to be finite."""
        while self._pending:
            self._pending.pop(0).result()
        return self._unsound

    def close(self) -> None:
        self._thread.shutdown()
        for journal in self._journals:
            journal.close()

    def _save(
        self,
        due: np.ndarray,
        copy: Callable[[], list[State]],
        validation: Sequence[Any],
        speeds: np.ndarray,
    ) -> None:
        task, states = self._program.task, copy()
        best_by, groups = task.config.train.best_by, task.layout.schema.labels
        for m in np.flatnonzero(due).tolist():
            state, merit = states[m], None
            if state.diverged or not all(
                np.isfinite(p).all() for p in jax.tree.leaves(state.params)
            ):
                self._unsound[m] = True
                continue
            if metrics := validation[m] and metrics_of(validation[m], groups, task.model):
                self._journals[m].write(int(state.step), "validation", metrics)
                merit = -metrics["loss"] if best_by == "loss" else metrics.get(best_by)
            own: Any = self._constants[m]
            self._checkpoints[m].save(
                Snapshot(state, own.moments, own.fitted), merit, float(speeds[m])
            )
