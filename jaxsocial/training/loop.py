"""The one training loop. It trains a grid of runs that share a compiled program."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxsocial.data.splits import Splits
from jaxsocial.progress import Advance, progress
from jaxsocial.training import moments
from jaxsocial.training.checkpoints import Checkpoints, Snapshot
from jaxsocial.training.evaluation import infer_rows, metrics_of, paced
from jaxsocial.training.journal import Journal
from jaxsocial.training.program import Program, constants_of
from jaxsocial.training.run import Run
from jaxsocial.training.step import Report


@dataclass(frozen=True)
class Member:
    run: Run
    splits: Splits


def fit(program: Program, members: Sequence[Member]) -> list[dict[str, Any]]:
    """Trains or resumes each member to its end, and returns each one's result."""
    with ExitStack() as stack:
        return _Grid(program, members, stack).fit()


def measure_moments(program: Program, rows: Sequence[np.ndarray]) -> list[Any]:
    inputs = program.evaluation_inputs([moments.sample_of(own) for own in rows])
    batches = paced(program.measure(program.resident, batch) for batch in inputs)
    return [moments.combine(parts) for parts in zip(*map(program.unstack, batches), strict=True)]


class _Grid:
    def __init__(self, program: Program, members: Sequence[Member], stack: ExitStack) -> None:
        self.program, self.members, self.train = program, members, program.task.config.train
        self.checkpoints = [stack.enter_context(closing(Checkpoints(m.run))) for m in members]
        saved = [None if c.latest is None else self._load(c, c.latest) for c in self.checkpoints]

        rows = self._rows("train")
        measured = [None] * len(members) if all(saved) else measure_moments(program, rows)
        self.moments = [s.moments if s else new for s, new in zip(saved, measured, strict=True)]
        own = [
            constants_of(member.run.config, len(rows[m]), self.moments[m])
            for m, member in enumerate(members)
        ]
        self.constants = program.stack(own)
        self.state = program.start(self.constants)
        if any(saved):
            fresh = program.unstack(self.state)
            states = [s.state if s else new for s, new in zip(saved, fresh, strict=True)]
            self.state = program.stack(states)

        self.steps = np.array([int(s.state.step) if s else 0 for s in saved])
        self.ends = np.array([int(constants.steps) for constants in own])
        self.diverged = np.zeros(len(members), bool)
        self.journals = [
            stack.enter_context(closing(Journal(member.run, int(step))))
            for member, step in zip(members, self.steps, strict=True)
        ]

    def fit(self) -> list[dict[str, Any]]:
        program, first = self.program, self.steps.copy()
        seeds, count = [m.run.config.seed for m in self.members], int((self.ends - first).max())
        inputs = program.training_inputs(self._rows("train"), seeds, list(first), count)
        # Compiled and loaded before the clock starts.
        _ = program.step, program.infer, program.resident
        began = ended = time.perf_counter()
        with progress("Training", count) as advance:
            while (running := (self.steps < self.ends) & ~self.diverged).any():
                every = self.train.checkpoint_every
                to_checkpoint = (every - self.steps[running] % every).min()
                count = min(to_checkpoint, (self.ends - self.steps)[running].max())
                self._advance(itertools.islice(inputs, int(count)), advance)
                ended = time.perf_counter()
                due = (self.steps % every == 0) | (self.steps == self.ends)
                self._checkpoint(running & due & ~self.diverged)
        examples = (self.steps - first) * self.train.batch_size
        return self._finish(examples / max(ended - began, 1e-9))

    def _advance(self, inputs: Iterator[Any], advance: Advance) -> None:
        def step(batch: Any) -> Report:
            self.state, report = self.program.step(
                self.state, self.constants, self.program.resident, batch
            )
            return report

        for report in paced(map(step, inputs)):
            running = (self.steps < self.ends) & ~self.diverged
            self.steps += running
            due = running & ((self.steps % self.train.log_every == 0) | (self.steps == self.ends))
            advance(note=self._log(report, due) if due.any() else "")
            if ((self.steps == self.ends) | self.diverged).all():
                break

    def _log(self, report: Report, due: np.ndarray) -> str:
        loss, diverged = (values[: len(due)] for values in jax.device_get(report))
        self.diverged |= diverged
        for m in np.flatnonzero(due & ~diverged):
            self.journals[m].write(int(self.steps[m]), "train", {"loss": float(loss[m])})
        return f"loss {loss.mean():.4f}"

    def _checkpoint(self, due: np.ndarray) -> None:
        validation = self._evaluate(self.state.params, "validation", due)
        for m, state in enumerate(self.program.unstack(self.state)):
            sound = not state.diverged and all(
                np.isfinite(p).all() for p in jax.tree.leaves(state.params)
            )
            self.diverged[m] |= not sound
            if due[m] and sound:
                merit = None
                if metrics := validation[m]:
                    self.journals[m].write(int(state.step), "validation", metrics)
                    merit = (
                        -metrics["loss"]
                        if self.train.best_by == "loss"
                        else metrics[self.train.best_by]
                    )
                self.checkpoints[m].save(Snapshot(state, self.moments[m]), merit)

    def _finish(self, speeds: np.ndarray) -> list[dict[str, Any]]:
        """Tests each member's best checkpoint: the only look at test data."""
        states = self.program.unstack(self.state)
        params, best = [state.params for state in states], {}
        for m in map(int, np.flatnonzero(~self.diverged)):
            best[m] = self.checkpoints[m].best
            if best[m] != self.steps[m]:
                params[m] = self._load(self.checkpoints[m], best[m]).state.params
        stacked = self.program.stack(params)
        validation, test = (
            self._evaluate(stacked, s, ~self.diverged) for s in ("validation", "test")
        )
        unseen = np.array([bool(a or b) for a, b in zip(validation, test, strict=True)])
        train = self._evaluate(stacked, "train", ~self.diverged & ~unseen)

        results = []
        for m, member in enumerate(self.members):
            split = "test" if test[m] else "validation" if validation[m] else "train"
            result = {
                "step": int(states[m].step),
                "checkpoint": best.get(m),
                "diverged": bool(self.diverged[m]),
                "split": split,
                "metrics": test[m] or validation[m] or train[m],
                "validation": validation[m],
                "examples_per_second": float(speeds[m]),
            }
            member.run.finish(result)
            results.append(result)
        return results

    def _evaluate(self, params: Any, split: str, wanted: np.ndarray) -> list[dict[str, float]]:
        """Each member's metrics; empty for one that is not `wanted` or lacks the split."""
        rows = [
            own if want else own[:0] for own, want in zip(self._rows(split), wanted, strict=True)
        ]
        if not any(map(len, rows)):
            return [{} for _ in rows]
        groups = self.program.task.layout.schema.labels
        return [
            metrics_of(own, groups)
            for own in infer_rows(self.program, params, self.constants, rows)
        ]

    def _rows(self, split: str) -> list[np.ndarray]:
        return [member.splits[split] for member in self.members]

    def _load(self, checkpoints: Checkpoints, step: int) -> Snapshot:
        return checkpoints.load(step, self.program.state_shapes, self.program.moment_shapes)
