"""One run's pure functions. They see one device's share of a batch, along the axis `DATA`."""

from dataclasses import dataclass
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
from jaxsocial.plugins.source import Sources
from jaxsocial.training.code import current_sources
from jaxsocial.training.devices import DATA
from jaxsocial.training.optimizer import learning_rate, optimizer


class Constants(NamedTuple):
    """What may differ between the members of a grid, and stays the same while they train."""

    settings: dict[str, Float[Array, ""]]
    seed: UInt32[Array, ""]
    examples: Int32[Array, ""]  # in the training split
    steps: Int32[Array, ""]  # at which the member is done, and freezes
    moments: dict[str, Moments]


class State(NamedTuple):
    step: Int32[Array, ""]
    params: Any
    optimizer: optax.OptState
    loss_sum: Float[Array, ""]  # since the last multiple of `log_every`
    diverged: Bool[Array, ""]  # it met a loss that was not finite, and froze before that update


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
    sources: Sources = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.sources is None:
            object.__setattr__(self, "sources", current_sources(self.config))

    def network(self, constants: Constants | None = None) -> nn.Module:
        model = self.configured(constants).model
        return MODELS[model.name].network(model, self.layout, self.target, self.sources)

    def configured(self, constants: Constants | None) -> Config:
        return settings.replace(self.config, constants.settings if constants else {})

    def start(self, constants: Constants, batch: Any) -> State:
        key = jax.random.key(constants.seed)
        params = self.network(constants).init(key, batch, constants.moments)["params"]
        moments = optimizer(self.config.train, 0.0).init(params)
        return State(jnp.int32(0), params, moments, jnp.float32(0), jnp.bool_(False))

    def infer(self, params: Any, constants: Constants, batch: Any) -> tuple[Any, dict[str, Any]]:
        """The network's outputs, and the terms of its loss."""
        network = self.network(constants)
        outputs = network.apply({"params": params}, batch, constants.moments)
        return outputs, network.loss(outputs, batch)

    def step(self, state: State, constants: Constants, batch: Any) -> tuple[State, Report]:
        def share_of_loss(params: Any) -> Array:
            total = jnp.float32(0)
            for values, weights in self.infer(params, constants, batch)[1].values():
                weight = lax.psum(weights.sum(), DATA)
                total += (values * weights).sum(where=weights > 0) / jnp.where(
                    weight > 0, weight, 1
                )
            return total

        loss, gradients = jax.value_and_grad(share_of_loss)(state.params)
        if lax.axis_size(DATA) > 1:  # a CPU would copy all gradients even for one device
            loss, gradients = lax.psum((loss, gradients), DATA)
        train = self.configured(constants).train
        rate = learning_rate(train, state.step, constants.examples, constants.steps)
        updates, moments = optimizer(train, rate).update(gradients, state.optimizer, state.params)
        loss_sum = jnp.where(state.step % train.log_every == 0, 0, state.loss_sum) + loss
        params = optax.apply_updates(state.params, updates)
        moved = State(state.step + 1, params, moments, loss_sum, state.diverged)

        running = (state.step < constants.steps) & ~state.diverged
        moves = running & jnp.isfinite(loss)
        state = jax.tree.map(lambda new, old: jnp.where(moves, new, old), moved, state)
        state = state._replace(diverged=state.diverged | (running & ~moves))
        return state, Report(
            state.loss_sum / ((state.step - 1) % train.log_every + 1), state.diverged
        )
