"""Optimisers and schedules, built inside the step so that their settings may be traced."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxsocial.config.schema import TrainConfig

FINE_TUNING = 1e-4  # the highest rate that pretrained weights get unasked


def rate_share(
    config: TrainConfig, step: Int[Array, ""], examples: Int[Array, ""], steps: Int[Array, ""]
) -> Float[Array, ""]:
    """The share of the full learning rate, in a stage of `steps` over `examples` examples."""
    share = jnp.minimum((step + 1) / jnp.maximum(config.warmup * steps, 1), 1)
    if config.schedule == "step":
        # Half an example keeps rounding from moving a drop that falls exactly on a step.
        epoch = (step * float(config.batch_size) + 0.5) / examples
        return share * config.decay ** jnp.floor(epoch / config.decay_every)
    if config.schedule == "cosine":
        wave = (1 + jnp.cos(jnp.pi * jnp.minimum(step / jnp.maximum(steps, 1), 1))) / 2
        return share * (config.floor + (1 - config.floor) * wave)
    return share


def with_slow_groups(config: TrainConfig, pretrained: Iterable[str]) -> TrainConfig:
    """A rate that suits new layers would wipe out what pretrained ones know."""
    slow: dict[str, Any] = dict.fromkeys(pretrained, jnp.minimum(config.learning_rate, FINE_TUNING))
    return replace(config, learning_rates=slow | config.learning_rates)


def full_rate(config: TrainConfig, group: str) -> float:
    return config.learning_rates.get(group, config.learning_rate)


def optimizer(
    config: TrainConfig, share: float | Array, group_of: Callable[[str], str] = lambda name: name
) -> optax.GradientTransformation:
    """Gives each group of parameters its own optimiser and rate, or else the common ones."""

    def descend(updates: dict[str, Any], params: Any) -> dict[str, Any]:
        return {
            name: optax.tree.scale(-share * full_rate(config, group_of(name)), update)
            for name, update in updates.items()
        }

    def kind_of(params: dict[str, Any]) -> dict[str, str]:
        return {name: config.optimizers.get(group_of(name), config.optimizer) for name in params}

    kinds = {"adam": optax.scale_by_adam(), "sgd": optax.trace(config.momentum)}
    return optax.chain(
        optax.partition(kinds, kind_of),
        optax.add_decayed_weights(
            config.weight_decay, lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
        ),
        optax.stateless(descend),
    )
