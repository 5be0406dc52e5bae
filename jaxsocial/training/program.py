"""A task compiled for a grid of runs, on a mesh of runs by data. A single run is a grid of one."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsocial.data.loading.base import Loader
from jaxsocial.layers.standardized import FeatureStats
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.runs.checkpoints import TrainState
from jaxsocial.runtime import distributed
from jaxsocial.runtime.devices import compiler_options
from jaxsocial.training.constants import constants_of, fit_buffers
from jaxsocial.training.sharding import BY_EXAMPLE, BY_RUN, EVERYWHERE, Members
from jaxsocial.training.stats import batch_moments
from jaxsocial.training.step import Constants, Task


class Program(Members):
    def __init__(
        self,
        task: Task,
        loader: type[Loader],
        records: Any,
        members: int,
        mesh: Mesh,
        buffers: dict[str, np.ndarray] | None = None,
    ) -> None:
        """`records` are a dataset, unless a trained run's `fitted` arrays are given."""
        super().__init__(task, loader, records, members, mesh)
        if buffers is None:  # only for their shapes
            buffers = fit_buffers(task.config, task.spec, records, np.arange(0))
        self._fitted = buffers

    @cached_property
    def resident(self) -> Any:
        return self.loader.load_resident()

    def without_kernels(self) -> "Program":
        """Returns the same program on the plain formulas, with the same data on the devices.

        The LSTM's kernel gives NaN if it times out, so a NaN is believed only if this gives it too.
        """
        task = replace(self.task, backend=replace(self.task.backend, kernels=False))
        loader, records = type(self.loader), self.loader.records
        plain = Program(task, loader, records, self._rows, self.mesh, self._fitted)
        plain.members, plain.resident = self.members, self.resident
        return plain

    @property
    def calls_ahead(self) -> int:
        """How far the host runs ahead. A long queue rides out its pauses, but holds its inputs."""
        is_light = self.task.backend.platform != "cpu" and self._resident_shapes is not None
        return 24 if is_light else 2

    def start(self, constants: Constants) -> TrainState:
        state = self._compiled_start(constants)
        pretrained = self.task.model.pretrained(self.task.config.model)
        loaded = {group: load() for group, load in pretrained.items()}
        if loaded and distributed.count() > 1:  # each has read its own cache of the hub
            checksums = [zlib.crc32(x.tobytes()) for x in jax.tree.leaves(loaded)]
            distributed.assert_equal(
                checksums, "their pretrained weights (name them as REPO@COMMIT)"
            )
        return state._replace(params=state.params | self.stack([loaded]))

    @cached_property
    def steps(self) -> list[jax.stages.Compiled]:
        """For each stage, `(state, constants, resident, inputs) -> (state, report)`.

        The state is donated.
        """
        stages = range(len(self.task.stages))
        return [self.trace_step(stage).lower().compile() for stage in stages]

    def trace_step(self, stage: int) -> jax.stages.Traced:
        return self.step_function(stage).trace(*self.step_shapes)

    def step_function(self, stage: int) -> Any:
        out = NamedSharding(self.mesh, BY_RUN), self._readable(BY_RUN)
        return self._on_mesh(partial(self.task.step, stage=stage), 2, BY_RUN, out, donate_argnums=0)

    @property
    def step_shapes(self) -> tuple[Any, ...]:
        return self.state_shapes, self._constant_shapes, *self._data_shapes(self._batch)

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
            return batch_moments(self.task.network().inputs_to_normalize(batch))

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
    def state_shapes(self) -> TrainState:
        return self._placed(self._traced_start.out_info, BY_RUN)

    @cached_property
    def stats_shapes(self) -> dict[str, FeatureStats]:
        values = jax.eval_shape(self.task.network().inputs_to_normalize, self.batch_shapes)
        zeros = {name: np.zeros(x.shape[-1], np.float32) for name, (x, _) in values.items()}
        return {name: FeatureStats._make([zero, zero]) for name, zero in zeros.items()}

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
        options = compiler_options(self.task.backend, self.mesh)
        return jax.jit(shared, out_shardings=to, compiler_options=options, **jit)

    def _readable(self, spec: PartitionSpec) -> NamedSharding:
        """For small results, which every host reads."""
        return NamedSharding(self.mesh, EVERYWHERE if self.mesh.is_multi_process else spec)

    @cached_property
    def _compiled_start(self) -> Callable[[Constants], TrainState]:
        return self._traced_start.lower().compile()

    @cached_property
    def _traced_start(self) -> jax.stages.Traced:
        def start(constants: Constants) -> TrainState:
            batch = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.batch_shapes)
            return self.task.start(constants, batch, len(self.loader.records))

        out = NamedSharding(self.mesh, BY_RUN)
        return jax.jit(jax.vmap(start), out_shardings=out).trace(self._constant_shapes)

    @cached_property
    def _resident_shapes(self) -> Any:
        return self.loader.resident_shapes()

    def _data_shapes(self, size: int) -> tuple[Any, Any]:
        plan = self._empty_plan(size)
        return self._resident_shapes, self._placed(self.loader.input_shapes(plan), BY_EXAMPLE)

    @cached_property
    def _constant_shapes(self) -> Constants:
        one = constants_of(self.task.config, 1, self.stats_shapes, self._fitted)
        rows = jax.tree.map(lambda x: np.broadcast_to(x, (self._rows, *x.shape)), one)
        return self._placed(rows, BY_RUN)

    def _placed(self, tree: Any, spec: PartitionSpec) -> Any:
        sharding = NamedSharding(self.mesh, spec)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, jnp.result_type(x.dtype), sharding=sharding),
            tree,
        )
