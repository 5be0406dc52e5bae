"""Puts a group's runs, and the inputs of their steps, on a mesh of runs by data.

On several hosts, all must call the same methods in the same order, from one thread.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsocial.data.loading.loaders import Inputs, Loader
from jaxsocial.data.loading.sampler import BatchIndices, evaluation_plan, training_plans
from jaxsocial.data.records import Records
from jaxsocial.runtime.devices import DATA, RUNS
from jaxsocial.training.constants import cumulative_weights
from jaxsocial.training.step import StepFns

EXAMPLES_DRAWN = 32_768  # at a time: few enough that the device's queue outlasts the drawing
REPLICATED, BY_RUN, BY_EXAMPLE = PartitionSpec(), PartitionSpec(RUNS), PartitionSpec(RUNS, DATA)


class RunSharding:
    """Converts between a tree for each run, on the host, and one stacked tree on the mesh.

    Attributes:
        mesh: the devices, as runs by data.
        runs: how many runs a group may have.
        padded_runs: the length of the stacked axis. Copies of the last run fill it.
    """

    def __init__(self, mesh: Mesh, runs: int) -> None:
        self.mesh, self.runs = mesh, runs
        self.padded_runs = _round_up(runs, mesh.shape[RUNS])
        self._take_run = jax.jit(_take, out_shardings=self.named(REPLICATED))

    def named(self, spec: PartitionSpec) -> NamedSharding:
        """Returns `spec` as a sharding on this mesh."""
        return NamedSharding(self.mesh, spec)

    def readable(self, spec: PartitionSpec) -> NamedSharding:
        """Returns the sharding for a small result that every host must be able to read."""
        return self.named(REPLICATED if self.mesh.is_multi_process else spec)

    def shapes(self, tree: Any, spec: PartitionSpec) -> Any:
        """Returns the shapes and types of a stacked tree with this sharding, to compile for."""
        placed = partial(jax.ShapeDtypeStruct, sharding=self.named(spec))
        return jax.tree.map(lambda x: placed(x.shape, jnp.result_type(x.dtype)), tree)

    def stack(self, trees: Sequence[Any]) -> Any:
        """Returns the runs' trees as one tree on the mesh. Each host builds only its part."""
        padded = [*trees, *[trees[-1]] * (self.padded_runs - len(trees))]

        def stack_leaves(*leaves: Any) -> jax.Array:
            def shard(index: Any) -> np.ndarray:
                return np.stack(leaves[index[0]])

            shape = (len(leaves), *np.shape(leaves[0]))
            return jax.make_array_from_callback(shape, self.named(BY_RUN), shard)

        return jax.tree.map(stack_leaves, *padded)

    def unstack(self, tree: Any) -> list[Any]:
        """Returns a tree of NumPy arrays for each of the `runs`, on every host."""
        if not _is_local(tree):  # one by one: no device has room for all runs
            return [jax.device_get(self._take_run(tree, index)) for index in range(self.runs)]
        tree = jax.device_get(tree)
        return [jax.tree.map(np.asarray, _take(tree, index)) for index in range(self.runs)]

    def unstack_later(self, tree: Any) -> Callable[[], list[Any]]:
        """Copies the tree, and returns a function by which another thread can unstack the copy."""
        if not _is_local(tree):  # all hosts must take part, so it cannot wait
            return self.unstack(tree).copy
        local = jax.tree.map(lambda x: x if x.is_fully_addressable else x.addressable_data(0), tree)
        return partial(self.unstack, jax.device_put(local, may_alias=False))


class BatchFeed:
    """Draws each run's examples, and has a loader turn them into inputs `[runs, batch, ...]`.

    A batch is padded to divide among the devices, with examples that have no weight.

    Attributes:
        loader: reads the records, and makes a batch of its inputs inside the step.
        sharding: the mesh and the number of runs.
        train_size: the examples in a padded training batch.
        eval_size: the examples that are evaluated at a time, which is one microbatch.
        resident_shapes: the shapes of the data that stays on the devices, or None if it streams.
    """

    def __init__(
        self, fns: StepFns, loader: type[Loader], records: Records, sharding: RunSharding
    ) -> None:
        config, mesh, precompute = fns.config, sharding.mesh, fns.network().precompute
        self._config, self.sharding = config, sharding
        self.loader = loader(records, fns.spec, config.data, fns.backend.dtype, precompute, mesh)
        microbatches = config.train.accumulate
        self.train_size = _round_up(config.train.batch_size, mesh.shape[DATA] * microbatches)
        self.eval_size = self.train_size // microbatches
        self.resident_shapes = self.loader.resident_shapes()

    @property
    def resident_bytes(self) -> int:
        """The memory of the resident data on each device."""
        tables = jax.tree.leaves(self.resident_shapes)
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in tables)

    def input_shapes(self, size: int) -> Any:
        """Returns the shapes of one call's inputs, for batches of `size` examples."""
        empty = self._join([evaluation_plan(np.arange(0), 1, size)], size)
        return self.sharding.shapes(self.loader.input_shapes(_at_step(empty, 0)), BY_EXAMPLE)

    def training_inputs(
        self, rows: Sequence[np.ndarray], seeds: Sequence[int], starts: Sequence[int], count: int
    ) -> Inputs:
        """Returns the inputs of `count` steps, given each run's training rows, seed and step."""
        size = self._config.train.batch_size
        block_steps = math.ceil(EXAMPLES_DRAWN / (size * len(rows)))
        dataset: Any = self.loader.records
        weights: Any = [
            cumulative_weights(self._config, self.loader.spec, dataset, of_run) for of_run in rows
        ]
        weights = None if weights[0] is None else weights

        @lru_cache(maxsize=2)
        def block(number: int) -> BatchIndices:
            steps = np.arange(number * block_steps, min((number + 1) * block_steps, count))
            drawn = training_plans(rows, seeds, np.add.outer(starts, steps), size, weights)
            return self._join(drawn, self.train_size)

        return self._inputs(count, lambda n: _at_step(block(n // block_steps), n % block_steps))

    def evaluation_inputs(self, rows: Sequence[np.ndarray]) -> Inputs:
        """Returns inputs that hold each of a run's `rows` once, in order."""
        size = self.eval_size
        count = math.ceil(max(map(len, rows)) / size)
        indices = self._join([evaluation_plan(of_run, count, size) for of_run in rows], size)
        return self._inputs(count, partial(_at_step, indices))

    def _inputs(self, count: int, indices_at: Callable[[int], BatchIndices]) -> Inputs:
        return self.loader.inputs(_LazySequence(count, indices_at), self.sharding.named(BY_EXAMPLE))

    def _join(self, by_run: Sequence[BatchIndices], size: int) -> BatchIndices:
        """Joins each run's `[steps, batch]` indices into `[steps, padded_runs, size]`."""
        example, seed = (np.stack(part, axis=1) for part in zip(*by_run, strict=True))
        missing_runs = self.sharding.padded_runs - len(by_run)
        padding = [(0, 0), (0, missing_runs), (0, size - example.shape[2])]
        return BatchIndices(np.pad(example, padding, constant_values=-1), np.pad(seed, padding))


class _LazySequence(Sequence[BatchIndices]):
    def __init__(self, count: int, item: Callable[[int], BatchIndices]) -> None:
        self._count, self._item = count, item

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._item(range(self._count)[index])


def _is_local(tree: Any) -> bool:
    """Returns whether this host can read the whole tree without the others."""
    return all(x.is_fully_addressable or x.is_fully_replicated for x in jax.tree.leaves(tree))


def _take(tree: Any, index: int | jax.Array) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def _at_step(indices: BatchIndices, step: int) -> BatchIndices:
    return BatchIndices(indices.example[step], indices.seed[step])


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
