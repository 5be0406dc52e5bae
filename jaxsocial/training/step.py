"""One run's pure functions. They see one device's share of a batch, along the axis `DATA`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int32, UInt32

from jaxsocial.config import fields
from jaxsocial.config.schema import Config
from jaxsocial.core.backend import Backend
from jaxsocial.core.rows import Rows
from jaxsocial.data.spec import BatchSpec
from jaxsocial.layers.standardized import FeatureStats
from jaxsocial.models import model_class
from jaxsocial.models.base import EXAMPLES, Context, LossTerm, Model, Stage
from jaxsocial.plugins.source import Sources
from jaxsocial.runs.checkpoints import TrainState
from jaxsocial.runs.code import current_sources
from jaxsocial.runtime.devices import DATA
from jaxsocial.training.optimizer import full_rate, optimizer, rate_share, with_slow_groups

# From the weights that move, the examples' own state, and a batch.
Terms = Callable[[Any, Any, Any], dict[str, LossTerm]]


def loss_and_gradients(
    terms: Terms, params: Any, own: Any, batch: Any, parts: int
) -> tuple[Array, Any, Any]:
    """The global loss, its gradient for `params`, and that for this device's examples."""

    def weights(own: Any, batch: Any) -> dict[str, Array]:
        # The compiler drops the network from this pass, unless a weight depends on it.
        return {name: term.weights.sum() for name, term in terms(params, own, batch).items()}

    def share_of_loss(params: Any, own: Any, batch: Any, totals: Any) -> Array:
        loss = jnp.float32(0)
        for name, (values, weights) in terms(params, own, batch).items():
            total = totals[name] if totals else lax.psum(weights.sum(), DATA)
            loss += (values * weights).sum(where=weights > 0) / jnp.where(total > 0, total, 1)
        return loss

    differentiated = jax.value_and_grad(share_of_loss, (0, 1))
    if parts == 1:
        loss, (gradients, of_own) = differentiated(params, own, batch, None)
    else:

        def add(sums: Any, part: Array) -> Any:
            loss, (gradients, of_own) = differentiated(
                params, *_part((own, batch), part, parts), totals
            )
            return jax.tree.map(jnp.add, sums, (loss, gradients)), of_own

        each = lax.map(lambda part: weights(*_part((own, batch), part, parts)), jnp.arange(parts))
        totals = lax.psum(jax.tree.map(jnp.sum, each), DATA)
        zeros = jnp.float32(0), jax.tree.map(jnp.zeros_like, params)
        (loss, gradients), of_own = lax.scan(add, zeros, jnp.arange(parts))
        of_own = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), of_own)
    if lax.axis_size(DATA) > 1:  # a CPU would copy all gradients even for one device
        loss, gradients = lax.psum((loss, gradients), DATA)
    return loss, gradients, of_own


def _part(batch: Any, part: Array, parts: int) -> Any:
    def cut(x: Any) -> Any:
        if isinstance(x, Rows):
            return Rows(x.table, cut(x.at))
        return x.reshape(parts, len(x) // parts, *x.shape[1:])[part]

    return jax.tree.map(cut, batch, is_leaf=lambda x: isinstance(x, Rows))


class Constants(NamedTuple):
    """What may differ between the members of a grid, and stays the same while they train."""

    settings: dict[str, Float[Array, ""]]
    seed: UInt32[Array, ""]
    examples: Int32[Array, ""]  # in the training split
    steps: Int32[Array, ""]  # at which the member is done, and freezes
    # Where each stage's schedule begins, and the last one ends. An extended run may pass that.
    bounds: Int32[Array, " stages_and_1"]
    stats: dict[str, FeatureStats]
    buffers: dict[str, Array]


class Report(NamedTuple):
    loss: Float[Array, ""]  # the mean since the last multiple of `log_every`
    diverged: Bool[Array, ""]


@dataclass(frozen=True)
class Task:
    """All that is fixed when a program is compiled."""

    config: Config
    spec: BatchSpec
    backend: Backend
    # Of plug-ins. By default read now, and only now: a later edit must not reach this task.
    sources: Sources = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.sources:
            object.__setattr__(self, "sources", current_sources(self.config))

    @property
    def model(self) -> type[Model]:
        return model_class(self.config.model)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.model.stages(self.config.model)

    def network(self, constants: Constants | None = None) -> Model:
        model = self.configured(constants).model
        return self.model.create(model, self.spec, self.backend, self.sources)

    def configured(self, constants: Constants | None) -> Config:
        return fields.replace(self.config, constants.settings if constants else {})

    def start(self, constants: Constants, batch: Any, records: int) -> TrainState:
        key, context = jax.random.key(constants.seed), Context(constants.stats, constants.buffers)
        params = self.network(constants).init(key, batch, context)["params"]
        begin = optimizer(self.config.train, 0.0, self.model.group_of).init
        stats = [
            [begin(_only(params, turn)) for turn in self._turns(stage, params)]
            for stage in self.stages
        ]
        width = self.model.example_width(self.config.model)
        examples = jnp.zeros((records, width)) if width else None
        return TrainState(jnp.int32(0), params, stats, jnp.float32(0), jnp.bool_(False), examples)

    def infer(
        self, params: Any, constants: Constants, batch: Any, context: Context | None = None
    ) -> tuple[Any, dict[str, LossTerm]]:
        """The network's outputs, and the terms of its loss."""
        network = self.network(constants)
        context = context or Context(constants.stats, constants.buffers)
        outputs = network.forward(params, batch, context)
        return outputs, network.loss(outputs, batch, context)

    def step(
        self, state: TrainState, constants: Constants, batch: Any, stage: int = 0
    ) -> tuple[TrainState, Report]:
        """A member moves only while it is in `stage`."""
        train = self.configured(constants).train
        train = with_slow_groups(train, self.model.pretrained(self.config.model))
        begin, end = constants.bounds[stage], constants.bounds[stage + 1]
        share = rate_share(train, state.step - begin, constants.examples, end - begin)
        table: Any = state.examples
        before: Any = None if table is None else table[jnp.maximum(batch.example, 0)]
        params, own, stats, losses = dict(state.params), before, [], []

        def terms(fixed: Any, moving: Any, own: Any, batch: Any) -> dict[str, LossTerm]:
            context = Context(constants.stats, constants.buffers, stage, own, DATA)
            return self.infer(fixed | moving, constants, batch, context)[1]

        update_order = self._turns(self.stages[stage], params)
        for turn, earlier in zip(update_order, state.optimizer[stage], strict=True):
            moving = _only(params, turn)
            loss, gradients, of_own = loss_and_gradients(
                partial(terms, params), moving, own, batch, train.accumulate
            )
            update = optimizer(train, share, self.model.group_of).update
            updates, later = update(gradients, earlier, moving)
            params = params | optax.apply_updates(moving, updates)
            if EXAMPLES in turn:  # the loss is a mean, of which an example's own is a small part
                own -= share * full_rate(train, EXAMPLES) * train.batch_size * of_own
            stats.append(later)
            losses.append(loss)

        end = constants.steps if stage == len(self.stages) - 1 else end
        running = (begin <= state.step) & (state.step < end) & ~state.diverged
        moves = running & jnp.isfinite(sum(losses))
        loss_sum = jnp.where(state.step % train.log_every == 0, 0, state.loss_sum) + losses[0]
        optimizers = [*state.optimizer[:stage], stats, *state.optimizer[stage + 1 :]]
        moved = TrainState(
            state.step + 1, params, optimizers, loss_sum, state.diverged, state.examples
        )
        state = jax.tree.map(
            lambda new, old: old if new is old else jnp.where(moves, new, old), moved, state
        )
        if own is not before:
            change = jnp.where(moves & (batch.example >= 0)[:, None], own - before, 0)
            rows, change = lax.all_gather((jnp.maximum(batch.example, 0), change), DATA, tiled=True)
            state = state._replace(examples=jnp.asarray(table).at[rows].add(change))
        state = state._replace(diverged=state.diverged | (running & ~moves))
        return state, Report(
            state.loss_sum / ((state.step - 1) % train.log_every + 1), state.diverged
        )

    def _turns(self, stage: Stage, params: dict[str, Any]) -> list[list[str]]:
        groups = [*params, *[EXAMPLES] * bool(self.model.example_width(self.config.model))]
        group_of = self.model.group_of
        moving = [name for name in groups if group_of(name) not in stage.frozen]
        update_order = [
            [name for name in moving if group_of(name) in turn] for turn in stage.update_order
        ]
        update_order.append(
            [name for name in moving if not any(name in turn for turn in update_order)]
        )
        return [turn for turn in update_order if turn]


def _only(params: dict[str, Any], groups: list[str]) -> dict[str, Any]:
    return {name: own for name, own in params.items() if name in groups}
