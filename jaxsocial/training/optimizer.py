"""Optimisers and schedules. They are built inside the step, so that their rates may be traced."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxsocial.config.schema import TrainConfig
from jaxsocial.errors import UserError, unknown
from jaxsocial.models.base import Params

MAX_PRETRAINED_RATE = 1e-4  # unless `train.learning_rates` names the group
_MASK_ARGS = ("mask", "weight_decay_mask")  # Optax's names for which parameters decay
_DECAY_ARGS = ("weight_decay", "weight_decay_rate", "adam_weight_decay", *_MASK_ARGS)

Scalar = float | Float[Array, ""]


def lr_schedule(
    config: TrainConfig, step: Int[Array, ""], examples: Int[Array, ""], steps: Int[Array, ""]
) -> Float[Array, ""]:
    """Returns the factor of the learning rate at `step` of a stage that has `steps` in all.

    Optax's schedules cannot serve, since they refuse a traced length.
    """
    warmup = jnp.minimum((step + 1) / jnp.maximum(config.warmup * steps, 1), 1)
    if config.schedule == "step":
        # Half an example keeps rounding from moving a drop that falls exactly on a step.
        epoch = (step * float(config.batch_size) + 0.5) / examples
        return warmup * config.decay ** jnp.floor(epoch / config.decay_every)
    if config.schedule == "cosine":
        cosine = (1 + jnp.cos(jnp.pi * jnp.minimum(step / jnp.maximum(steps, 1), 1))) / 2
        return warmup * (config.floor + (1 - config.floor) * cosine)
    return warmup


def with_pretrained_rates(config: TrainConfig, pretrained: Iterable[str]) -> TrainConfig:
    """Lowers the rate of `pretrained` groups: one that suits new layers would wipe them out."""
    low_rate: Any = jnp.minimum(config.learning_rate, MAX_PRETRAINED_RATE)
    rates = dict.fromkeys(pretrained, low_rate) | config.learning_rates
    return replace(config, learning_rates=rates)


def base_rate(config: TrainConfig, group: str) -> float:
    """Returns a parameter group's learning rate before the schedule."""
    return config.learning_rates.get(group, config.learning_rate)


def make_optimizer(
    config: TrainConfig, groups: Mapping[str, str], lr_scale: Scalar
) -> optax.GradientTransformation:
    """Returns a transformation that clips the gradient and applies each group's optimiser.

    Args:
        config: the `train` section, whose traced values may be tracers.
        groups: the parameter group of each top-level parameter that it updates.
        lr_scale: the schedule's factor at this step.
    """

    def descend(directions: Params, _: Any) -> Params:
        return {
            name: optax.tree.scale(-lr_scale * base_rate(config, groups[name]), direction)
            for name, direction in directions.items()
        }

    # Checkpoints hold the state as bytes, in this layout: one Adam and one SGD for all groups,
    # even where they are unused. So these two take each group's rate afterwards.
    decay = optax.add_decayed_weights(config.weight_decay, _matrices)
    transforms = {
        kind: optax.chain(direction, decay, optax.stateless(descend))
        for kind, direction in _adam_and_sgd(config).items()
    }
    labels = {}
    for name, group in groups.items():
        labels[name] = kind = config.optimizers.get(group, config.optimizer)
        if kind not in ("adam", "sgd"):
            # Groups with the common rate share an instance, as some adapt to all their parameters.
            labels[name] = f"{kind} {group if group in config.learning_rates else ''}"
            transforms[labels[name]] = _from_optax(config, kind, base_rate(config, group), lr_scale)
    optimizer = optax.partition(transforms, labels)
    if config.clip_norm is None:
        return optimizer
    return optax.chain(optax.clip_by_global_norm(config.clip_norm), optimizer)


def check_optimizers(config: TrainConfig) -> None:
    """Refuses an optimiser or an argument that Optax lacks, or that the trainer cannot drive."""
    kinds = {"train.optimizer": config.optimizer}
    kinds |= {f"train.optimizers.{group}": kind for group, kind in config.optimizers.items()}
    for key, kind in kinds.items():
        if kind not in _optax_optimizers():
            raise unknown("optimizer", kind, _optax_optimizers(), key)
    defaults = {name: value for kind in kinds.values() for name, value in _keywords(kind).items()}
    for name, value in config.optimizer_args.items():
        key = f"train.optimizer_args.{name}"
        if name == "learning_rate" or name in _DECAY_ARGS:
            instead = "learning_rate" if name == "learning_rate" else "weight_decay"
            raise UserError(f"The trainer sets {key} itself. Use train.{instead}.")
        if name not in defaults:
            known = [other for other in defaults if other not in _DECAY_ARGS]
            where = f"train.optimizer_args, for {' and '.join(sorted(set(kinds.values())))}"
            raise unknown("argument", name, known, where)
        if isinstance(defaults[name], bool) and not isinstance(value, bool):
            raise UserError(f"'{key}' must be true or false, got '{value}'.")
        if type(defaults[name]) in (int, float) and isinstance(value, str | bool):
            raise UserError(f"'{key}' must be a number, got '{value}'.")
    for key, kind in kinds.items():
        needs_trial = kind not in ("adam", "sgd") or config.optimizer_args
        if needs_trial and (obstacle := _obstacle(config, kind)):
            raise UserError(f"{key}={kind} cannot be used: {obstacle}")


def _obstacle(config: TrainConfig, kind: str) -> str | None:
    """Traces one update, and returns why the trainer cannot use this optimiser, if it cannot."""
    if kind.startswith("schedule_free"):
        return "it evaluates other weights than it trains. Choose another optimiser."

    def update(params: Params, lr_scale: Array) -> Any:
        alone = replace(config, optimizer=kind, optimizers={})
        optimizer = make_optimizer(alone, {"layer": "layer"}, lr_scale)
        return optimizer.update(params, optimizer.init(params), params)

    kernel, scalar = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((2, 2), ()))
    try:
        outputs = jax.eval_shape(update, {"layer": {"kernel": kernel}}, scalar)
    except (TypeError, ValueError, AttributeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        if config.optimizer_args:
            return f"Optax says: {cause}. Check train.optimizer_args."
        return (
            f"Optax says: {cause}. An optimiser gets only gradients, weights and "
            "train.optimizer_args, so none works that needs the loss, a line search or a Hessian."
        )
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in jax.tree.leaves(outputs)):
        return "checkpoints cannot hold the random key in its state. Choose another optimiser."
    return None


def _adam_and_sgd(config: TrainConfig) -> dict[str, optax.GradientTransformation]:
    in_use = {config.optimizer, *config.optimizers.values()}
    adam, sgd = (_arguments(config, kind) if kind in in_use else {} for kind in ("adam", "sgd"))
    momentum = sgd.pop("momentum", config.momentum)
    return {
        "adam": optax.scale_by_adam(**adam),
        "sgd": optax.trace(0.0 if momentum is None else momentum, **sgd),
    }


def _from_optax(
    config: TrainConfig, kind: str, rate: Scalar, lr_scale: Scalar
) -> optax.GradientTransformation:
    """Returns Optax's optimiser `kind`, with `train.weight_decay` applied exactly once."""
    factory, keywords = _optax_optimizers()[kind], _keywords(kind)
    arguments = _arguments(config, kind)
    mask = next((name for name in _MASK_ARGS if name in keywords), None)
    if mask and "weight_decay" in keywords:
        # Its own decay, since the method may put it elsewhere: LAMB's precedes its trust ratio.
        decay = {"weight_decay": config.weight_decay, mask: _matrices}
        return factory(rate * lr_scale, **arguments, **decay)
    if kind == "rprop":  # which reads its rate only once, as the first step size
        optimizer = optax.chain(factory(rate, **arguments), optax.scale(lr_scale))
    else:
        optimizer = factory(rate * lr_scale, **arguments)
    shrink = -rate * lr_scale * config.weight_decay
    return optax.chain(optimizer, optax.add_decayed_weights(shrink, _matrices))


def _matrices(params: Params) -> Any:
    return jax.tree.map(lambda x: x.ndim > 1, params)


def _arguments(config: TrainConfig, kind: str) -> dict[str, Any]:
    """Returns those of `train.optimizer_args` that this optimiser takes."""
    return {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in config.optimizer_args.items()
        if name in _keywords(kind)
    }


def _keywords(kind: str) -> dict[str, Any]:
    """Returns the default of each of an optimiser's arguments after the learning rate."""
    _, *others = inspect.signature(_optax_optimizers()[kind]).parameters.values()
    return {parameter.name: parameter.default for parameter in others}


@cache
def _optax_optimizers() -> dict[str, Callable[..., optax.GradientTransformation]]:
    """Returns the functions of `optax` and `optax.contrib` that begin with a learning rate."""
    return {
        name: function
        for name, function in sorted((vars(optax.contrib) | vars(optax)).items())
        if (inspect.isfunction(function) or isinstance(function, partial))
        and not name.startswith(("_", "scale_by"))
        and next(iter(inspect.signature(function).parameters), "").endswith("learning_rate")
    }
