"""Tests each member's best checkpoint: the only look at test data."""

from typing import Any

import numpy as np

from jaxsocial import hosts
from jaxsocial.training.evaluation import labelled_scores, metrics_of
from jaxsocial.training.grid import Grid


def finish(grid: Grid) -> list[dict[str, Any]]:
    program, sound = grid.program, ~grid.diverged
    groups = program.task.layout.schema.labels
    best = hosts.on_first(
        lambda: [own.best if sound[m] else None for m, own in enumerate(grid.checkpoints)]
    )
    params = _weights_at(grid, best)
    scored: dict[int, Any] = {}  # by member: the split that last gave it metrics

    def evaluate(split: str, wanted: np.ndarray) -> list[dict[str, float]]:
        inferred = grid.infer(params, split, wanted)
        metrics = [metrics_of(own, groups, program.task.model) if own else {} for own in inferred]
        scored.update({m: own for m, own in enumerate(inferred) if metrics[m]})
        return metrics

    validation, test = evaluate("validation", sound), evaluate("test", sound)
    train = evaluate("train", sound & [m not in scored for m in range(len(sound))])
    steps = program.unstack(grid.state.step)

    def record(m: int) -> dict[str, Any]:
        result = {
            "step": int(steps[m]),
            "checkpoint": best[m],
            "diverged": not sound[m],
            "split": "test" if test[m] else "validation" if validation[m] else "train",
            "metrics": test[m] or validation[m] or train[m],
            "validation": validation[m],
            "examples_per_second": float(grid.speeds[m]),
        }
        run = grid.members[m].run
        if m in scored:
            run.keep_scores([labelled_scores(scored[m], name) for name in groups])
        run.finish(result)
        return result

    return hosts.on_first(lambda: [record(m) for m in range(len(sound))])


def _weights_at(grid: Grid, steps: list[int | None]) -> Any:
    earlier = {m: step for m, step in enumerate(steps) if step and step != grid.steps[m]}
    if not earlier:
        return grid.state.params
    own = grid.program.unstack(grid.state.params)
    for m, step in earlier.items():
        own[m] = grid.checkpoints[m].load_weights(step).params
    return grid.program.stack(own)
