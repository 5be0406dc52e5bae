"""Tests each member's best checkpoint: the only look at test data."""

from typing import Any

import numpy as np

from jaxsocial.metrics import Metrics
from jaxsocial.runtime import distributed
from jaxsocial.runtime.progress import log
from jaxsocial.training.evaluation import labelled_scores, metrics_of
from jaxsocial.training.grid import Grid, Member


def finish(grid: Grid) -> list[dict[str, Any]]:
    program, sound = grid.program, ~grid.diverged
    groups = program.task.spec.schema.labels
    best = distributed.run_on_host0(
        lambda: [own.best if sound[m] else None for m, own in enumerate(grid.checkpoints)]
    )
    params = _weights_at(grid, best)
    scored: dict[int, Any] = {}  # by member: the split that last gave it metrics

    def evaluate(split: str, wanted: np.ndarray) -> list[Metrics]:
        inferred = grid.infer(params, split, wanted)
        metrics = [metrics_of(own, groups, program.task.model) if own else {} for own in inferred]
        scored.update({m: own for m, own in enumerate(inferred) if metrics[m]})
        return metrics

    validation, test = evaluate("validation", sound), evaluate("test", sound)
    steps = program.unstack(grid.state.step)

    def record(m: int) -> dict[str, Any]:
        result = {
            "step": int(steps[m]),
            "checkpoint": best[m],
            "diverged": not sound[m],
            "split": "test" if test[m] else "validation" if validation[m] else None,
            "metrics": test[m] or validation[m],
            "validation": validation[m],
            "left_out": _copies_left_out(grid.members[m], len(program.loader.records)),
            "examples_per_second": float(grid.speeds[m]),
        }
        run = grid.members[m].run
        if m in scored:
            run.keep_scores([labelled_scores(scored[m], name) for name in groups])
        run.finish(result)
        return result

    return distributed.run_on_host0(lambda: [record(m) for m in range(len(sound))])


def _copies_left_out(member: Member, records: int) -> int:
    """Returns how many held-out clips are not scored, as copies of clips in an earlier split."""
    left_out = records - sum(map(len, member.splits.values()))
    if left_out:
        log.warning(
            f"{member.run.path.name}: Leaving out {left_out:,} held-out clips that are copies of "
            "training or validation clips."
        )
    return left_out


def _weights_at(grid: Grid, steps: list[int | None]) -> Any:
    earlier = {m: step for m, step in enumerate(steps) if step and step != grid.steps[m]}
    if not earlier:
        return grid.state.params
    own = grid.program.unstack(grid.state.params)
    for m, step in earlier.items():
        own[m] = grid.checkpoints[m].load_weights(step).params
    return grid.program.stack(own)
