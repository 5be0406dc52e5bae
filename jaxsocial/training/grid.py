"""Runs that share a compiled program, on the devices: taken up from checkpoints, or begun."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxsocial.config.schema import steps_of
from jaxsocial.data.folds import Splits
from jaxsocial.layers.standardized import FeatureStats
from jaxsocial.runs.checkpoints import Checkpoints, Snapshot
from jaxsocial.runs.run import Run
from jaxsocial.runtime import distributed
from jaxsocial.training import stats
from jaxsocial.training.constants import constants_of, fit_buffers
from jaxsocial.training.evaluation import infer_rows, paced
from jaxsocial.training.program import Program
from jaxsocial.training.step import Constants


@dataclass(frozen=True)
class Member:
    run: Run
    splits: Splits


class Grid:
    """Arrays on the host have an entry for each member, and are the same on all hosts."""

    def __init__(self, program: Program, members: Sequence[Member]) -> None:
        self.program, self.members = program, members
        self.checkpoints = [Checkpoints(member.run) for member in members]
        latest = distributed.run_on_host0(lambda: [own.resume() for own in self.checkpoints])
        saved = [
            own.load(step, program.state_shapes) if step else None
            for own, step in zip(self.checkpoints, latest, strict=True)
        ]
        self.own_constants = self._constants(saved)
        self.constants = program.stack(self.own_constants)
        if any(saved):
            fresh = [] if all(saved) else program.unstack(program.start(self.constants))
            self.state = program.stack([s.state if s else fresh[m] for m, s in enumerate(saved)])
        else:
            self.state = program.start(self.constants)
        self.steps, self.diverged = np.array(latest), np.zeros(len(members), bool)
        self.speeds = np.array([own.examples_per_second for own in self.checkpoints])

    def rows(self, split: str) -> list[np.ndarray]:
        return [member.splits[split] for member in self.members]

    def infer(self, params: Any, split: str, wanted: np.ndarray) -> Sequence[Any]:
        """None for a member that is not `wanted`, or lacks the split."""
        rows = [own if wanted[m] else own[:0] for m, own in enumerate(self.rows(split))]
        if not any(map(len, rows)):
            return [None] * len(rows)
        inferred = infer_rows(self.program, params, self.constants, rows)
        return [inferred[m] if len(own) else None for m, own in enumerate(rows)]

    def _constants(self, saved: Sequence[Snapshot | None]) -> list[Constants]:
        program, rows = self.program, self.rows("train")
        measured = [] if all(saved) else measure_moments(program, rows)
        dataset: Any = program.loader.records
        constants = []
        for m, (member, snapshot) in enumerate(zip(self.members, saved, strict=True)):
            config, examples = member.run.config, len(rows[m])
            if snapshot:
                own = snapshot.stats, snapshot.buffers
            else:
                own = measured[m], fit_buffers(config, program.task.spec, dataset, rows[m])
            planned = steps_of(member.run.planned.train, examples)
            constants.append(constants_of(config, examples, *own, planned=planned))
        return constants


def measure_moments(program: Program, rows: Sequence[np.ndarray]) -> list[dict[str, FeatureStats]]:
    if not program.stats_shapes:
        return [{} for _ in rows]
    inputs = program.evaluation_inputs([stats.sample_of(own) for own in rows])
    calls = (program.measure(program.resident, batch) for batch in inputs)
    batches = map(program.unstack, paced(calls, program.calls_ahead))
    return [stats.combine(parts) for parts in zip(*batches, strict=True)]
