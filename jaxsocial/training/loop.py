"""The one training loop. It restores, trains and tests a group of runs."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxsocial.config.schema import steps_of
from jaxsocial.data.folds import Splits
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.models.base import Params
from jaxsocial.runs.checkpoints import Checkpoints, Snapshot, TrainState
from jaxsocial.runs.metric_log import read_entries
from jaxsocial.runs.run import METRICS, Run
from jaxsocial.runtime import distributed
from jaxsocial.runtime.devices import keep_freed_memory
from jaxsocial.runtime.progress import Advance, log, progress
from jaxsocial.training.compile import CompiledSteps
from jaxsocial.training.constants import RunParams, fit_buffers, fit_class_weights, make_run_params
from jaxsocial.training.evaluation import Inferred, labelled_scores, metrics_of
from jaxsocial.training.step import StepMetrics
from jaxsocial.training.stopping import (
    EarlyStopping,
    StopSignal,
    checkpoint_interval,
    deferred_signals,
)
from jaxsocial.training.warm_start import SourceRun, WarmStart, load_pretrained
from jaxsocial.training.writer import AsyncWriter, Callback, Event, SaveRequest, notify

Result = dict[str, Any]  # what `jaxsocial.train` returns


@dataclass(frozen=True)
class RunSpec:
    """A run that has begun, and the rows of the dataset that it trains, validates and tests on."""

    run: Run
    splits: Splits


@dataclass
class RunProgress:
    """How far a group has come. Each array has an entry for each run, the same on all hosts."""

    steps: np.ndarray
    diverged: np.ndarray
    examples_per_second: np.ndarray


def fit(
    compiled: CompiledSteps, specs: Sequence[RunSpec], callbacks: Sequence[Callback] = ()
) -> list[Result]:
    """Trains or resumes each run to its end, tests it, and returns each one's result.

    On SIGTERM or Ctrl-C it saves, and raises `SystemExit` or `KeyboardInterrupt`.
    """
    backend, runs = compiled.fns.backend, [spec.run for spec in specs]
    with distributed.scope():
        group = RunGroup(compiled, specs)
        with closing(AsyncWriter(compiled.fns, runs, group.first_steps, callbacks)) as writer:
            # This ends before the clock starts, and before signals have to wait.
            jax.block_until_ready((compiled.resident, group.state))
            with keep_freed_memory(backend), deferred_signals(writer.poll) as stop:
                reached = _Loop(group, writer, stop).train()
        if reached.diverged.any() and backend.kernels:
            log.warning(
                "A loss was not finite, which a kernel's time-out on a shared GPU can cause. "
                "Going on from the last checkpoint without kernels."
            )
            del group  # frees the state on the devices
            return fit(compiled.without_kernels(), specs, callbacks)
        results = _test(group, reached)
        events = [
            Event(run.path, run.config, r["step"], r["split"], dict(r["metrics"]), final=True)
            for run, r in zip(runs, results, strict=True)
        ]
        distributed.run_on_host0(lambda: notify(callbacks, events))
        return results


class RunGroup:
    """The state of some runs on the devices. Only its own methods change it.

    Attributes:
        compiled: the steps that the runs share.
        specs: the runs.
        checkpoints: each run's.
        first_steps: the step of the checkpoint that each was restored from, or 0.
        run_params: each run's, on the host.
        state: all runs' `TrainState`, stacked.
    """

    def __init__(self, compiled: CompiledSteps, specs: Sequence[RunSpec]) -> None:
        """Restores each run from its latest checkpoint, or else initialises it."""
        self.compiled, self.specs = compiled, specs
        self.checkpoints = [Checkpoints(spec.run) for spec in specs]
        latest = distributed.run_on_host0(lambda: [ckpt.resume() for ckpt in self.checkpoints])
        self.first_steps = np.array(latest)
        restored = {
            index: self.checkpoints[index].load(step, compiled.mesh_fns.state_shapes)
            for index, step in enumerate(latest)
            if step
        }
        warm_starts = self._warm_starts(restored)
        all_restored = len(restored) == len(specs)
        measured = [{}] * len(specs) if all_restored else compiled.measure_stats(self.rows("train"))
        self.run_params = [
            self._run_params(spec, restored.get(index), measured[index], warm_starts.get(index))
            for index, spec in enumerate(specs)
        ]
        self._stacked_run_params = compiled.sharding.stack(self.run_params)
        if not restored:
            self.state = self._initial_state(warm_starts)
            return
        new = [] if all_restored else compiled.sharding.unstack(self._initial_state(warm_starts))
        states = [restored[i].state if i in restored else new[i] for i in range(len(specs))]
        self.state = compiled.sharding.stack(states)

    @property
    def dataset(self) -> Dataset:
        """The dataset of all the runs."""
        records: Any = self.compiled.feed.loader.records
        return records

    def rows(self, split: str) -> list[np.ndarray]:
        """Returns each run's rows of a split."""
        return [spec.splits[split] for spec in self.specs]

    def step(self, stage: int, inputs: Any) -> StepMetrics:
        """Dispatches one step for all runs, without waiting for it."""
        self.state, metrics = self.compiled.steps[stage](
            self.state, self._stacked_run_params, self.compiled.resident, inputs
        )
        return metrics

    def freeze(self, index: int, step: int) -> None:
        """Ends one run's training at `step`. Further steps of the group leave it as it is."""
        last_step: Any = np.int32(step)
        self.run_params[index] = self.run_params[index]._replace(steps=last_step)
        steps = self.compiled.sharding.stack([run.steps for run in self.run_params])
        self._stacked_run_params = self._stacked_run_params._replace(steps=steps)

    def infer(self, params: Params, split: str, wanted: np.ndarray) -> dict[int, Inferred]:
        """Evaluates stacked `params`. Returns a result for each `wanted` run with that split."""
        rows = [rows if wanted[i] else rows[:0] for i, rows in enumerate(self.rows(split))]
        if not any(map(len, rows)):
            return {}
        inferred = self.compiled.infer_rows(params, self._stacked_run_params, rows)
        return {index: result for index, result in enumerate(inferred) if len(rows[index])}

    def params_from(self, steps: dict[int, int]) -> Params:
        """Returns the stacked weights, with those of some runs read from a checkpoint's step."""
        if not steps:
            return self.state.params
        params = self.compiled.sharding.unstack(self.state.params)
        for index, step in steps.items():
            params[index] = self.checkpoints[index].load_weights(step).params
        return self.compiled.sharding.stack(params)

    def _warm_starts(self, restored: dict[int, Snapshot]) -> dict[int, WarmStart]:
        """Loads `train.init_from` for the new runs that have it, each source only once."""
        fns = self.compiled.fns
        open_source = cache(lambda path: SourceRun(path, fns.config, fns.spec, self.dataset))
        load, warm_starts = cache(SourceRun.load), {}
        for index, spec in enumerate(self.specs):
            if index in restored or not (path := spec.run.config.train.init_from):
                continue
            unseen = open_source(path).without_seen(spec.splits)
            if any(len(unseen[split]) < len(rows) for split, rows in spec.splits.items()):
                raise UserError(
                    f"train.init_from: {path} was trained again, on clips that {spec.run.path} "
                    "holds out. Pass --overwrite."
                )
            warm_starts[index] = load(open_source(path))
        return warm_starts

    def _run_params(
        self,
        spec: RunSpec,
        restored: Snapshot | None,
        stats: dict[str, FeatureStats],
        warm_start: WarmStart | None,
    ) -> RunParams:
        config, rows = spec.run.config, spec.splits["train"]
        training_data = config, self.compiled.fns.spec, self.dataset, rows
        if restored:
            stats, buffers = restored.stats, restored.buffers
        else:
            buffers = fit_buffers(*training_data)
        if warm_start:
            stats = warm_start.stats(stats)
            buffers = warm_start.buffers(buffers, fit_buffers(*training_data, max_records=0))
        planned = steps_of(spec.run.planned.train, len(rows))
        class_weights = fit_class_weights(*training_data)
        return make_run_params(config, len(rows), stats, buffers, planned, class_weights)

    def _initial_state(self, warm_starts: dict[int, WarmStart]) -> TrainState:
        fns, mesh_fns, sharding = self.compiled.fns, self.compiled.mesh_fns, self.compiled.sharding
        state = mesh_fns.init(self._stacked_run_params)
        if not (warm_starts or fns.model.pretrained(fns.config.model)):
            return state
        pretrained = load_pretrained(fns)
        # The optimiser's state is made again below, and dropping it here frees its memory.
        state = state._replace(params=state.params | sharding.stack([pretrained]), optimizer=[])
        if warm_starts:
            params = sharding.unstack(state.params)
            for index, warm_start in warm_starts.items():
                params[index] = warm_start.params(params[index])
            state = state._replace(params=sharding.stack(params))
        # Some optimisers remember the first weights.
        optimizer = mesh_fns.init_optimizers(state.params, self._stacked_run_params)
        return state._replace(optimizer=optimizer)


class _Loop:
    """Decides when a group steps, logs, validates, saves and stops.

    It counts the steps on the host, so that it need not wait for the devices to know them. Each
    array has an entry for each run, since runs differ in where they take up and where they end.
    """

    def __init__(self, group: RunGroup, writer: AsyncWriter, stop: StopSignal) -> None:
        self.group, self.writer, self.stop = group, writer, stop
        self.config = group.compiled.fns.config.train
        self.steps, self.saved_steps = group.first_steps.copy(), group.first_steps.copy()
        self.diverged = np.zeros(len(group.specs), bool)
        self.speeds = np.array([ckpt.examples_per_second for ckpt in group.checkpoints])
        self.stage = 0
        # [stages, runs]. The last row is where each run ends.
        self.stage_ends = np.array([[*run.bounds[1:-1], run.steps] for run in group.run_params]).T
        self.checkpoint_every = np.array(
            [checkpoint_interval(s.run.planned, len(s.splits["train"])) for s in group.specs]
        )
        self.early_stopping: dict[int, EarlyStopping] = {}
        for index, spec in enumerate(group.specs):
            if patience := spec.run.config.train.patience:
                self._resume_early_stopping(index, patience)
        self.start_time = time.perf_counter()

    def train(self) -> RunProgress:
        """Runs all stages, or until a signal comes, and saves the last step."""
        with progress("Training", int((self.stage_ends[-1] - self.steps).max())) as advance:
            for stage in range(len(self.stage_ends)):
                self.stage = stage
                self._train_stage(advance)
        self._wait_for_writer()
        self.stop.poll()
        if self.stop.agreed:
            # Without validation, it adds no line to the log and cannot become the best.
            self._checkpoint(~self.diverged, validate=False)
            self._wait_for_writer()
            log.info(
                f"Stopped at step {self.steps.max()}, and saved. The same command continues, "
                "without --overwrite."
            )
        return RunProgress(self.steps, self.diverged, self.speeds)

    def _running(self) -> np.ndarray:
        """Returns which runs have steps left in the current stage."""
        return (self.steps < self.stage_ends[self.stage]) & ~self.diverged

    def _is_due(self, every: int | np.ndarray) -> np.ndarray:
        return (self.steps % every == 0) | (self.steps == self.stage_ends[-1])

    def _train_stage(self, advance: Advance) -> None:
        group, every = self.group, self.checkpoint_every
        ends = self.stage_ends[self.stage]  # a view, which early stopping shortens
        seeds = [spec.run.config.seed for spec in group.specs]
        total = int((ends - self.steps).max(initial=0))
        inputs = group.compiled.feed.training_inputs(
            group.rows("train"), seeds, list(self.steps), total
        )
        self.stop.poll()  # and learn the pace anew: this stage's steps may be far slower
        with closing(inputs):
            while (running := self._running()).any() and not self.stop.agreed:
                to_checkpoint = (every - self.steps % every)[running].min()
                count = min(to_checkpoint, (ends - self.steps)[running].max())
                self._take_steps(itertools.islice(inputs, int(count)), advance)
                self._checkpoint(running & self._is_due(every))
                if self.early_stopping:  # which must know the metrics before the next step
                    self._wait_for_writer()

    def _take_steps(self, inputs: Iterator[Any], advance: Advance) -> None:
        group = self.group
        inputs = itertools.takewhile(lambda _: not self.stop.before_step(), inputs)
        for metrics in group.compiled.limit_in_flight(group.step(self.stage, x) for x in inputs):
            running = self._running()
            self.steps += running
            examples = (self.steps - group.first_steps) * self.config.batch_size
            seconds = time.perf_counter() - self.start_time
            np.divide(examples, seconds, out=self.speeds, where=running)
            due = running & self._is_due(self.config.log_every)
            advance(note=self._log_losses(metrics, due) if due.any() else "")
            if self.diverged.any() and not self._running().any():
                break

    def _log_losses(self, metrics: StepMetrics, due: np.ndarray) -> str:
        """Logs the losses that are `due`, notes any divergence, and returns a progress note."""
        loss, diverged = (values[: len(due)] for values in jax.device_get(metrics))
        self.diverged |= diverged
        logged = np.flatnonzero(due & ~diverged).tolist()
        self.writer.log_losses([(i, int(self.steps[i]), float(loss[i])) for i in logged])
        return "diverged" if diverged.all() else f"loss {loss[~diverged].mean():.4f}"

    def _checkpoint(self, due: np.ndarray, validate: bool = True) -> None:
        group = self.group
        self._wait_for_writer()  # so that there is at most one copy of the state
        due = due & ~self.diverged & (self.steps > self.saved_steps)
        if not due.any():
            return
        validation = group.infer(group.state.params, "validation", due & validate)
        requests = {
            i: SaveRequest(
                group.checkpoints[i], group.run_params[i], validation.get(i), float(self.speeds[i])
            )
            for i in np.flatnonzero(due).tolist()
        }
        # The writer gets a copy, since the next step overwrites the state.
        self.writer.save(group.compiled.sharding.unstack_later(group.state), requests)
        self.saved_steps[due] = self.steps[due]

    def _wait_for_writer(self) -> None:
        for index, step, is_finite, metrics in self.writer.wait():
            self.diverged[index] |= not is_finite
            if metrics and index in self.early_stopping:
                self.early_stopping[index].update(step, metrics)
                self._stop_if_out_of_patience(index)

    def _resume_early_stopping(self, index: int, patience: int) -> None:
        """Replays the validations in a run's log, so that a resume stops at the same step."""
        run, last_stage = self.group.specs[index].run, int(self.group.run_params[index].bounds[-2])

        def validations() -> list[dict[str, Any]]:
            entries = read_entries(run.path / METRICS, self.steps[index])
            return [entry for entry in entries if entry["split"] == "validation"]

        self.early_stopping[index] = EarlyStopping(patience, self.config.best_by, last_stage)
        for entry in distributed.run_on_host0(validations):
            self.early_stopping[index].update(entry["step"], entry)
        self._stop_if_out_of_patience(index)

    def _stop_if_out_of_patience(self, index: int) -> None:
        stopping, step = self.early_stopping[index], int(self.steps[index])
        if stopping.should_stop and step < self.stage_ends[-1, index]:
            self.stage_ends[-1, index] = step
            self.group.freeze(index, step)
            log.info(
                f"{self.group.specs[index].run.path.name}: Stopping early at step {step}, with "
                f"train.patience={stopping.patience} used up."
            )


def _test(group: RunGroup, reached: RunProgress) -> list[Result]:
    """Scores each run's best checkpoint on validation and test data, and writes its result."""
    fns, finite = group.compiled.fns, ~reached.diverged
    labels = fns.spec.schema.labels
    best = distributed.run_on_host0(
        lambda: [ckpt.best if finite[i] else None for i, ckpt in enumerate(group.checkpoints)]
    )
    params = group.params_from({i: s for i, s in enumerate(best) if s and s != reached.steps[i]})
    inferred = {split: group.infer(params, split, finite) for split in ("validation", "test")}
    # A run that diverged stopped on the device before the host heard of it.
    last_steps = group.compiled.sharding.unstack(group.state.step)

    def finish(index: int, spec: RunSpec) -> Result:
        metrics = {
            split: metrics_of(by_run[index], labels, fns.model) if index in by_run else {}
            for split, by_run in inferred.items()
        }
        split = next((name for name in ("test", "validation") if metrics[name]), None)
        result = {
            "step": int(last_steps[index]),
            "checkpoint": best[index],
            "diverged": not finite[index],
            "split": split,
            "metrics": metrics[split] if split else {},
            "validation": metrics["validation"],
            "left_out": _count_left_out(spec, len(group.dataset)),
            "examples_per_second": float(reached.examples_per_second[index]),
        }
        if split:
            spec.run.keep_scores([labelled_scores(inferred[split][index], name) for name in labels])
        spec.run.finish(result)
        return result

    return distributed.run_on_host0(lambda: list(itertools.starmap(finish, enumerate(group.specs))))


def _count_left_out(spec: RunSpec, records: int) -> int:
    """Returns how many held-out clips are not scored, because the weights have seen them."""
    left_out = records - sum(map(len, spec.splits.values()))
    if left_out:
        source = spec.run.config.train.init_from
        whose = f", its own or those of {source}" if source else ""
        log.warning(
            f"{spec.run.path.name}: Leaving out {left_out:,} held-out clips that are copies of "
            f"training or validation clips{whose}."
        )
    return left_out
