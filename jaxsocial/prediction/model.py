"""A model together with its weights: what `jaxsocial.build` and `jaxsocial.load` return."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Float

from jaxsocial.config import fields
from jaxsocial.config.schema import Config, traced_values
from jaxsocial.core.backend import Backend
from jaxsocial.data.batch import Batch, SceneBatch
from jaxsocial.data.copies import Digests
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.models import model_class
from jaxsocial.models.base import BATCH_STATS, Context, Model, Outputs, Params
from jaxsocial.plugins.source import Sources
from jaxsocial.prediction.answers import Json
from jaxsocial.prediction.batching import RecordBatcher, with_rows
from jaxsocial.prediction.inputs import Input
from jaxsocial.prediction.predictor import Predictor
from jaxsocial.runs.checkpoints import Checkpoints
from jaxsocial.runs.run import CHECKPOINTS, Run
from jaxsocial.runtime.devices import local_backend


@dataclass(eq=False, repr=False)
class BoundModel:
    """A Flax module, with the weights and statistics that it needs to answer.

    Attributes:
        config: the whole config, with `model`, `data` and `train` sections.
        spec: the batches' frames and slots, and the label groups in `spec.schema.labels`.
        sources: the code of the plug-ins that the config names.
        params: the weights, as a tree of float32 arrays.
        stats: the mean and deviation of the inputs, over training data.
        buffers: other arrays that the model fitted on training data.
        run: the run that it was loaded from, if any.
        step: the training step of that run's checkpoint.
        clip_seconds: the lengths of a usual and a long training clip, to cut long videos by.
        clip_frames: the same in frames, for a dataset that records no seconds.
        inherited: the training and validation clips of a built model's `train.init_from`.
    """

    config: Config
    spec: BatchSpec
    sources: Sources
    params: Params = field(default_factory=dict)
    stats: dict[str, FeatureStats] = field(default_factory=dict)
    buffers: dict[str, np.ndarray] = field(default_factory=dict)
    run: Run | None = None
    step: int = 0
    clip_seconds: Sequence[float] | None = None
    clip_frames: Sequence[int] | None = None
    inherited: tuple[Digests, Digests] | None = None

    def __post_init__(self) -> None:
        # Copies from `replace` share it, and with it the compiled programs and the detector.
        self._predictor = Predictor(self)

    @classmethod
    def load(cls, run: Run) -> Self:
        """Returns the model of a run's best checkpoint."""
        sources, checkpoints = run.sources(), Checkpoints(run)
        step = checkpoints.best
        params, stats, buffers = checkpoints.load_weights(step)
        lengths = run.clip_seconds, run.clip_frames
        model = cls(run.config, run.spec, sources, {}, stats, buffers, run, step, *lengths)
        if _shapes(params) != _shapes(jax.eval_shape(model.init, jax.random.key(0))):
            raise UserError(
                f"The weights in {run.path / CHECKPOINTS} do not fit this jaxsocial's model. "
                "Train again."
            )
        model.params = jax.device_put(params)
        return model

    @cached_property
    def backend(self) -> Backend:
        """The fastest backend of this host's device, which `predict` uses."""
        return local_backend(self.config.train.precision, self.config.train.kernels)

    @cached_property
    def module(self) -> Model:
        """The Flax module. It uses plain formulas only, so that every JAX transformation works."""
        return self.module_for(
            self.spec, replace(self.backend, kernels=False, custom_gradients=False)
        )

    @property
    def context(self) -> Context:
        """The second argument of the module: the statistics and buffers."""
        return Context(*jax.tree.map(jnp.asarray, (self.stats, self.buffers)))

    def module_for(self, spec: BatchSpec, backend: Backend) -> Model:
        """Returns the module for another number of slots or backend. It takes the same weights."""
        # As float32, they round and promote as they do in the trainer's step.
        traced = {key: np.float32(value) for key, value in traced_values(self.config).items()}
        config = fields.replace(self.config, traced).model
        return model_class(config).create(config, spec, backend, self.sources)

    def init(self, key: Array) -> Params:
        """Returns new random weights. Unlike `jaxsocial.build`, it loads no pretrained ones."""

        def init(key: Array, stats: dict[str, FeatureStats], buffers: dict[str, Array]) -> Params:
            batch = RecordBatcher(self.spec, self.config.data, self.backend.dtype).zeros()
            batch = batch._replace(precomputed=self.module.precompute(batch))
            return self.module.init_params(key, batch, Context(stats, buffers))

        return jax.jit(init)(key, self.stats, self.buffers)

    def apply(self, params: Params, batch: Batch) -> Outputs:
        """Returns the model's outputs for a batch from `jaxsocial.batches`. It is a pure function.

        `scores` and `logits` hold an array `[batch, ..., classes]` for each label group, and
        `embedding` is `[batch, width]`. Dropout follows `batch.seed`, and is off if that is all 0.
        """
        outputs = self._module_of(batch).forward(params, with_rows(batch), self.context)
        return {name: output for name, output in outputs.items() if name != BATCH_STATS}

    def update_stats(self, params: Params, batch: Batch) -> Params:
        """Returns `params` with the running averages of an operator's batch norm moved one step on.

        It is a pure function, and changes nothing in a model without batch norm.
        """
        if not self.module.keeps_batch_stats:
            return params
        outputs = self._module_of(batch).forward(params, with_rows(batch), self.context)
        return params | {BATCH_STATS: outputs[BATCH_STATS]}

    def loss(self, params: Params, batch: Batch) -> Float[Array, ""]:
        """Returns the loss of a batch, in which padding has no weight. It is a pure function."""
        module, batch, context = self._module_of(batch), with_rows(batch), self.context
        outputs = module.forward(params, batch, context)
        loss = jnp.float32(0)
        for values, weights in module.loss(outputs, batch, context).values():
            total = weights.sum()
            loss += (values * weights).sum(where=weights > 0) / jnp.where(total > 0, total, 1)
        return loss

    def replace(self, *, params: Params) -> Self:
        """Returns a copy that predicts with other weights, and needs no new compilation."""
        if _shapes(params) != _shapes(self.params):
            raise UserError("The new params must have the same names and shapes as model.params.")
        if _lacks_statistics(params):
            raise UserError(
                "The operator's batch norm has no running averages yet. In each step of your loop, "
                "add params = model.update_stats(params, batch)."
            )
        model = copy.copy(self)
        model.params = params
        return model

    def predict(self, *inputs: Input, **options: Any) -> list[Json]:
        """Returns a prediction for each input: the `predictions` of `result`."""
        return self.result(*inputs, **options)["predictions"]

    def result(self, *inputs: Input, **options: Any) -> Json:
        """Returns what `jaxsocial predict --json` prints. The options are that command's.

        An input is a file, a folder, a record, or a prepared dataset or its path. If some inputs
        fail, the others are still scored, and `InputsFailed` is raised with the result.
        """
        return self._predictor.result(self.params, *inputs, **options)

    @property
    def path(self) -> Path | None:
        """The folder of the run that it was loaded from, if any."""
        return self.run.path if self.run else None

    def _module_of(self, batch: Batch) -> Model:
        """Returns `module`, or a wider one for a dataset with larger crowds than training had."""
        if not isinstance(batch, SceneBatch):
            return self.module
        pairs = 0 if batch.pairs is None else batch.pairs.shape[-2]
        spec = self.spec.widened(batch.mask.shape[-1] - self.spec.objects, pairs)
        return self.module if spec == self.spec else self.module_for(spec, self.module.backend)

    def __repr__(self) -> str:
        count = sum(np.size(x) for x in jax.tree.leaves(self.params))
        origin = f", step {self.step} of {self.path}" if self.run else ""
        return f"<BoundModel {self.config.model.name}, {count:,} parameters{origin}>"


def _shapes(params: Params) -> Any:
    return jax.tree.map(np.shape, params)


def _lacks_statistics(params: Params) -> bool:
    """Returns whether there are running means, and all are still the zeros that they began as."""
    means = [x for path, x in flatten_dict(params.get(BATCH_STATS, {})).items() if "mean" in path]
    return bool(means) and not any(np.any(mean) for mean in means)
