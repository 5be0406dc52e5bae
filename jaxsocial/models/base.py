"""The base class of all models, and what the trainer exchanges with one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsocial.core.backend import PORTABLE, Backend
from jaxsocial.data.records import LabelGroup, Level, Record
from jaxsocial.data.spec import BatchSpec
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.layers.losses import cross_entropy, probabilities
from jaxsocial.metrics import Metrics, classification_metrics
from jaxsocial.models.figures import Example, Figure
from jaxsocial.plugins.source import Sources

if TYPE_CHECKING:
    from scipy.sparse import csr_array

BATCH_STATS = "batch_stats"  # the part of `params` that holds running averages, and not weights
EXAMPLES = "examples"  # the parameter group of the state that each training example owns
# For each label group, `[training examples, classes]`: how often each example has each class.
LabelCounts = dict[str, "csr_array"]
Params = dict[str, Any]
Outputs = dict[str, Any]  # see `Model.__call__`


class LossTerm(NamedTuple):
    """A part of the loss: sum(values * weights) / sum(weights), over the global batch."""

    values: Float[Array, "batch ..."]
    weights: Float[Array, "batch ..."]


class Stage(NamedTuple):
    """A part of training, with its own compiled step, optimiser state and schedule."""

    fraction: float = 1.0  # of all steps, relative to the other stages
    frozen: tuple[str, ...] = ()  # parameter groups; no gradient is computed for them
    # Groups that each step updates one after another. All that remain are updated last, together.
    update_order: tuple[tuple[str, ...], ...] = ()


class Context(struct.PyTreeNode):
    """What a model is given besides its batch. By default it is outside training."""

    # Of `Model.inputs_to_normalize`, over training data.
    stats: Mapping[str, FeatureStats] = field(default_factory=dict)
    buffers: Mapping[str, Array] = field(default_factory=dict)  # from `Model.fit`
    stage: int | None = struct.field(False, default=None)  # None outside the trainer's step
    state: Float[Array, "batch width"] | None = None  # each example's vector, in training
    axis: str | None = struct.field(False, default=None)  # along which devices divide the batch
    label_smoothing: float | Float[Array, ""] = 0.0
    class_weights: Mapping[str, Float[Array, " classes"]] = field(default_factory=dict)  # by group
    # A promise that every `batch.seed` is 0, as in evaluation and prediction. It changes no result,
    # and lets a model leave dropout and the terms that only train out of the compiled program.
    deterministic: bool = struct.field(False, default=False)

    @property
    def training(self) -> bool:
        """Whether the model is inside the trainer's step."""
        return self.stage is not None

    def all_gather(self, x: Float[Array, "batch ..."]) -> Float[Array, "global_batch ..."]:
        """Returns `x` for the global batch. A model that calls this declares `couples_batch`."""
        return x if self.axis is None else lax.all_gather(x, self.axis, tiled=True)


@dataclass(frozen=True)
class ModelConfig:
    """The `model` section of a config. A model's own settings are the fields of a subclass."""

    name: str = ""


class Model(nn.Module):
    """A Flax module that jaxsocial can train, sweep, evaluate and export.

    A subclass defines `__call__`, and all else has a default. What the trainer needs to know before
    there is a module, it asks of class methods, which take the config.

    Attributes:
        config: the `model` section, an instance of the class's `Config`.
        spec: the batches' frames and slots, and the label groups in `spec.schema.labels`.
        backend: the platform, and the type of activations in `backend.dtype`.
    """

    config: Any
    spec: BatchSpec
    backend: Backend = PORTABLE

    Config: ClassVar[type[Any]] = ModelConfig  # a frozen dataclass with a default for each field
    levels: ClassVar[tuple[Level, ...]] = ("clip",)  # of the labels that it learns
    reads_views: ClassVar[bool] = False  # true: its batches are `ViewsBatch`, not `SceneBatch`
    param_groups: ClassVar[tuple[str, ...]] = ()  # that a config and a `Stage` may name

    def __call__(self, batch: Any, context: Context) -> Outputs:
        """Returns named outputs, each with a row for each example.

        - `logits`: for each label group, in the shape of `batch.labels[group]`.
        - `embedding`: `[batch, width]`, a vector that describes each example.
        - `scores` (optional): probabilities or, for very many classes, the `Ranked` best. By
          default they follow from the logits.
        - `measured` (optional) goes to `extra_metrics`.
        - `losses` (optional): further terms of the loss by name, each as values and weights.
        - `groups` (optional) names sets of people, each a mask `[batch, frames, groups, slots]`.

        One call outside training makes all weights, and none may depend on the number of slots.
        """
        raise NotImplementedError

    @nn.nowrap
    def loss(self, outputs: Outputs, batch: Any, context: Context) -> dict[str, LossTerm]:
        """Returns the named terms of the loss. By default, each label group's cross-entropy."""
        terms = {
            name: self.label_loss(name, logits, batch.labels[name], batch.labelled[name], context)
            for name, logits in outputs["logits"].items()
        }
        return terms | further_losses(outputs)

    @nn.nowrap
    def label_loss(
        self,
        group: str,
        logits: Float[Array, "*rows classes"],
        labels: Bool[Array, "*rows classes"],
        weights: Bool[Array, "*rows"] | Float[Array, "*rows"],
        context: Context,
    ) -> LossTerm:
        """Returns a label group's cross-entropy, with the context's smoothing and class weights.

        A class's weight applies to its examples or, in a multi-label group, to its positives.
        """
        multi, weights = self.spec.schema.labels[group].multi, weights.astype(jnp.float32)
        class_weights = context.class_weights.get(group)
        if class_weights is not None and not multi:
            weights *= jnp.where(labels, class_weights, 0).sum(-1)
        values = cross_entropy(
            logits,
            labels,
            multi=multi,
            smoothing=context.label_smoothing,
            positive_weights=class_weights if multi else None,
        )
        return LossTerm(values, weights)

    @nn.nowrap
    def split_logits(
        self, logits: Float[Array, "*rows classes"], level: Level | None = None
    ) -> dict[str, Float[Array, "*rows _"]]:
        """Divides the logits of all label groups, or of a `level`'s, in the schema's order."""
        labels = self.spec.schema.labels.items()
        groups = {name: group for name, group in labels if level in (None, group.level)}
        ends = np.cumsum([len(group.names) for group in groups.values()])
        return dict(zip(groups, jnp.split(logits, ends[:-1], axis=-1), strict=True))

    @nn.nowrap
    def inputs_to_normalize(self, batch: Any) -> dict[str, tuple[Array, Array]]:
        """Returns named `(values [..., features], mask [...])`, whose statistics are wanted.

        They are measured on training data, and come back as `context.stats`.
        """
        return {}

    @nn.nowrap
    def precompute(self, batch: Any) -> Any:
        """Returns costly arrays, a row an example, that come back as `batch.precomputed`.

        They may not depend on weights, traced settings or augmentation, since the trainer computes
        them only once where an example's frames never change.
        """
        return None

    @property
    def keeps_batch_stats(self) -> bool:
        """Whether the module updates Flax's collection `batch_stats`, from the global batch."""
        return False

    @nn.nowrap
    def init_params(self, key: Array, batch: Any, context: Context) -> Params:
        """Returns new weights, with any running averages under `BATCH_STATS`."""
        variables = self.init(key, batch, context.replace(deterministic=True))
        stats = {BATCH_STATS: variables[BATCH_STATS]} if self.keeps_batch_stats else {}
        return {**variables["params"], **stats}

    @nn.nowrap
    def forward(self, params: Params, batch: Any, context: Context) -> Outputs:
        """Applies the module, and fills in what a subclass may leave out.

        Unless the context is deterministic, any new running averages are the output `BATCH_STATS`.
        """
        if batch.precomputed is None:
            batch = batch._replace(precomputed=self.precompute(batch))
        variables = {"params": {name: x for name, x in params.items() if name != BATCH_STATS}}
        outputs: Any
        if self.keeps_batch_stats:
            variables[BATCH_STATS] = params[BATCH_STATS]
            outputs, changed = self.apply(variables, batch, context, mutable=BATCH_STATS)
            outputs |= {} if context.deterministic else changed
        else:
            outputs = self.apply(variables, batch, context)
        if "scores" in outputs or context.training:
            return outputs
        groups = self.spec.schema.labels.items()
        scores = {name: probabilities(outputs["logits"][name], multi=g.multi) for name, g in groups}
        return outputs | {"scores": scores}

    @classmethod
    def create(cls, config: Any, spec: BatchSpec, backend: Backend, sources: Sources) -> Self:
        """Builds the module, and raises `UserError` if the config does not suit the data.

        `sources` holds the code of the modules that `plugins` names.
        """
        return cls(config, spec, backend)

    @classmethod
    def plugins(cls, config: Any) -> dict[str, str]:
        """Returns, by config key, the modules that users may replace with their own."""
        return {}

    @classmethod
    def reads_features(cls, config: Any) -> bool:
        """Returns whether batches need the features that a dataset stores."""
        return True

    @classmethod
    def reads_pixels(cls, config: Any) -> bool:
        """Returns whether batches need the decoded frames."""
        return False

    @classmethod
    def group_of(cls, name: str) -> str:
        """Returns the one of `param_groups` that a top-level parameter belongs to."""
        return name

    @classmethod
    def is_head(cls, path: tuple[str, ...]) -> bool:
        """Returns whether the parameter at `path` depends on the names of the labels.

        `train.init_from` initialises such parameters anew where the labels differ.
        """
        return any(part.startswith("head") for part in path)

    @classmethod
    def stages(cls, config: Any) -> tuple[Stage, ...]:
        """Returns the stages of training, in order."""
        return (Stage(),)

    @classmethod
    def pretrained(cls, config: Any) -> Mapping[str, Callable[[], Any]]:
        """Returns what loads the first weights of some groups. By default those learn slowly."""
        return {}

    @classmethod
    def fit(
        cls, config: Any, spec: BatchSpec, labels: LabelCounts, records: Iterable[Record]
    ) -> dict[str, np.ndarray]:
        """Returns arrays fitted on the training labels or a sample of the training records.

        They come back as `context.buffers`, and the run keeps them. Their shapes must follow from
        `spec` and the settings that are not traced, even with no records.
        """
        return {}

    @classmethod
    def sample_weights(
        cls, config: Any, labels: LabelCounts
    ) -> Float[np.ndarray, " examples"] | None:
        """Returns how often to draw each training example, or None for once an epoch."""
        return None

    @classmethod
    def example_width(cls, config: Any) -> int:
        """Returns the width of `context.state`, which starts at zero and moves by plain SGD."""
        return 0

    @classmethod
    def couples_batch(cls, config: Any) -> bool:
        """Returns whether an example's loss depends on the others in its batch."""
        return False

    @classmethod
    def metrics(cls, scores: Any, truth: np.ndarray, group: LabelGroup) -> Metrics:
        """Returns one label group's metrics, from `[examples, classes]` scores and truth."""
        return classification_metrics(scores, truth, group.multi)

    @classmethod
    def extra_metrics(cls, inferred: dict[str, Any]) -> Metrics:
        """Returns further metrics, from a split's `measured`, `labels` and `labelled`."""
        return {}

    @classmethod
    def explain(cls, config: Any, spec: BatchSpec, example: Example) -> Sequence[Figure]:
        """Returns figures that show why an example got its answer, for `predict --render`."""
        return ()


def further_losses(outputs: Outputs) -> dict[str, LossTerm]:
    """Returns the terms in a model's output `losses`."""
    return {name: LossTerm(*term) for name, term in outputs.get("losses", {}).items()}
