"""A run's Orbax checkpoints: the latest, and the best on validation data."""

from typing import NamedTuple

import jax
import numpy as np
from orbax.checkpoint import v1 as orbax

from jaxsocial.errors import UserError
from jaxsocial.layers.standardized import Moments
from jaxsocial.training.run import CHECKPOINTS, Run
from jaxsocial.training.step import State


class Snapshot(NamedTuple):
    """One member, on the host: it knows nothing of devices, so any number can take it up."""

    state: State
    moments: dict[str, Moments]


class Checkpoints:
    def __init__(self, run: Run) -> None:
        policies = orbax.training.preservation_policies
        best = policies.BestN(
            get_metric_fn=lambda metrics: metrics["merit"],
            n=1,
            keep_checkpoints_without_metrics=False,
        )
        self._run = run
        self._store = orbax.training.Checkpointer(
            run.path / CHECKPOINTS,
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(1), best]),
        )

    def save(self, snapshot: Snapshot, merit: float | None) -> None:
        """Writes in the background. Of two checkpoints, the one of higher `merit` is the better."""
        metrics = None if merit is None else {"merit": merit}
        tree = {"state": snapshot.state._asdict(), "moments": snapshot.moments}
        self._store.save_async(int(snapshot.state.step), tree, metrics=metrics)

    @property
    def latest(self) -> int | None:
        return self._store.latest.step if self._store.latest else None

    @property
    def best(self) -> int:
        """Without validation data, the latest."""
        self._store.wait()
        ranked = [(c.metrics["merit"], c.step) for c in self._store.checkpoints if c.metrics]  # type: ignore[index, call-overload]
        if self.latest is None:
            raise UserError(
                f"{self._run.path} has no checkpoint yet. Let 'jaxsocial train' run on."
            )
        return max(ranked)[1] if ranked else self.latest

    def load(self, step: int, state_shapes: State, moments: dict[str, Moments]) -> Snapshot:
        """`state_shapes` are a grid's, with their leading axis of members."""
        state = jax.tree.map(lambda x: np.empty(x.shape[1:], x.dtype), state_shapes)
        try:
            tree = self._store.load(step, {"state": state._asdict(), "moments": moments})
        except (OSError, ValueError, KeyError) as error:
            raise UserError(
                f"Cannot read {self._run.path / CHECKPOINTS / str(step)}: it is damaged, or the "
                f"run's config.yaml was edited ({str(error).splitlines()[0][:200]})."
            ) from error
        return Snapshot(State(**tree["state"]), tree["moments"])

    def close(self) -> None:
        self._store.close()
