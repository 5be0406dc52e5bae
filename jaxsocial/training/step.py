"""One run's pure functions. They see one device's share of a batch, along the axis `DATA`."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int32, UInt32

from jaxsocial import settings
from jaxsocial.config import Config
from jaxsocial.data.layout import Layout
from jaxsocial.graph.target import Target
from jaxsocial.layers.standardized import Moments
from jaxsocial.models import MODELS
from jaxsocial.models.contract import EXAMPLES, Context, Model, Stage, Term
from jaxsocial.plugins.source import Sources
from jaxsocial.training.code import current_sources
from jaxsocial.training.devices import DATA
from jaxsocial.training.gradient import loss_and_gradients
from jaxsocial.training.optimizer import full_rate, optimizer, rate_share, with_slow_groups


class Constants(NamedTuple):
    """What may differ between the members of a grid, and stays the same while they train."""

    settings: dict[str, Float[Array, ""]]
    seed: UInt32[Array, ""]
    examples: Int32[Array, ""]  # in the training split
    steps: Int32[Array, ""]  # at which the member is done, and freezes
    # Where each stage's schedule begins, and the last one ends. An extended run may pass that.
    bounds: Int32[Array, " stages_and_1"]
    moments: dict[str, Moments]
    fitted: dict[str, Array]


class State(NamedTuple):
    step: Int32[Array, ""]
    params: Any
    optimizer: list[list[optax.OptState]]  # for each stage and turn
    loss_sum: Float[Array, ""]  # since the last multiple of `log_every`
    diverged: Bool[Array, ""]  # it met a loss that was not finite, and froze before that update
    examples: Float[Array, "records width"] | None = None  # what each example owns


class Report(NamedTuple):
    loss: Float[Array, ""]  # the mean since the last multiple of `log_every`
    diverged: Bool[Array, ""]


@dataclass(frozen=True)
class Task:
    """All that is fixed when a program is compiled."""

    config: Config
    layout: Layout
    target: Target
    # Of plug-ins. By default read now, and only now: a later edit must not reach this task.
    sources: Sources = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.sources:
            object.__setattr__(self, "sources", current_sources(self.config))

    @property
    def model(self) -> Model:
        return MODELS[self.config.model.name]

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.model.stages(self.config.model)

    def network(self, constants: Constants | None = None) -> nn.Module:
        model = self.configured(constants).model
        return self.model.network(model, self.layout, self.target, self.sources)

    def configured(self, constants: Constants | None) -> Config:
        return settings.replace(self.config, constants.settings if constants else {})

    def start(self, constants: Constants, batch: Any, records: int) -> State:
        key, context = jax.random.key(constants.seed), Context(constants.fitted)
        params = self.network(constants).init(key, batch, constants.moments, context)["params"]
        begin = optimizer(self.config.train, 0.0, self.model.group_of).init
        moments = [
            [begin(_only(params, turn)) for turn in self._turns(stage, params)]
            for stage in self.stages
        ]
        width = self.model.example_width(self.config.model)
        examples = jnp.zeros((records, width)) if width else None
        return State(jnp.int32(0), params, moments, jnp.float32(0), jnp.bool_(False), examples)

    def infer(
        self, params: Any, constants: Constants, batch: Any, context: Context | None = None
    ) -> tuple[Any, dict[str, Term]]:
        """The network's outputs, and the terms of its loss."""
        network, context = self.network(constants), context or Context(constants.fitted)
        outputs = network.apply({"params": params}, batch, constants.moments, context)
        return outputs, network.loss(outputs, batch)

    def step(
        self, state: State, constants: Constants, batch: Any, stage: int = 0
    ) -> tuple[State, Report]:
        """A member moves only while it is in `stage`."""
        train = self.configured(constants).train
        train = with_slow_groups(train, self.model.pretrained(self.config.model))
        begin, end = constants.bounds[stage], constants.bounds[stage + 1]
        share = rate_share(train, state.step - begin, constants.examples, end - begin)
        table: Any = state.examples
        before: Any = None if table is None else table[jnp.maximum(batch.example, 0)]
        params, own, moments, losses = dict(state.params), before, [], []

        def terms(fixed: Any, moving: Any, own: Any, batch: Any) -> dict[str, Term]:
            context = Context(constants.fitted, stage, own, DATA)
            return self.infer(fixed | moving, constants, batch, context)[1]

        turns = self._turns(self.stages[stage], params)
        for turn, earlier in zip(turns, state.optimizer[stage], strict=True):
            moving = _only(params, turn)
            loss, gradients, of_own = loss_and_gradients(
                partial(terms, params), moving, own, batch, train.accumulate
            )
            update = optimizer(train, share, self.model.group_of).update
            updates, later = update(gradients, earlier, moving)
            params = params | optax.apply_updates(moving, updates)
            if EXAMPLES in turn:  # the loss is a mean, of which an example's own is a small part
                own -= share * full_rate(train, EXAMPLES) * train.batch_size * of_own
            moments.append(later)
            losses.append(loss)

        end = constants.steps if stage == len(self.stages) - 1 else end
        running = (begin <= state.step) & (state.step < end) & ~state.diverged
        moves = running & jnp.isfinite(sum(losses))
        loss_sum = jnp.where(state.step % train.log_every == 0, 0, state.loss_sum) + losses[0]
        optimizers = [*state.optimizer[:stage], moments, *state.optimizer[stage + 1 :]]
        moved = State(state.step + 1, params, optimizers, loss_sum, state.diverged, state.examples)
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
        turns = [[name for name in moving if group_of(name) in turn] for turn in stage.turns]
        turns.append([name for name in moving if not any(name in turn for turn in turns)])
        return [turn for turn in turns if turn]


def _only(params: dict[str, Any], groups: list[str]) -> dict[str, Any]:
    return {name: own for name, own in params.items() if name in groups}
