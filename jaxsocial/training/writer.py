"""Records what a group of runs does: in logs, in checkpoints and through the user's callbacks.

A thread does the writing, while the devices train on. Callbacks get each line once it is
written, in the thread that trains.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsocial.config.schema import Config
from jaxsocial.errors import UserError
from jaxsocial.metrics import Metrics, merit_of
from jaxsocial.runs.checkpoints import Checkpoints, Snapshot, TrainState
from jaxsocial.runs.metric_log import MetricWriter
from jaxsocial.runs.run import Run
from jaxsocial.runtime import distributed
from jaxsocial.training.constants import RunParams
from jaxsocial.training.evaluation import Inferred, metrics_of
from jaxsocial.training.step import StepFns


class Event(NamedTuple):
    """A logged loss, a validation or the result of a run.

    Attributes:
        run: the run's directory.
        config: the run's config.
        step: how many steps the run has taken.
        split: "train" for a loss, and else "validation" or "test". It is None for the result of a
            run that diverged or held out no clips.
        metrics: by name. One that is undefined on the split is None.
        final: whether this is the result, which is the run's last event.
    """

    run: Path
    config: Config
    step: int
    split: str | None
    metrics: Mapping[str, float | None]
    final: bool = False


Callback = Callable[[Event], object]


def check_callbacks(callbacks: Sequence[Callback]) -> None:
    """Refuses anything but a sequence of functions."""
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UserError(f"callbacks must be a list of functions, such as [print]; got {callbacks}.")


def notify(callbacks: Sequence[Callback], events: Iterable[Event]) -> None:
    """Calls each callback with each event, in order."""
    for event in events:
        for callback in callbacks:
            callback(event)


class SaveRequest(NamedTuple):
    """What one run's checkpoint needs besides its state."""

    checkpoints: Checkpoints
    run_params: RunParams  # for its statistics and buffers
    validation: Inferred | None
    examples_per_second: float


class SaveOutcome(NamedTuple):
    """What became of one run's checkpoint."""

    run_index: int  # of the run in its group
    step: int
    is_finite: bool  # if not, nothing was saved
    metrics: Metrics  # on validation data, if it was validated


class AsyncWriter:
    """A queue of writes for the runs of a group, which it knows by their index.

    There is one thread, so a checkpoint is on disk only after all the lines up to its step. All
    hosts make the same calls, and only the first one writes.
    """

    def __init__(
        self, fns: StepFns, runs: Sequence[Run], steps: np.ndarray, callbacks: Sequence[Callback]
    ) -> None:
        """`steps` are where the runs take up. Their logs are cut back to those."""
        self._fns, self._runs, self._callbacks = fns, runs, callbacks
        self._is_writer = distributed.is_first()
        self._logs = list(map(MetricWriter, runs, steps.tolist())) if self._is_writer else []
        self._outcomes: list[SaveOutcome] = []
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="jaxsocial-writer")
        self._pending: list[Future[list[Event]]] = []

    def log_losses(self, losses: Sequence[tuple[int, int, float]]) -> None:
        """Queues a line for each `(index, step, loss)`."""
        self._submit(lambda: [self._log(i, step, "train", {"loss": x}) for i, step, x in losses])

    def save(
        self, states: Callable[[], list[TrainState]], requests: Mapping[int, SaveRequest]
    ) -> None:
        """Queues validation lines and checkpoints. The thread calls `states` to fetch the state."""

        def save_all() -> list[Event]:
            on_host = states()
            events = [self._save(i, on_host[i], request) for i, request in requests.items()]
            return [event for event in events if event]

        self._submit(save_all)

    def poll(self) -> None:
        """Calls back for the writes that are done, or raises their error. It does not wait."""
        while self._pending and self._pending[0].done():
            notify(self._callbacks, self._pending.pop(0).result())

    def wait(self) -> list[SaveOutcome]:
        """Waits for all writes. Returns, on every host, the saves since the last call."""
        while self._pending:
            notify(self._callbacks, self._pending.pop(0).result())
        outcomes, self._outcomes = self._outcomes, []
        return [SaveOutcome(*outcome) for outcome in distributed.run_on_host0(lambda: outcomes)]

    def close(self) -> None:
        """Lets the queued writes end, and closes the logs."""
        with ExitStack() as stack:
            for metric_log in self._logs:
                stack.callback(metric_log.close)
            self._thread.shutdown()

    def _submit(self, job: Callable[[], list[Event]]) -> None:
        previous = self._pending[-1:]

        def after_previous() -> list[Event]:
            # Nothing follows a failed write: a checkpoint would imply a line that is lost.
            while previous:
                previous.pop().result()
            return job()

        if self._is_writer:
            self._pending.append(self._thread.submit(after_previous))

    def _log(self, index: int, step: int, split: str, metrics: Metrics) -> Event:
        self._logs[index].write(step, split, metrics)
        return Event(self._runs[index].path, self._runs[index].config, step, split, dict(metrics))

    def _save(self, index: int, state: TrainState, request: SaveRequest) -> Event | None:
        fns, step = self._fns, int(state.step)
        weights = jax.tree.leaves((state.params, state.examples))
        if state.diverged or not all(np.isfinite(x).all() for x in weights):
            self._outcomes.append(SaveOutcome(index, step, False, {}))
            return None
        labels, validation = fns.spec.schema.labels, request.validation
        metrics = metrics_of(validation, labels, fns.model) if validation else {}
        event = self._log(index, step, "validation", metrics) if metrics else None
        self._logs[index].secure()
        merit = merit_of(metrics, fns.config.train.best_by)
        run_params: Any = request.run_params
        snapshot = Snapshot(state, run_params.stats, run_params.buffers)
        request.checkpoints.save(snapshot, merit, request.examples_per_second)
        self._outcomes.append(SaveOutcome(index, step, True, metrics))
        return event
