"""Compiles one run's functions for a group of runs on a mesh, and chooses where the data goes."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxsocial.config.schema import Config
from jaxsocial.data.batch import Batch
from jaxsocial.data.loading.loaders import Loader, ResidentLoader, ShardedLoader, StreamedLoader
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.models import model_class
from jaxsocial.models.base import Params
from jaxsocial.runs.checkpoints import TrainState
from jaxsocial.runtime import devices
from jaxsocial.runtime.progress import log
from jaxsocial.training.constants import (
    BatchMoments,
    RunParams,
    batch_moments,
    combine_moments,
    fit_buffers,
    fit_class_weights,
    make_run_params,
    sample_of,
)
from jaxsocial.training.evaluation import Inferred
from jaxsocial.training.sharding import BY_EXAMPLE, BY_RUN, BatchFeed, RunSharding
from jaxsocial.training.step import StepFns

# By `data.placement`, the fastest first.
LOADERS: dict[str, type[Loader]] = {
    "device": ResidentLoader,
    "sharded": ShardedLoader,
    "stream": StreamedLoader,
}

Result = TypeVar("Result")


class MeshFns:
    """`StepFns` mapped over a group's runs and a mesh's devices. Making one compiles nothing.

    In place of a batch, each function takes the loader's `resident` data and one call's `inputs`.
    All its other arguments, and its results, are stacked along a first axis of runs.

    Attributes:
        init: `(run_params) -> state`.
        init_optimizers: `(params, run_params) -> state.optimizer`.
        measure: `(resident, inputs) ->` the batch's moments of the model's `inputs_to_normalize`.
        state_shapes: the shapes of the stacked state.
        stats_shapes: zeros in the shape of one run's feature statistics.
    """

    def __init__(self, fns: StepFns, feed: BatchFeed, template: RunParams) -> None:
        """`template` gives the shapes of a run's `RunParams`, other than its statistics."""
        self.fns, self.feed, self.template = fns, feed, template
        sharding, batch_shapes = feed.sharding, _shapes_of_one_example(feed)
        inputs = jax.eval_shape(fns.network().inputs_to_normalize, batch_shapes)
        zeros = {name: np.zeros(x.shape[-1], np.float32) for name, (x, _) in inputs.items()}
        self.stats_shapes = {name: FeatureStats._make([x, x]) for name, x in zeros.items()}
        stacked = jax.tree.map(
            lambda x: np.broadcast_to(x, (sharding.padded_runs, *x.shape)),
            template._replace(stats=self.stats_shapes),
        )
        self._run_shapes = sharding.shapes(stacked, BY_RUN)

        def init(run: RunParams) -> TrainState:
            batch = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), batch_shapes)
            return fns.init(run, batch, len(feed.loader.records))

        def measure(batch: Batch) -> dict[str, BatchMoments]:
            return batch_moments(fns.network().inputs_to_normalize(batch))

        by_run = sharding.named(BY_RUN)
        self.init = jax.jit(jax.vmap(init), out_shardings=by_run)
        self.init_optimizers = jax.jit(jax.vmap(fns.init_optimizers), out_shardings=by_run)
        self.measure = self._on_mesh(measure, 0, BY_RUN, out_shardings=sharding.readable(BY_RUN))
        self.state_shapes: TrainState = sharding.shapes(
            self.init.trace(self._run_shapes).out_info, BY_RUN
        )

    def jit_step(self, stage: int) -> jax.stages.Wrapped:
        """Returns `(state, run_params, resident, inputs) -> (state, metrics)`, donating `state`."""
        outputs = self.feed.sharding.named(BY_RUN), self.feed.sharding.readable(BY_RUN)
        step = partial(self.fns.step, stage=stage)
        return self._on_mesh(step, 2, BY_RUN, out_shardings=outputs, donate_argnums=0)

    def step_shapes(self) -> tuple[Any, ...]:
        """Returns the shapes of a step's arguments."""
        inputs = self.feed.input_shapes(self.feed.train_size)
        return self.state_shapes, self._run_shapes, self.feed.resident_shapes, inputs

    def compile_steps(self) -> list[jax.stages.Compiled]:
        """Compiles `jit_step` for each stage."""
        stages, shapes = range(len(self.fns.stages)), self.step_shapes()
        return [self.jit_step(stage).trace(*shapes).lower().compile() for stage in stages]

    def compile_infer(self, explain: bool = False) -> jax.stages.Compiled:
        """Compiles `(params, run_params, resident, inputs) -> Inferred`, for one batch.

        With `explain`, that also holds all the network's `outputs`, and the boxes and pairs.
        """

        def infer(params: Params, run: RunParams, batch: Batch) -> Inferred:
            outputs, terms = self.fns.infer(params, run, batch)
            labels = {
                name: hot.argmax(-1) if isinstance(outputs["scores"][name], Ranked) else hot
                for name, hot in batch.labels.items()
            }
            inferred: Inferred = {k: outputs[k] for k in ("scores", "measured") if k in outputs}
            inferred |= {"terms": terms, "labels": labels, "labelled": batch.labelled}
            if explain:
                layout = ("frame_mask", "mask", "boxes", "track", "pairs")
                inferred |= {key: getattr(batch, key, None) for key in layout}
                inferred["outputs"] = outputs
            return inferred

        feed = self.feed
        mapped = self._on_mesh(
            infer, 2, BY_EXAMPLE, out_shardings=feed.sharding.readable(BY_EXAMPLE)
        )
        data = feed.resident_shapes, feed.input_shapes(feed.eval_size)
        return mapped.trace(self.state_shapes.params, self._run_shapes, *data).lower().compile()

    def _on_mesh(
        self, function: Callable[..., Any], num_args: int, out_spec: PartitionSpec, **jit_args: Any
    ) -> jax.stages.Wrapped:
        """Maps `function(*args, batch)` over the runs, and over the devices' parts of each batch.

        Under `shard_map` a Pallas kernel sees only that part; outside, it would gather the rest.
        """
        mesh = self.feed.sharding.mesh

        def one_run(*args: Any) -> Any:
            *args_of_run, resident, inputs = args
            return function(*args_of_run, self.feed.loader.batch(resident, inputs))

        all_runs = jax.vmap(one_run, (*[0] * num_args, None, 0))
        resident_spec = jax.tree.map(lambda table: table.sharding.spec, self.feed.resident_shapes)
        in_specs = (*[BY_RUN] * num_args, resident_spec, BY_EXAMPLE)
        mapped = jax.shard_map(
            all_runs, mesh=mesh, in_specs=in_specs, out_specs=out_spec, check_vma=False
        )
        options = devices.compiler_options(self.fns.backend, mesh)
        return jax.jit(mapped, compiler_options=options, **jit_args)


def _shapes_of_one_example(feed: BatchFeed) -> Batch:
    """Returns the shapes of a batch of one, which is enough to initialise a network."""
    inputs = feed.input_shapes(feed.eval_size)
    inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[2:]), x.dtype), inputs)
    resident = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), feed.resident_shapes)
    return jax.eval_shape(feed.loader.batch, resident, inputs)


@dataclass(frozen=True)
class CompiledSteps:
    """The executables of a `MeshFns`, with their data loaded. It holds no state of any run.

    Attributes:
        mesh_fns: what was compiled.
        steps: one for each stage, or none if it only evaluates.
        infer: from `MeshFns.compile_infer`.
        resident: the dataset on the devices, or None if it streams.
        explain: the argument that `infer` was compiled with.
    """

    mesh_fns: MeshFns
    steps: Sequence[jax.stages.Compiled]
    infer: jax.stages.Compiled
    resident: Any
    explain: bool = False

    @property
    def fns(self) -> StepFns:
        """The functions of one run."""
        return self.mesh_fns.fns

    @property
    def feed(self) -> BatchFeed:
        """The source of the inputs."""
        return self.mesh_fns.feed

    @property
    def sharding(self) -> RunSharding:
        """The arrangement of the runs on the mesh."""
        return self.feed.sharding

    def limit_in_flight(self, results: Iterable[Result]) -> Iterator[Result]:
        """Yields the results of lazy device calls once they are ready, dispatching a few ahead.

        So the device never waits for the host. A long queue rides out the host's pauses but holds
        its inputs, so only an accelerator with resident data, whose inputs are indices, gets one.
        """
        has_small_inputs = self.fns.backend.platform != "cpu" and self.resident is not None
        max_in_flight = 24 if has_small_inputs else 2
        pending: deque[Result] = deque()
        for result in results:
            pending.append(result)
            if len(pending) > max_in_flight:
                yield jax.block_until_ready(pending.popleft())
        yield from map(jax.block_until_ready, pending)

    def measure_stats(self, rows: Sequence[np.ndarray]) -> list[dict[str, FeatureStats]]:
        """Returns each run's feature statistics, over a sample of its training `rows`."""
        if not self.mesh_fns.stats_shapes:
            return [{} for _ in rows]
        inputs = self.feed.evaluation_inputs(list(map(sample_of, rows)))
        calls = (self.mesh_fns.measure(self.resident, batch) for batch in inputs)
        batches = [self.sharding.unstack(moments) for moments in self.limit_in_flight(calls)]
        return [combine_moments([batch[index] for batch in batches]) for index in range(len(rows))]

    def infer_rows(
        self, params: Params, run_params: RunParams, rows: Sequence[np.ndarray]
    ) -> list[Inferred]:
        """Evaluates each run on its `rows`, each once. `params` and `run_params` are stacked."""
        inputs = self.feed.evaluation_inputs(rows)
        calls = (self.infer(params, run_params, self.resident, batch) for batch in inputs)
        batches = jax.device_get(list(self.limit_in_flight(calls)))
        joined = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *batches)

        def unpadded(index: int) -> Inferred:
            return jax.tree.map(lambda x: x[index, : len(rows[index])], joined)

        results = [unpadded(index) for index in range(len(rows))]
        scores = jax.tree.leaves([result["scores"] for result in results])
        if self.fns.backend.kernels and any(np.isnan(x).any() for x in scores):
            return replace(self, steps=[]).without_kernels().infer_rows(params, run_params, rows)
        return results

    def without_kernels(self) -> Self:
        """Compiles the same again on the plain formulas, for the same data on the devices.

        The LSTM's kernel gives NaN if it times out, so a NaN is believed only if this gives it too.
        """
        fns = replace(self.fns, backend=replace(self.fns.backend, kernels=False))
        loader = self.feed.loader
        feed = BatchFeed(fns, type(loader), loader.records, self.sharding)
        plain = MeshFns(fns, feed, self.mesh_fns.template)
        steps = plain.compile_steps() if self.steps else []
        return replace(self, mesh_fns=plain, steps=steps, infer=plain.compile_infer(self.explain))


class ResidentCache:
    """Keeps the data that was last put on the devices, for the next group of a sweep to reuse."""

    def __init__(self) -> None:
        self._key: tuple[Any, ...] = ()
        self._tables: Any = None

    def load(self, loader: Loader) -> Any:
        """Returns a loader's resident data. The devices never hold the old and the new at once."""
        key = (type(loader), loader.spec, loader.compute_dtype)
        if key == self._key and isinstance(loader, ResidentLoader):
            shapes = loader.resident_shapes()  # the mesh may have another shape
            self._tables = {
                name: jax.device_put(self._tables[name], shapes[name].sharding)
                for name in loader.collator.tables()
            }
            self._tables = loader.with_precomputed(self._tables)
        else:
            self._key, self._tables = (), None
            self._key, self._tables = key, loader.load_resident()
        return self._tables


def compile_training(
    fns: StepFns,
    dataset: Dataset,
    runs: int = 1,
    *,
    mesh: Mesh | None = None,
    max_group: int | None = None,
    cache: ResidentCache | None = None,
) -> CompiledSteps:
    """Compiles training and evaluation with the fastest placement that fits, and loads the data.

    Args:
        fns: the functions that all the runs share.
        dataset: what they train on.
        runs: how many there are.
        mesh: by default, all devices.
        max_group: lets the runs train in equal groups of at most this many, or fewer if memory
            requires. The result's `sharding.runs` is the size that was chosen.
        cache: data that is on the devices already.
    """
    mesh_fns, steps = choose_placement(fns, dataset, runs, mesh, max_group)
    resident = (cache or ResidentCache()).load(mesh_fns.feed.loader)
    return CompiledSteps(mesh_fns, steps, mesh_fns.compile_infer(), resident)


def choose_placement(
    fns: StepFns, dataset: Dataset, runs: int, mesh: Mesh | None, max_group: int | None
) -> tuple[MeshFns, list[jax.stages.Compiled]]:
    """Returns the first placement and group size whose compiled steps fit in a device's memory.

    Smaller groups are tried before a slower placement. A placement that the config names is used
    even if it does not seem to fit. The arguments are those of `compile_training`.
    """
    limit, is_automatic = devices.memory_limit(), fns.config.data.placement == "auto"
    min_size = 1 if max_group else runs
    names = placements(fns, mesh.size if mesh else jax.device_count())
    for name in names:
        max_size = max_group or runs
        while max_size >= min_size:
            size = math.ceil(runs / math.ceil(runs / max_size))
            mesh_fns = make_mesh_fns(fns, name, dataset, size, mesh)
            data_bytes = mesh_fns.feed.resident_bytes
            if is_automatic and data_bytes >= limit:
                break
            steps = mesh_fns.compile_steps()
            needed = step_bytes(steps)
            if needed < limit or (not is_automatic and size == min_size):
                if name != names[0]:
                    verb = "Streaming" if name == "stream" else "Sharding the data"
                    log.info(f"{verb}: data and step exceed {limit / 1e9:.1f} GB on a device.")
                return mesh_fns, steps
            fraction = (limit - data_bytes) / max(needed - data_bytes, 1)
            max_size = min(max(int(size * fraction), 1), size - 1)
    raise UserError(
        f"A step needs {needed / 1e9:.1f} GB on each device, which has {limit / 1e9:.1f} GB to "
        f"give. {memory_hint(fns.config, needed / limit)}"
    )


def make_mesh_fns(
    fns: StepFns, placement: str, dataset: Dataset, runs: int = 1, mesh: Mesh | None = None
) -> MeshFns:
    """Returns `fns` mapped over so many `runs`, with the data at one of the `LOADERS`."""
    sharding = RunSharding(mesh or devices.make_mesh(runs), runs)
    no_rows = fns.config, fns.spec, dataset, np.arange(0)  # enough to give the arrays' shapes
    template = make_run_params(
        fns.config, 1, {}, fit_buffers(*no_rows), class_weights=fit_class_weights(*no_rows)
    )
    return MeshFns(fns, BatchFeed(fns, LOADERS[placement], dataset, sharding), template)


def placements(fns: StepFns, device_count: int) -> list[str]:
    """Returns the placements that the config and the dataset allow, the fastest first."""
    requested = fns.config.data.placement
    if fns.spec.schema.image_size:
        if requested not in ("auto", "stream"):
            raise UserError("Encoded frames are always streamed. Leave data.placement unset.")
        return ["stream"]
    if requested != "auto":
        return [requested]
    return [name for name in LOADERS if name != "sharded" or device_count > 1]


def step_bytes(steps: Sequence[jax.stages.Compiled]) -> int:
    """Returns the largest step's memory on a device: data, activations, the state and its copy."""
    analyses: list[Any] = [step.memory_analysis() for step in steps]
    return max(
        memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        for memory in analyses
    )


def memory_hint(config: Config, excess: float = 1.0) -> str:
    """Returns advice for a step that needs `excess` times the memory that there is."""
    train = config.train
    microbatches = max(int(train.accumulate * excess) + 1, 2 * train.accumulate)
    sizes = "train.batch_size, data.frames or the model's width."
    if model_class(config.model).couples_batch(config.model) or microbatches > train.batch_size:
        return f"Lower {sizes}"
    return f"Set train.accumulate={microbatches}, which keeps the results. Or lower {sizes}"
