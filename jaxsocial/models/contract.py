"""What a model gives the trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
from jaxtyping import Array, Float

from jaxsocial.data.layout import Layout
from jaxsocial.graph.target import Target
from jaxsocial.plugins.source import Sources


class Term(NamedTuple):
    """A part of the loss: sum(values * weights) / sum(weights), over the global batch."""

    values: Float[Array, " batch"]
    weights: Float[Array, " batch"]


@dataclass(frozen=True)
class Model:
    """`network(config, layout, target, sources)` builds a module with these methods on a batch:

    - `__call__(batch, moments)`: named outputs, a row an example. `outputs["scores"][group]`
      holds the probabilities of each label group.
    - `loss(outputs, batch)`: named `Term`s, which the trainer adds.
    - `standardized(batch)`: named `(values [..., features], mask [...])`. The trainer measures
      their `Moments` on training data.
    - `invariants(batch)`: whatever is costly, has a row an example, and follows from the chosen
      frames alone: from no weights, traced settings or augmentation. It returns as
      `batch.invariants`, and is computed only once where the frames never change.

    `plugins(config)` gives, by config key, the names of modules that users may replace with their
    own (`my_ops:Mine`). The trainer reads those once, and `network` runs them from `sources`.
    """

    config: type  # a frozen dataclass whose `name` is the model's key in the registry
    network: Callable[[Any, Layout, Target, Sources], nn.Module]
    groups: tuple[str, ...] = ()  # top-level parameters that `train.optimizers` may name
    plugins: Callable[[Any], dict[str, str]] = lambda config: {}
