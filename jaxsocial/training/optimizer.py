"""Optimisers and schedules, built inside the step so that their settings may be traced."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxsocial.config import TrainConfig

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


def optimizer(config: TrainConfig, share: float | Array) -> optax.GradientTransformation:
    """Each top-level group of parameters takes its own optimiser and rate, or else the common."""

    def descend(updates: dict[str, Any], params: Any) -> dict[str, Any]:
        return {
            name: optax.tree.scale(-share * full_rate(config, name), own)
            for name, own in updates.items()
        }

    kinds = {"adam": optax.scale_by_adam(), "sgd": optax.trace(config.momentum)}
    return optax.chain(
        optax.partition(
            kinds,
            lambda params: {name: config.optimizers.get(name, config.optimizer) for name in params},
        ),
        optax.add_decayed_weights(
            config.weight_decay, lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
        ),
        optax.stateless(descend),
    )
