"""Optimisers and schedules, built inside the step so that their settings may be traced."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxsocial.config import TrainConfig


def learning_rate(
    config: TrainConfig, step: Int[Array, ""], examples: Int[Array, ""], steps: Int[Array, ""]
) -> Float[Array, ""]:
    """The rate of a run of `steps` over `examples` training examples."""
    rate = config.learning_rate * jnp.minimum((step + 1) / jnp.maximum(config.warmup * steps, 1), 1)
    if config.schedule == "step":
        # Half an example keeps rounding from moving a drop that falls exactly on a step.
        epoch = (step * float(config.batch_size) + 0.5) / examples
        return rate * config.decay ** jnp.floor(epoch / config.decay_every)
    if config.schedule == "cosine":
        return rate * (1 + jnp.cos(jnp.pi * jnp.minimum(step / steps, 1))) / 2
    return rate


def optimizer(config: TrainConfig, rate: float | Array) -> optax.GradientTransformation:
    """Each top-level group of parameters takes its entry of `optimizers`, or else `optimizer`."""
    kinds = {"adam": optax.scale_by_adam(), "sgd": optax.trace(config.momentum)}
    return optax.chain(
        optax.partition(
            kinds,
            lambda params: {name: config.optimizers.get(name, config.optimizer) for name in params},
        ),
        optax.add_decayed_weights(
            config.weight_decay, lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
        ),
        optax.scale(-rate),
    )
