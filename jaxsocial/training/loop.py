"""The one training loop. It trains a grid of runs that share a compiled program."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxsocial.data.splits import Splits
from jaxsocial.layers.standardized import Moments
from jaxsocial.progress import Advance, progress
from jaxsocial.training import moments
from jaxsocial.training.checkpoints import Checkpoints
from jaxsocial.training.constants import constants_of, fitted_on
from jaxsocial.training.evaluation import infer_rows, labelled_scores, metrics_of, paced
from jaxsocial.training.journal import Journal
from jaxsocial.training.program import Program
from jaxsocial.training.recorder import Recorder
from jaxsocial.training.run import Run
from jaxsocial.training.step import Report


@dataclass(frozen=True)
class Member:
    run: Run
    splits: Splits


def fit(program: Program, members: Sequence[Member]) -> list[dict[str, Any]]:
    """Trains or resumes each member to its end, and returns each one's result."""
    grid = _Grid(program, members)
    with closing(grid.recorder):
        grid.train()
        return grid.finish()


def measure_moments(program: Program, rows: Sequence[np.ndarray]) -> list[dict[str, Moments]]:
    if not program.moment_shapes:
        return [{} for _ in rows]
    inputs = program.evaluation_inputs([moments.sample_of(own) for own in rows])
    calls = (program.measure(program.resident, batch) for batch in inputs)
    batches = map(program.unstack, paced(calls, program.calls_ahead))
    return [moments.combine(parts) for parts in zip(*batches, strict=True)]


class _Grid:
    def __init__(self, program: Program, members: Sequence[Member]) -> None:
        self.program, self.members, self.config = program, members, program.task.config.train
        self.checkpoints = [Checkpoints(member.run) for member in members]
        saved = [
            c.load(c.kept.latest, program.state_shapes) if c.kept else None
            for c in self.checkpoints
        ]

        rows = self._rows("train")
        measured = [] if all(saved) else measure_moments(program, rows)
        dataset: Any = program.loader.records
        own = []
        for m, (member, snapshot) in enumerate(zip(members, saved, strict=True)):
            config = member.run.config
            if snapshot:
                moments, fitted = snapshot.moments, snapshot.fitted
            else:
                moments, fitted = measured[m], fitted_on(program.task, config, dataset, rows[m])
            own.append(constants_of(config, len(rows[m]), moments, fitted))
        self.constants = program.stack(own)
        if any(saved):
            fresh = [] if all(saved) else program.unstack(program.start(self.constants))
            self.state = program.stack([s.state if s else fresh[m] for m, s in enumerate(saved)])
        else:
            self.state = program.start(self.constants)

        self.first = np.array([int(s.state.step) if s else 0 for s in saved])
        self.steps, self.ends = self.first.copy(), np.array([int(c.steps) for c in own])
        self.stage_ends = np.array([[*c.bounds[1:-1], c.steps] for c in own]).T
        self.until = self.ends  # where the current stage ends for each member
        self.diverged = np.zeros(len(members), bool)
        self.scored: dict[int, Any] = {}  # by member: the split that last gave it metrics
        self.speeds = np.array(
            [c.kept.examples_per_second if c.kept else 0.0 for c in self.checkpoints]
        )
        journals = [Journal(member.run, int(self.first[m])) for m, member in enumerate(members)]
        self.recorder = Recorder(program, journals, self.checkpoints, own)

    @property
    def running(self) -> np.ndarray:
        return (self.steps < self.until) & ~self.diverged

    def train(self) -> None:
        program = self.program
        # Compiled and loaded before the clock starts.
        jax.block_until_ready((program.steps, program.infer, program.resident, self.state))
        began = time.perf_counter()
        with progress("Training", int((self.ends - self.first).max())) as advance:
            for step, until in zip(program.steps, self.stage_ends, strict=True):
                self.until = until
                self._train_stage(step, advance, began)
        self.diverged |= self.recorder.wait()

    def _train_stage(self, step: Any, advance: Advance, began: float) -> None:
        every, seeds = self.config.checkpoint_every, [m.run.config.seed for m in self.members]
        total = int((self.until - self.steps).max(initial=0))
        inputs = self.program.training_inputs(self._rows("train"), seeds, list(self.steps), total)
        with closing(inputs):
            while (running := self.running).any():
                to_checkpoint = (every - self.steps[running] % every).min()
                count = min(to_checkpoint, (self.until - self.steps)[running].max())
                self._advance(step, itertools.islice(inputs, int(count)), advance, began)
                self._checkpoint(running & ((self.steps % every == 0) | (self.steps == self.ends)))

    def _advance(self, step: Any, inputs: Iterator[Any], advance: Advance, began: float) -> None:
        constants, resident = self.constants, self.program.resident

        def call(batch: Any) -> Report:
            self.state, report = step(self.state, constants, resident, batch)
            return report

        for report in paced(map(call, inputs), self.program.calls_ahead):
            running = self.running
            self.steps += running
            examples = (self.steps - self.first) * self.config.batch_size
            np.divide(examples, time.perf_counter() - began, out=self.speeds, where=running)
            due = running & ((self.steps % self.config.log_every == 0) | (self.steps == self.ends))
            advance(note=self._log(report, due) if due.any() else "")
            if self.diverged.any() and not self.running.any():
                break

    def _log(self, report: Report, due: np.ndarray) -> str:
        loss, diverged = (values[: len(due)] for values in jax.device_get(report))
        self.diverged |= diverged
        self.recorder.log(due & ~diverged, self.steps, loss)
        return "diverged" if diverged.all() else f"loss {loss[~diverged].mean():.4f}"

    def _checkpoint(self, due: np.ndarray) -> None:
        # Waiting for the last one bounds the copies of the state to one.
        self.diverged |= self.recorder.wait()
        if (due := due & ~self.diverged).any():
            validation = self._infer(self.state.params, "validation", due)
            self.recorder.checkpoint(due, self.state, validation, self.speeds.copy())

    def finish(self) -> list[dict[str, Any]]:
        """Tests each member's best checkpoint: the only look at test data."""
        program, params, sound = self.program, self.state.params, ~self.diverged
        best = {m: self.checkpoints[m].best for m in np.flatnonzero(sound).tolist()}
        if earlier := [m for m in best if best[m] != self.steps[m]]:
            own = program.unstack(params)
            for m in earlier:
                own[m] = self.checkpoints[m].load_weights(best[m]).params
            params = program.stack(own)
        validation, test = (self._evaluate(params, name, sound) for name in ("validation", "test"))
        has_unseen = np.array([bool(a or b) for a, b in zip(validation, test, strict=True)])
        train = self._evaluate(params, "train", sound & ~has_unseen)

        results, steps = [], program.unstack(self.state.step)
        for m, member in enumerate(self.members):
            result = {
                "step": int(steps[m]),
                "checkpoint": best.get(m),
                "diverged": bool(self.diverged[m]),
                "split": "test" if test[m] else "validation" if validation[m] else "train",
                "metrics": test[m] or validation[m] or train[m],
                "validation": validation[m],
                "examples_per_second": float(self.speeds[m]),
            }
            if result["metrics"]:
                groups = program.task.layout.schema.labels
                member.run.keep_scores([labelled_scores(self.scored[m], name) for name in groups])
            member.run.finish(result)
            results.append(result)
        return results

    def _evaluate(self, params: Any, split: str, wanted: np.ndarray) -> list[dict[str, float]]:
        groups = self.program.task.layout.schema.labels
        inferred = self._infer(params, split, wanted)
        metrics = [
            metrics_of(own, groups, self.program.task.model) if own else {} for own in inferred
        ]
        self.scored |= {m: own for m, own in enumerate(inferred) if metrics[m]}
        return metrics

    def _infer(self, params: Any, split: str, wanted: np.ndarray) -> Sequence[Any]:
        """None for a member that is not `wanted`, or lacks the split."""
        rows = [own if wanted[m] else own[:0] for m, own in enumerate(self._rows(split))]
        if not any(map(len, rows)):
            return [None] * len(rows)
        inferred = infer_rows(self.program, params, self.constants, rows)
        return [inferred[m] if len(own) else None for m, own in enumerate(rows)]

    def _rows(self, split: str) -> list[np.ndarray]:
        return [member.splits[split] for member in self.members]
