"""A task compiled for a grid of runs, on a mesh of runs by data. A single run is a grid of one."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsocial.config import Config, TrainConfig, traced_values
from jaxsocial.data.loader import Inputs, Loader, Scenes
from jaxsocial.data.order import Plan, evaluation_plan, training_plans
from jaxsocial.errors import UserError
from jaxsocial.layers.standardized import Moments
from jaxsocial.training.devices import DATA, RUNS, compiler_options
from jaxsocial.training.moments import batch_moments
from jaxsocial.training.step import Constants, State, Task

EXAMPLES_PLANNED = 32_768  # at a time: few enough that the device's queue outlasts the planning
EVERYWHERE, BY_RUN, BY_EXAMPLE = PartitionSpec(), PartitionSpec(RUNS), PartitionSpec(RUNS, DATA)


class Program:
    """Members and batches are padded to fill the mesh. Padded examples weigh nothing."""

    def __init__(
        self, task: Task, loader: type[Loader], scenes: Scenes, members: int, mesh: Mesh
    ) -> None:
        self.task, self.members, self.mesh = task, members, mesh
        data, invariants = task.config.data, task.network().invariants
        self.loader = loader(scenes, task.layout, data, task.target.dtype, invariants)
        self._rows = _round_up(members, mesh.shape[RUNS])
        self._batch = _round_up(task.config.train.batch_size, mesh.shape[DATA])

    @cached_property
    def resident(self) -> Any:
        return self.loader.load_resident(NamedSharding(self.mesh, EVERYWHERE))

    def stack(self, trees: Sequence[Any]) -> Any:
        """A tree for each member, as one tree on the mesh."""
        padded = [*trees, *[trees[-1]] * (self._rows - len(trees))]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
        return jax.device_put(stacked, NamedSharding(self.mesh, BY_RUN))

    def unstack(self, tree: Any) -> list[Any]:
        """Each member's tree, on the host."""
        tree = jax.device_get(tree)
        return [jax.tree.map(lambda x, m=m: np.asarray(x[m]), tree) for m in range(self.members)]

    def training_inputs(
        self, rows: Sequence[np.ndarray], seeds: Sequence[int], starts: Sequence[int], count: int
    ) -> Inputs:
        """Inputs for `count` steps, from each member's own start."""
        size = self.task.config.train.batch_size
        length = math.ceil(EXAMPLES_PLANNED / (size * len(rows)))

        @lru_cache(maxsize=2)
        def block(number: int) -> Plan:
            steps = np.arange(number * length, min((number + 1) * length, count))
            return self._join(training_plans(rows, seeds, np.add.outer(starts, steps), size))

        plans = _Lazy(count, lambda i: _row(block(i // length), i % length))
        return self.loader.inputs(plans, NamedSharding(self.mesh, BY_EXAMPLE))

    def evaluation_inputs(self, rows: Sequence[np.ndarray]) -> Inputs:
        count = math.ceil(max(map(len, rows)) / self._batch)
        plan = self._join([evaluation_plan(own, count, self._batch) for own in rows])
        plans = _Lazy(count, lambda i: _row(plan, i))
        return self.loader.inputs(plans, NamedSharding(self.mesh, BY_EXAMPLE))

    @property
    def calls_ahead(self) -> int:
        """How far the host runs ahead. A long queue rides out its pauses, but holds its inputs."""
        is_light = self.task.target.platform != "cpu" and self._data_shapes[0] is not None
        return 24 if is_light else 2

    @cached_property
    def start(self) -> Callable[[Constants], State]:
        return self._traced_start.lower().compile()

    @cached_property
    def step(self) -> jax.stages.Compiled:
        """`(state, constants, resident, inputs) -> (state, report)`. The state is donated."""
        return self.lower_step().compile()

    def lower_step(self) -> jax.stages.Lowered:
        step = self._on_mesh(self.task.step, 2, BY_RUN, donate_argnums=0)
        return step.lower(self.state_shapes, self._constant_shapes, *self._data_shapes)

    @cached_property
    def infer(self) -> Callable[..., Any]:
        """`(params, constants, resident, inputs) -> scores, labels and loss terms` by example."""

        def infer(params: Any, constants: Constants, batch: Any) -> dict[str, Any]:
            outputs, terms = self.task.infer(params, constants, batch)
            truth = {"labels": batch.labels, "labelled": batch.labelled}
            return {"scores": outputs["scores"], "terms": terms, **truth}

        shapes = (self.state_shapes.params, self._constant_shapes, *self._data_shapes)
        return self._on_mesh(infer, 2, BY_EXAMPLE).lower(*shapes).compile()

    @cached_property
    def measure(self) -> Callable[..., Any]:
        """`(resident, inputs) ->` the moments of one batch."""
        return self._on_mesh(
            lambda b: batch_moments(self.task.network().standardized(b)), 0, BY_RUN
        )

    @property
    def step_bytes(self) -> int:
        """A step's memory on each device: data, padding, activations, state and its snapshot."""
        use: Any = self.step.memory_analysis()
        return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes

    @cached_property
    def state_shapes(self) -> State:
        return self._placed(self._traced_start.out_info, BY_RUN)

    @cached_property
    def moment_shapes(self) -> dict[str, Moments]:
        values = jax.eval_shape(self.task.network().standardized, self._batch_shapes)
        zeros = {name: np.zeros(x.shape[-1], np.float32) for name, (x, _) in values.items()}
        return {name: Moments._make([zero, zero]) for name, zero in zeros.items()}

    def _on_mesh(
        self, function: Callable[..., Any], arguments: int, out: PartitionSpec, **jit: Any
    ) -> Any:
        """`function(*arguments, batch)` for every member, on every device's share of its batch.

        Under `shard_map` a Pallas kernel sees only that share; outside, it would gather the rest.
        """

        def member(*args: Any) -> Any:
            return function(*args[:-2], self.loader.batch(*args[-2:]))

        members = jax.vmap(member, (*[0] * arguments, None, 0))
        specs = (*[BY_RUN] * arguments, EVERYWHERE, BY_EXAMPLE)
        shared = jax.shard_map(
            members, mesh=self.mesh, in_specs=specs, out_specs=out, check_vma=False
        )
        return jax.jit(
            shared, compiler_options=compiler_options(self.task.target, self.mesh), **jit
        )

    def _join(self, plans: Sequence[Plan]) -> Plan:
        """Members' `[steps, batch]` plans as one `[steps, members, batch]`, padded for the mesh."""
        example, seed = (np.stack(part, axis=1) for part in zip(*plans, strict=True))
        padding = [(0, 0), (0, self._rows - len(plans)), (0, self._batch - example.shape[2])]
        return Plan(np.pad(example, padding, constant_values=-1), np.pad(seed, padding))

    @cached_property
    def _traced_start(self) -> jax.stages.Traced:
        def start(constants: Constants) -> State:
            batch = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self._batch_shapes)
            return self.task.start(constants, batch)

        out = NamedSharding(self.mesh, BY_RUN)
        return jax.jit(jax.vmap(start), out_shardings=out).trace(self._constant_shapes)

    @cached_property
    def _data_shapes(self) -> tuple[Any, Any]:
        plan = _row(self._join([evaluation_plan(np.arange(0), 1, self._batch)]), 0)
        inputs = self._placed(self.loader.input_shapes(plan), BY_EXAMPLE)
        return self._placed(self.loader.resident_shapes(), EVERYWHERE), inputs

    @cached_property
    def _batch_shapes(self) -> Any:
        """Of a batch of one example."""
        resident, inputs = self._data_shapes
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[2:]), x.dtype), inputs)
        resident = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), resident)
        return jax.eval_shape(self.loader.batch, resident, one)

    @cached_property
    def _constant_shapes(self) -> Constants:
        one = constants_of(self.task.config, 1, self.moment_shapes)
        return self._placed(jax.tree.map(lambda x: np.stack([x] * self._rows), one), BY_RUN)

    def _placed(self, tree: Any, spec: PartitionSpec) -> Any:
        sharding = NamedSharding(self.mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )


def steps_of(train: TrainConfig, examples: int) -> int:
    steps = train.steps or math.ceil((train.epochs or 0) * examples / train.batch_size)
    if steps > np.iinfo(np.int32).max:
        raise UserError(f"train.epochs={train.epochs} makes {steps:,} steps. Use fewer epochs.")
    return steps


def constants_of(config: Config, examples: int, moments: dict[str, Moments]) -> Constants:
    """A member's `Constants`, on the host."""
    values = {key: np.float32(value) for key, value in traced_values(config).items()}
    counts = np.uint32(config.seed), np.int32(examples), np.int32(steps_of(config.train, examples))
    return Constants._make([values, *counts, moments])


class _Lazy(Sequence[Plan]):
    def __init__(self, count: int, item: Callable[[int], Plan]) -> None:
        self._count, self._item = count, item

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._item(range(self._count)[index])


def _row(plan: Plan, index: int) -> Plan:
    return Plan(plan.example[index], plan.seed[index])


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
