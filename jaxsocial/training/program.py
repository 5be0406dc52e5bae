"""A task compiled for a grid of runs, on a mesh of runs by data. A single run is a grid of one."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsocial.data.loader import Inputs, Loader
from jaxsocial.data.order import Plan, evaluation_plan, training_plans
from jaxsocial.layers.standardized import Moments
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.training.constants import constants_of, cumulative_weights, fitted_on
from jaxsocial.training.devices import DATA, RUNS, compiler_options
from jaxsocial.training.moments import batch_moments
from jaxsocial.training.step import Constants, State, Task

EXAMPLES_PLANNED = 32_768  # at a time: few enough that the device's queue outlasts the planning
EVERYWHERE, BY_RUN, BY_EXAMPLE = PartitionSpec(), PartitionSpec(RUNS), PartitionSpec(RUNS, DATA)


class Program:
    """Members and batches are padded to fill the mesh. Padded examples weigh nothing.

    On several hosts, all must call the same methods in the same order, from one thread.
    """

    def __init__(
        self,
        task: Task,
        loader: type[Loader],
        records: Any,
        members: int,
        mesh: Mesh,
        fitted: dict[str, np.ndarray] | None = None,
    ) -> None:
        """`records` are a dataset, unless a trained run's `fitted` arrays are given."""
        self.task, self.members, self.mesh = task, members, mesh
        config, invariants = task.config, task.network().invariants
        self.loader = loader(records, task.layout, config.data, task.target.dtype, invariants, mesh)
        self._rows = _round_up(members, mesh.shape[RUNS])
        self._batch = _round_up(config.train.batch_size, mesh.shape[DATA] * config.train.accumulate)
        self._inferred = self._batch // config.train.accumulate  # examples at a time
        self._fitted = fitted_on(task, config, records, np.arange(0)) if fitted is None else fitted

    @cached_property
    def resident(self) -> Any:
        return self.loader.load_resident()

    def stack(self, trees: Sequence[Any]) -> Any:
        """A tree for each member, as one tree on the mesh. Each host builds only its own part."""
        padded = [*trees, *[trees[-1]] * (self._rows - len(trees))]

        def stacked(*leaves: Any) -> jax.Array:
            shape, sharding = (len(leaves), *np.shape(leaves[0])), NamedSharding(self.mesh, BY_RUN)

            def part(at: Any) -> np.ndarray:
                return np.stack(leaves[at[0]])

            return jax.make_array_from_callback(shape, sharding, part)

        return jax.tree.map(stacked, *padded)

    def unstack(self, tree: Any) -> list[Any]:
        """Each member's tree, on every host."""
        if not self._is_at_hand(tree):  # one by one: no device has room for all members
            return [jax.device_get(self._member(tree, m)) for m in range(self.members)]
        tree = jax.device_get(tree)
        return [jax.tree.map(lambda x, m=m: np.asarray(x[m]), tree) for m in range(self.members)]

    def unstack_later(self, tree: Any) -> Callable[[], list[Any]]:
        """`unstack` of the tree as it is now, for another thread of this host alone to call."""
        if self._is_at_hand(tree):
            return partial(self.unstack, jax.device_put(tree, may_alias=False))
        return self.unstack(tree).copy

    def training_inputs(
        self, rows: Sequence[np.ndarray], seeds: Sequence[int], starts: Sequence[int], count: int
    ) -> Inputs:
        """Inputs for `count` steps, from each member's own start."""
        size = self.task.config.train.batch_size
        length = math.ceil(EXAMPLES_PLANNED / (size * len(rows)))
        records: Any = self.loader.records
        weights: Any = [cumulative_weights(self.task, records, own) for own in rows]
        weights = None if weights[0] is None else weights

        @lru_cache(maxsize=2)
        def block(number: int) -> Plan:
            steps = np.arange(number * length, min((number + 1) * length, count))
            plans = training_plans(rows, seeds, np.add.outer(starts, steps), size, weights)
            return self._join(plans, self._batch)

        plans = _Lazy(count, lambda i: _row(block(i // length), i % length))
        return self.loader.inputs(plans, NamedSharding(self.mesh, BY_EXAMPLE))

    def evaluation_inputs(self, rows: Sequence[np.ndarray]) -> Inputs:
        size = self._inferred
        count = math.ceil(max(map(len, rows)) / size)
        plan = self._join([evaluation_plan(own, count, size) for own in rows], size)
        plans = _Lazy(count, lambda i: _row(plan, i))
        return self.loader.inputs(plans, NamedSharding(self.mesh, BY_EXAMPLE))

    @property
    def calls_ahead(self) -> int:
        """How far the host runs ahead. A long queue rides out its pauses, but holds its inputs."""
        is_light = self.task.target.platform != "cpu" and self._resident_shapes is not None
        return 24 if is_light else 2

    def start(self, constants: Constants) -> State:
        state = self._compiled_start(constants)
        pretrained = self.task.model.pretrained(self.task.config.model)
        return state._replace(params=state.params | self.stack([pretrained]))

    @cached_property
    def steps(self) -> list[jax.stages.Compiled]:
        """For each stage, `(state, constants, resident, inputs) -> (state, report)`.

        The state is donated.
        """
        return [self.trace_step(n).lower().compile() for n in range(len(self.task.stages))]

    def trace_step(self, stage: int = 0) -> jax.stages.Traced:
        out = NamedSharding(self.mesh, BY_RUN), self._readable(BY_RUN)
        step = self._on_mesh(partial(self.task.step, stage=stage), 2, BY_RUN, out, donate_argnums=0)
        return step.trace(self.state_shapes, self._constant_shapes, *self._data_shapes(self._batch))

    @cached_property
    def infer(self) -> Callable[..., Any]:
        """`(params, constants, resident, inputs) -> scores, labels and loss terms` by example."""
        return self._inference(explains=False)

    @cached_property
    def explain(self) -> Callable[..., Any]:
        """As `infer`, with all the network's `outputs`, and where the boxes and pairs lie."""
        return self._inference(explains=True)

    @cached_property
    def measure(self) -> Callable[..., Any]:
        """`(resident, inputs) ->` the moments of one batch."""

        def measure(batch: Any) -> Any:
            return batch_moments(self.task.network().standardized(batch))

        return self._on_mesh(measure, 0, BY_RUN, self._readable(BY_RUN))

    @property
    def data_bytes(self) -> int:
        """The resident data's memory on each device."""
        tables = jax.tree.leaves(self._resident_shapes)
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in tables)

    @property
    def step_bytes(self) -> int:
        """A step's memory on each device: data, padding, activations, state and its snapshot."""
        uses: list[Any] = [step.memory_analysis() for step in self.steps]
        return max(
            use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
            for use in uses
        )

    @cached_property
    def state_shapes(self) -> State:
        return self._placed(self._traced_start.out_info, BY_RUN)

    @cached_property
    def moment_shapes(self) -> dict[str, Moments]:
        values = jax.eval_shape(self.task.network().standardized, self.batch_shapes)
        zeros = {name: np.zeros(x.shape[-1], np.float32) for name, (x, _) in values.items()}
        return {name: Moments._make([zero, zero]) for name, zero in zeros.items()}

    @cached_property
    def batch_shapes(self) -> Any:
        """Of a batch of one example."""
        resident, inputs = self._data_shapes(self._inferred)
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[2:]), x.dtype), inputs)
        resident = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), resident)
        return jax.eval_shape(self.loader.batch, resident, one)

    def _inference(self, explains: bool) -> Callable[..., Any]:
        def infer(params: Any, constants: Constants, batch: Any) -> dict[str, Any]:
            outputs, terms = self.task.infer(params, constants, batch)
            labels = {
                name: hot.argmax(-1) if isinstance(outputs["scores"][name], Ranked) else hot
                for name, hot in batch.labels.items()
            }
            kept = {key: outputs[key] for key in ("scores", "measured") if key in outputs}
            kept |= {"terms": terms, "labels": labels, "labelled": batch.labelled}
            if explains:
                places = ("frame_mask", "mask", "boxes", "track", "pairs")
                kept |= {"outputs": outputs, **{key: getattr(batch, key, None) for key in places}}
            return kept

        data = self._data_shapes(self._inferred)
        infer_all = self._on_mesh(infer, 2, BY_EXAMPLE, self._readable(BY_EXAMPLE))
        return infer_all.lower(self.state_shapes.params, self._constant_shapes, *data).compile()

    def _on_mesh(
        self, function: Callable[..., Any], arguments: int, out: PartitionSpec, to: Any, **jit: Any
    ) -> Any:
        """`function(*arguments, batch)` for every member, on every device's share of its batch.

        Under `shard_map` a Pallas kernel sees only that share; outside, it would gather the rest.
        """

        def member(*args: Any) -> Any:
            return function(*args[:-2], self.loader.batch(*args[-2:]))

        members = jax.vmap(member, (*[0] * arguments, None, 0))
        resident = jax.tree.map(lambda table: table.sharding.spec, self._resident_shapes)
        specs = (*[BY_RUN] * arguments, resident, BY_EXAMPLE)
        shared = jax.shard_map(
            members, mesh=self.mesh, in_specs=specs, out_specs=out, check_vma=False
        )
        options = compiler_options(self.task.target, self.mesh)
        return jax.jit(shared, out_shardings=to, compiler_options=options, **jit)

    def _readable(self, spec: PartitionSpec) -> NamedSharding:
        """For small results, which every host reads."""
        return NamedSharding(self.mesh, EVERYWHERE if self.mesh.is_multi_process else spec)

    def _is_at_hand(self, tree: Any) -> bool:
        return all(x.is_fully_addressable or x.is_fully_replicated for x in jax.tree.leaves(tree))

    @cached_property
    def _member(self) -> Callable[[Any, int], Any]:
        def member(tree: Any, m: jax.Array) -> Any:
            return jax.tree.map(lambda x: x[m], tree)

        return jax.jit(member, out_shardings=NamedSharding(self.mesh, EVERYWHERE))

    def _join(self, plans: Sequence[Plan], size: int) -> Plan:
        """Members' `[steps, batch]` plans as one `[steps, members, size]`, padded for the mesh."""
        example, seed = (np.stack(part, axis=1) for part in zip(*plans, strict=True))
        padding = [(0, 0), (0, self._rows - len(plans)), (0, size - example.shape[2])]
        return Plan(np.pad(example, padding, constant_values=-1), np.pad(seed, padding))

    @cached_property
    def _compiled_start(self) -> Callable[[Constants], State]:
        return self._traced_start.lower().compile()

    @cached_property
    def _traced_start(self) -> jax.stages.Traced:
        def start(constants: Constants) -> State:
            batch = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.batch_shapes)
            return self.task.start(constants, batch, len(self.loader.records))

        out = NamedSharding(self.mesh, BY_RUN)
        return jax.jit(jax.vmap(start), out_shardings=out).trace(self._constant_shapes)

    @cached_property
    def _resident_shapes(self) -> Any:
        return self.loader.resident_shapes()

    def _data_shapes(self, size: int) -> tuple[Any, Any]:
        plan = _row(self._join([evaluation_plan(np.arange(0), 1, size)], size), 0)
        return self._resident_shapes, self._placed(self.loader.input_shapes(plan), BY_EXAMPLE)

    @cached_property
    def _constant_shapes(self) -> Constants:
        one = constants_of(self.task.config, 1, self.moment_shapes, self._fitted)
        rows = jax.tree.map(lambda x: np.broadcast_to(x, (self._rows, *x.shape)), one)
        return self._placed(rows, BY_RUN)

    def _placed(self, tree: Any, spec: PartitionSpec) -> Any:
        sharding = NamedSharding(self.mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, jnp.result_type(x.dtype), sharding=sharding),
            tree,
        )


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
