"""A grid's members on a mesh of runs by data: their trees, and the plans that feed them."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsocial.data.loading.base import Inputs, Loader
from jaxsocial.data.loading.sampler import BatchIndices, evaluation_plan, training_plans
from jaxsocial.runtime.devices import DATA, RUNS
from jaxsocial.training.constants import cumulative_weights
from jaxsocial.training.step import Task

EXAMPLES_PLANNED = 32_768  # at a time: few enough that the device's queue outlasts the planning
EVERYWHERE, BY_RUN, BY_EXAMPLE = PartitionSpec(), PartitionSpec(RUNS), PartitionSpec(RUNS, DATA)


class Members:
    """Members and batches are padded to fill the mesh. Padded examples weigh nothing.

    On several hosts, all must call the same methods in the same order, from one thread.
    """

    def __init__(
        self, task: Task, loader: type[Loader], records: Any, members: int, mesh: Mesh
    ) -> None:
        self.task, self.members, self.mesh = task, members, mesh
        config, precomputed = task.config, task.network().precompute
        self.loader = loader(records, task.spec, config.data, task.backend.dtype, precomputed, mesh)
        self._rows = _round_up(members, mesh.shape[RUNS])
        self._batch = _round_up(config.train.batch_size, mesh.shape[DATA] * config.train.accumulate)
        self._inferred = self._batch // config.train.accumulate  # examples at a time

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
            own = jax.tree.map(
                lambda x: x if x.is_fully_addressable else x.addressable_data(0), tree
            )
            return partial(self.unstack, jax.device_put(own, may_alias=False))
        return self.unstack(tree).copy

    def training_inputs(
        self, rows: Sequence[np.ndarray], seeds: Sequence[int], starts: Sequence[int], count: int
    ) -> Inputs:
        """Inputs for `count` steps, from each member's own start."""
        size = self.task.config.train.batch_size
        length = math.ceil(EXAMPLES_PLANNED / (size * len(rows)))
        records: Any = self.loader.records
        weights: Any = [
            cumulative_weights(self.task.config, self.task.spec, records, own) for own in rows
        ]
        weights = None if weights[0] is None else weights

        @lru_cache(maxsize=2)
        def block(number: int) -> BatchIndices:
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

    def _is_at_hand(self, tree: Any) -> bool:
        return all(x.is_fully_addressable or x.is_fully_replicated for x in jax.tree.leaves(tree))

    @cached_property
    def _member(self) -> Callable[[Any, int], Any]:
        def member(tree: Any, m: jax.Array) -> Any:
            return jax.tree.map(lambda x: x[m], tree)

        return jax.jit(member, out_shardings=NamedSharding(self.mesh, EVERYWHERE))

    def _join(self, plans: Sequence[BatchIndices], size: int) -> BatchIndices:
        """Members' `[steps, batch]` plans as one `[steps, members, size]`, padded for the mesh."""
        example, seed = (np.stack(part, axis=1) for part in zip(*plans, strict=True))
        padding = [(0, 0), (0, self._rows - len(plans)), (0, size - example.shape[2])]
        return BatchIndices(np.pad(example, padding, constant_values=-1), np.pad(seed, padding))

    def _empty_plan(self, size: int) -> BatchIndices:
        return _row(self._join([evaluation_plan(np.arange(0), 1, size)], size), 0)


class _Lazy(Sequence[BatchIndices]):
    def __init__(self, count: int, item: Callable[[int], BatchIndices]) -> None:
        self._count, self._item = count, item

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._item(range(self._count)[index])


def _row(plan: BatchIndices, index: int) -> BatchIndices:
    return BatchIndices(plan.example[index], plan.seed[index])


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
