"""What a model gives the trainer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsocial.data.layout import Layout
from jaxsocial.data.records import LabelGroup, Level, Record
from jaxsocial.graph.target import Target
from jaxsocial.metrics import Metrics, classification_metrics
from jaxsocial.models.shown import Example, Shown
from jaxsocial.plugins.source import Sources

EXAMPLES = "examples"  # the parameter group of the state that each training example owns
# For each label group, a SciPy sparse `[training examples, classes]`: how often each has each.
LabelCounts = dict[str, Any]


class Term(NamedTuple):
    """A part of the loss: sum(values * weights) / sum(weights), over the global batch."""

    values: Float[Array, "batch ..."]
    weights: Float[Array, "batch ..."]


class Stage(NamedTuple):
    """A part of training, with its own compiled step, optimiser state and schedule."""

    share: float = 1.0  # of all steps, relative to the other stages
    frozen: tuple[str, ...] = ()  # parameter groups; no gradient is computed for them
    # Groups that each step updates one after another. All that remain take a last turn together.
    turns: tuple[tuple[str, ...], ...] = ()


class Context(NamedTuple):
    """What a network is told besides its batch. By default, it infers."""

    fitted: Mapping[str, Array] = {}  # from `Model.fit`
    stage: int | None = None  # None outside training
    state: Float[Array, "batch width"] | None = None  # each example's own, in training
    axis: str | None = None  # along which devices share the batch

    @property
    def training(self) -> bool:
        return self.stage is not None

    def whole(self, x: Array) -> Array:
        """`x` for the global batch. A model that asks for it declares `couples_batch`."""
        return x if self.axis is None else lax.all_gather(x, self.axis, tiled=True)


def _classification(scores: Any, truth: np.ndarray, group: LabelGroup) -> Metrics:
    return classification_metrics(scores, truth, group.multi)


@dataclass(frozen=True)
class Model:
    """`network(config, layout, target, sources)` builds a module with these methods on a batch:

    - `__call__(batch, moments, context)`: named outputs, a row an example.
      `outputs["scores"][group]` holds probabilities in the shape of that group's labels or, for
      very many classes, the `Ranked` best. `outputs["measured"]`, if any, goes to `measures`.
      `outputs["groups"]` may name sets of people, each `[batch, frames, groups, slots]` of truth.
      All weights are made in one call outside training, and none may depend on the number of slots.
    - `loss(outputs, batch)`: named `Term`s, which the trainer adds.
    - `standardized(batch)`: named `(values [..., features], mask [...])`. The trainer measures
      their `Moments` on training data.
    - `invariants(batch)`: whatever is costly, has a row an example, and follows from the chosen
      frames alone: from no weights, traced settings or augmentation. It returns as
      `batch.invariants`, and is computed only once where the frames never change.

    The functions below take the model's config first.
    """

    config: type  # a frozen dataclass whose `name` is the model's key in the registry
    network: Callable[[Any, Layout, Target, Sources], nn.Module]
    groups: tuple[str, ...] = ()  # of parameters, which a config and a `Stage` may name
    # By config key, modules that users may replace with their own (`my_ops:Mine`). The trainer
    # reads those once, and `network` runs them from `sources`.
    plugins: Callable[[Any], dict[str, str]] = lambda config: {}
    group_of: Callable[[str], str] = lambda name: name  # of each top-level parameter
    reads_views: bool = False  # and not scenes
    levels: tuple[Level, ...] = ("clip",)  # of the labels that it learns
    stages: Callable[[Any], tuple[Stage, ...]] = lambda config: (Stage(),)
    # Arrays from the schema's tables, the training labels or a sample of the training records.
    # Their shapes follow from the layout and the settings that are not traced, even with no
    # training data. They return as `context.fitted`, and the run keeps them.
    fit: Callable[[Any, Layout, LabelCounts, Iterable[Record]], dict[str, np.ndarray]] | None = None
    # How often to draw each training example, or None for once an epoch.
    sampler: Callable[[Any, LabelCounts], np.ndarray | None] | None = None
    # The width of `context.state`. It begins at zero and moves by plain SGD on its example's loss.
    example_width: Callable[[Any], int] = lambda config: 0
    couples_batch: Callable[[Any], bool] = lambda config: False
    reads_features: Callable[[Any], bool] = lambda config: True  # those that a dataset stores
    reads_pixels: Callable[[Any], bool] = lambda config: False
    # What loads the first weights of some groups. Unless told otherwise, those learn slowly.
    pretrained: Callable[[Any], Mapping[str, Callable[[], Any]]] = lambda config: {}

    # Of one label group, from the scores and truth of all that is labelled.
    metrics: Callable[[Any, np.ndarray, LabelGroup], Metrics] = _classification
    # Further figures, from a split's `measured`, `labels` and `labelled`.
    measures: Callable[[dict[str, Any]], dict[str, float]] = lambda inferred: {}
    # Why one example got its answer, for `predict --render`.
    explain: Callable[[Any, Layout, Example], Sequence[Shown]] = lambda config, layout, example: ()
