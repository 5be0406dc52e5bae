"""The pure functions of one run. Each sees one device's part of a batch, along the axis `DATA`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsocial.config import fields
from jaxsocial.config.schema import Config, TrainConfig
from jaxsocial.core.backend import Backend
from jaxsocial.core.rows import Rows
from jaxsocial.data.batch import Batch
from jaxsocial.data.spec import BatchSpec
from jaxsocial.models import model_class
from jaxsocial.models.base import (
    BATCH_STATS,
    EXAMPLES,
    Context,
    LossTerm,
    Model,
    Outputs,
    Params,
    Stage,
)
from jaxsocial.plugins.source import Sources
from jaxsocial.runs.checkpoints import TrainState
from jaxsocial.runtime.devices import DATA
from jaxsocial.training.constants import RunParams
from jaxsocial.training.optimizer import (
    base_rate,
    lr_schedule,
    make_optimizer,
    with_pretrained_rates,
)

# The batch's rows of `TrainState.examples`, for a model that learns a vector for each example.
ExampleState = Float[Array, "batch width"] | None
# Returns the terms of the loss, and the part of the parameters that the forward pass replaces.
LossFn = Callable[[Params, ExampleState, Batch], tuple[dict[str, LossTerm], Params]]


class StepMetrics(NamedTuple):
    """What a step tells the host."""

    loss: Float[Array, ""]  # the mean since the last multiple of `train.log_every`
    diverged: Bool[Array, ""]


class _Update(NamedTuple):
    """The values that a step proposes, before it is known whether the run takes them."""

    params: Params
    opt_states: list[optax.OptState]  # one for each turn of the stage
    example_state: ExampleState  # None unless the stage trains it
    losses: list[Float[Array, ""]]  # before each turn


@dataclass(frozen=True)
class StepFns:
    """A run's `init`, `infer` and `step`. The fields are all that is compiled into them.

    Attributes:
        config: its traced values are placeholders, and those in `RunParams` count instead. But
            unless `train.label_smoothing` is above 0 here, the step leaves smoothing out.
        spec: the shape of the batches.
        backend: the platform, the precision, and whether to use kernels.
        sources: the code of the plug-ins, read once so that a later edit changes nothing.
    """

    config: Config
    spec: BatchSpec
    backend: Backend
    sources: Sources

    @property
    def model(self) -> type[Model]:
        """The model's class."""
        return model_class(self.config.model)

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The stages of training, each of which has its own step."""
        return self.model.stages(self.config.model)

    def network(self, run: RunParams | None = None) -> Model:
        """Returns the Flax module, with the traced settings of `run` if one is given."""
        config = fields.replace(self.config, run.settings if run else {})
        return self.model.create(config.model, self.spec, self.backend, self.sources)

    def init(self, run: RunParams, batch: Batch, records: int) -> TrainState:
        """Returns the state at step 0, with random weights, for a dataset of so many `records`."""
        key, context = jax.random.key(run.seed), Context(run.stats, run.buffers)
        params = self.network(run).init_params(key, batch, context)
        opt_states = self.init_optimizers(params, run)
        width = self.model.example_width(self.config.model)
        examples = jnp.zeros((records, width)) if width else None
        no_loss, diverged = jnp.float32(0), jnp.bool_(False)
        return TrainState(jnp.int32(0), params, opt_states, no_loss, diverged, examples)

    def init_optimizers(self, params: Params, run: RunParams) -> list[list[optax.OptState]]:
        """Returns an optimiser's first state for each turn of each stage."""
        train = self._train_config(run)

        def init(turn: list[str]) -> optax.OptState:
            trained = _select(params, turn)
            return self._optimizer(train, trained, 1.0).init(trained)

        return [list(map(init, self.turns(stage, params))) for stage in self.stages]

    def infer(
        self, params: Params, run: RunParams, batch: Batch, context: Context | None = None
    ) -> tuple[Outputs, dict[str, LossTerm]]:
        """Returns the network's outputs and loss terms, by default outside training."""
        network = self.network(run)
        context = context or Context(run.stats, run.buffers, deterministic=True)
        outputs = network.forward(params, batch, context)
        return outputs, network.loss(outputs, batch, context)

    def step(
        self, state: TrainState, run: RunParams, batch: Batch, stage: int = 0
    ) -> tuple[TrainState, StepMetrics]:
        """Takes one step of a stage.

        The runs of a group all take every step. So the state stays as it is if this run is in
        another stage, is done, or has met a loss that is not finite.
        """
        is_running = self._is_running(state, run, stage)
        example_state = _gather_examples(state, batch)
        update = self._compute_update(state, run, batch, example_state, stage)
        accepted = is_running & jnp.isfinite(sum(update.losses))
        log_every = self.config.train.log_every
        state = _apply_update(state, update, accepted, stage, log_every)
        if update.example_state is not None and example_state is not None:
            state = _scatter_examples(state, batch, update.example_state - example_state, accepted)
        state = state._replace(diverged=state.diverged | (is_running & ~accepted))
        mean_loss = state.loss_sum / ((state.step - 1) % log_every + 1)
        return state, StepMetrics(mean_loss, state.diverged)

    def turns(self, stage: Stage, params: Params) -> list[list[str]]:
        """Returns the top-level parameters that a stage trains, in the order of its updates.

        Each list is a *turn*, with a gradient and an optimiser state of its own. Most models have
        one. The examples' vectors go by the name `EXAMPLES`.
        """
        names, group_of = [name for name in params if name != BATCH_STATS], self.model.group_of
        if self.model.example_width(self.config.model):
            names.append(EXAMPLES)
        names = [name for name in names if group_of(name) not in stage.frozen]
        turns = [[n for n in names if group_of(n) in groups] for groups in stage.update_order]
        turns.append([name for name in names if not any(name in turn for turn in turns)])
        return [turn for turn in turns if turn]

    def _is_running(self, state: TrainState, run: RunParams, stage: int) -> Bool[Array, ""]:
        end = run.steps if stage == len(self.stages) - 1 else run.bounds[stage + 1]
        return (run.bounds[stage] <= state.step) & (state.step < end) & ~state.diverged

    def _compute_update(
        self,
        state: TrainState,
        run: RunParams,
        batch: Batch,
        example_state: ExampleState,
        stage: int,
    ) -> _Update:
        """Takes each turn's gradient and optimiser step, at the values that the one before left."""
        train, begin = self._train_config(run), run.bounds[stage]
        length = run.bounds[stage + 1] - begin
        lr_scale = lr_schedule(train, state.step - begin, run.examples, length)
        smoothing = train.label_smoothing if self.config.train.label_smoothing else 0.0

        def loss_terms(
            frozen: Params, trained: Params, example_state: ExampleState, batch: Batch
        ) -> tuple[dict[str, LossTerm], Params]:
            context = Context(
                run.stats, run.buffers, stage, example_state, DATA, smoothing, run.class_weights
            )
            outputs, terms = self.infer(frozen | trained, run, batch, context)
            return terms, _select(outputs, [BATCH_STATS])

        params, opt_states, new_example_state, losses = dict(state.params), [], None, []
        turns = self.turns(self.stages[stage], params)
        for turn, opt_state in zip(turns, state.optimizer[stage], strict=True):
            trained = _select(params, turn)
            loss, gradients, example_gradients, averages = loss_and_gradients(
                partial(loss_terms, params), trained, example_state, batch, train.accumulate
            )
            optimizer = self._optimizer(train, trained, lr_scale)
            updates, opt_state = optimizer.update(gradients, opt_state, trained)
            params = params | optax.apply_updates(trained, updates) | averages
            if EXAMPLES in turn:
                # Plain SGD on each example's loss, which is 1 / batch_size of the mean.
                rate = lr_scale * base_rate(train, EXAMPLES) * train.batch_size
                new_example_state = example_state = example_state - rate * example_gradients
            opt_states.append(opt_state)
            losses.append(loss)
        return _Update(params, opt_states, new_example_state, losses)

    def _train_config(self, run: RunParams) -> TrainConfig:
        train = fields.replace(self.config, run.settings).train
        return with_pretrained_rates(train, self.model.pretrained(self.config.model))

    def _optimizer(
        self, train: TrainConfig, params: Params, lr_scale: float | Array
    ) -> optax.GradientTransformation:
        return make_optimizer(train, {name: self.model.group_of(name) for name in params}, lr_scale)


def _apply_update(
    state: TrainState, update: _Update, accepted: Bool[Array, ""], stage: int, log_every: int
) -> TrainState:
    """Returns the state one step on if the update is `accepted`, and otherwise the old one."""
    loss_sum = jnp.where(state.step % log_every == 0, 0, state.loss_sum) + update.losses[0]
    optimizer = [*state.optimizer[:stage], update.opt_states, *state.optimizer[stage + 1 :]]
    stepped = state._replace(
        step=state.step + 1, params=update.params, optimizer=optimizer, loss_sum=loss_sum
    )
    return jax.tree.map(
        lambda new, old: old if new is old else jnp.where(accepted, new, old), stepped, state
    )


def _gather_examples(state: TrainState, batch: Any) -> ExampleState:
    """Returns the batch's vectors, so that a gradient's cost does not follow the dataset."""
    return None if state.examples is None else state.examples[jnp.maximum(batch.example, 0)]


def _scatter_examples(
    state: TrainState, batch: Any, change: Float[Array, "batch width"], accepted: Bool[Array, ""]
) -> TrainState:
    """Adds all devices' changes to the table of the examples' vectors, which each device holds."""
    change = jnp.where(accepted & (batch.example >= 0)[:, None], change, 0)
    rows, change = lax.all_gather((jnp.maximum(batch.example, 0), change), DATA, tiled=True)
    return state._replace(examples=jnp.asarray(state.examples).at[rows].add(change))


def loss_and_gradients(
    loss_terms: LossFn, params: Params, example_state: ExampleState, batch: Batch, microbatches: int
) -> tuple[Float[Array, ""], Params, Any, Params]:
    """Returns the loss, its gradients for `params` and `example_state`, and new running averages.

    Each term is divided by its total weight over all devices and microbatches. So the result does
    not depend on how the batch is divided, and padding, which has no weight, changes nothing.
    """

    def term_weights(example_state: ExampleState, batch: Batch) -> dict[str, Array]:
        # The compiler drops the network from this pass, unless a weight depends on it.
        terms, _ = loss_terms(params, example_state, batch)
        return {name: term.weights.sum() for name, term in terms.items()}

    def local_loss(
        params: Params, example_state: ExampleState, batch: Batch, totals: dict[str, Array] | None
    ) -> tuple[Array, Params]:
        loss, (terms, averages) = jnp.float32(0), loss_terms(params, example_state, batch)
        for name, (values, weights) in terms.items():
            total = totals[name] if totals else lax.psum(weights.sum(), DATA)
            loss += (values * weights).sum(where=weights > 0) / jnp.where(total > 0, total, 1)
        return loss, averages

    value_and_grad = jax.value_and_grad(local_loss, (0, 1), has_aux=True)
    if microbatches == 1:
        value, (gradients, example_gradients) = value_and_grad(params, example_state, batch, None)
        loss, averages = value
    else:
        averages = {}
        microbatch = partial(_microbatch, (example_state, batch), microbatches)

        def accumulate(sums: Any, index: Array) -> Any:
            (loss, _), (gradients, of_examples) = value_and_grad(params, *microbatch(index), totals)
            return jax.tree.map(jnp.add, sums, (loss, gradients)), of_examples

        indices = jnp.arange(microbatches)
        weights = lax.map(lambda index: term_weights(*microbatch(index)), indices)
        totals = lax.psum(jax.tree.map(jnp.sum, weights), DATA)
        zeros = jnp.float32(0), jax.tree.map(jnp.zeros_like, params)
        (loss, gradients), example_gradients = lax.scan(accumulate, zeros, indices)
        example_gradients = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), example_gradients)
    if lax.axis_size(DATA) > 1:  # a CPU would copy all gradients even for one device
        loss, gradients = lax.psum((loss, gradients), DATA)
    return loss, gradients, example_gradients, averages


def _microbatch(tree: Any, count: int, index: Array) -> Any:
    """Returns one of `count` equal parts of a tree whose arrays have a row for each example."""

    def cut(x: Any) -> Any:
        if isinstance(x, Rows):  # all parts index the same table
            table, indices = x
            return Rows(table, cut(indices))
        return x.reshape(count, len(x) // count, *x.shape[1:])[index]

    return jax.tree.map(cut, tree, is_leaf=lambda x: isinstance(x, Rows))


def _select(params: Params, names: list[str]) -> Params:
    return {name: subtree for name, subtree in params.items() if name in names}
