"""The one training loop. It trains a grid of runs that share a compiled program."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import jax
import numpy as np

from jaxsocial.runtime import distributed
from jaxsocial.runtime.devices import keep_freed_memory
from jaxsocial.runtime.progress import Advance, log, progress
from jaxsocial.training.callbacks import Callback
from jaxsocial.training.evaluation import paced
from jaxsocial.training.grid import Grid, Member
from jaxsocial.training.program import Program
from jaxsocial.training.recorder import Recorder
from jaxsocial.training.results import finish
from jaxsocial.training.step import Report
from jaxsocial.training.stopping import Stop, stoppable


def fit(
    program: Program, members: Sequence[Member], callbacks: Sequence[Callback] = ()
) -> list[dict[str, Any]]:
    """Trains or resumes each member to its end, and returns each one's result.

    On SIGTERM or Ctrl-C it saves, and raises `SystemExit` or `KeyboardInterrupt`.
    """
    with distributed.scope():
        grid = Grid(program, members)
        with closing(Recorder(grid)) as recorder:
            # Compiled and loaded before the clock starts, and before signals have to wait.
            jax.block_until_ready((program.steps, program.infer, program.resident, grid.state))
            with keep_freed_memory(program.task.backend), stoppable(recorder.check) as stop:
                _Loop(grid, recorder, stop).train()
        if grid.diverged.any() and program.task.backend.kernels:
            log.warning(
                "A loss was not finite, which a kernel's time-out on a shared GPU can cause. "
                "Going on from the last checkpoint without kernels."
            )
            del grid, recorder  # frees the state on the devices
            return fit(program.without_kernels(), members)
        return finish(grid)


class _Loop:
    def __init__(self, grid: Grid, recorder: Recorder, stop: Stop) -> None:
        self.grid, self.recorder, self.stop = grid, recorder, stop
        self.program, self.config = grid.program, grid.program.task.config.train
        self.first, self.saved = grid.steps.copy(), grid.steps.copy()
        self.stage_ends = np.array([[*c.bounds[1:-1], c.steps] for c in grid.own_constants]).T
        self.until = self.ends = self.stage_ends[-1]  # `until`: where the current stage ends
        self.began = time.perf_counter()

    @property
    def running(self) -> np.ndarray:
        return (self.grid.steps < self.until) & ~self.grid.diverged

    def train(self) -> None:
        grid = self.grid
        with progress("Training", int((self.ends - self.first).max())) as advance:
            for step, until in zip(self.program.steps, self.stage_ends, strict=True):
                self.until = until
                self._train_stage(step, advance)
        grid.diverged |= self.recorder.wait()
        self.stop.poll()
        if self.stop.agreed:
            # Not validated, and so neither a line in the journal nor a rival for the best.
            self._checkpoint(~grid.diverged, validates=False)
            self.recorder.wait()
            log.info(
                f"Stopped at step {grid.steps.max()}, and saved. The same command continues, "
                "without --overwrite."
            )

    def _train_stage(self, step: Any, advance: Advance) -> None:
        grid, every = self.grid, self.config.checkpoint_every
        seeds = [member.run.config.seed for member in grid.members]
        total = int((self.until - grid.steps).max(initial=0))
        inputs = self.program.training_inputs(grid.rows("train"), seeds, list(grid.steps), total)
        self.stop.poll()  # and learn the pace anew: this stage's steps may be far slower
        with closing(inputs):
            while (running := self.running).any() and not self.stop.agreed:
                to_checkpoint = (every - grid.steps[running] % every).min()
                count = min(to_checkpoint, (self.until - grid.steps)[running].max())
                self._advance(step, itertools.islice(inputs, int(count)), advance)
                self._checkpoint(running & self._is_at(every))

    def _advance(self, step: Any, inputs: Iterator[Any], advance: Advance) -> None:
        grid, resident = self.grid, self.program.resident

        def call(batch: Any) -> Report:
            grid.state, report = step(grid.state, grid.constants, resident, batch)
            return report

        inputs = itertools.takewhile(lambda _: not self.stop.before_step(), inputs)
        for report in paced(map(call, inputs), self.program.calls_ahead):
            running = self.running
            grid.steps += running
            examples = (grid.steps - self.first) * self.config.batch_size
            np.divide(examples, time.perf_counter() - self.began, out=grid.speeds, where=running)
            due = running & self._is_at(self.config.log_every)
            advance(note=self._log(report, due) if due.any() else "")
            if grid.diverged.any() and not self.running.any():
                break

    def _is_at(self, every: int) -> np.ndarray:
        return (self.grid.steps % every == 0) | (self.grid.steps == self.ends)

    def _log(self, report: Report, due: np.ndarray) -> str:
        loss, diverged = (values[: len(due)] for values in jax.device_get(report))
        self.grid.diverged |= diverged
        self.recorder.log(due & ~diverged, loss)
        return "diverged" if diverged.all() else f"loss {loss[~diverged].mean():.4f}"

    def _checkpoint(self, due: np.ndarray, validates: bool = True) -> None:
        grid = self.grid
        # Waiting for the last one bounds the copies of the state to one.
        grid.diverged |= self.recorder.wait()
        if (due := due & ~grid.diverged & (grid.steps > self.saved)).any():
            validation = grid.infer(grid.state.params, "validation", due & validates)
            self.recorder.checkpoint(due, validation)
            self.saved[due] = grid.steps[due]
