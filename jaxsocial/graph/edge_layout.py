"""Arrays with a value for each edge that can exist, and the way between them and the nodes.

In the person-object graph, every edge but an object's self-loop has a person at one end. So a
frame's edges fit in a rectangle with a row for each person, and three blocks of columns:

    columns   receiver           sender
    near      the row's person   each slot of the frame, then the people of each nearby frame
    objects   each object        the row's person
    objects   each object        itself (only in the first row)

Either end's values then reach the edges by broadcasting along rows or columns, and return by sums.
With 3 people, 5 objects and a reach of 1, that is 72 entries a frame where the band has 192. Any
other band is the case in which all slots count as people, and a dense adjacency is one large frame.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Shaped

from jaxsocial.core.backend import PORTABLE, Backend
from jaxsocial.graph import edge_products
from jaxsocial.graph.edge_products import End

Nodes = Shaped[Array, "frames slots *features"]
Edges = Shaped[Array, "frames people columns *features"]
MAX_NEAR = 128  # on a CPU; with more senders, `edge_products` would cost more than it saves


@dataclass(frozen=True)
class EdgeLayout:
    """The rectangle of edges for frames of `slots`, of which the first `people` hold people."""

    slots: int
    people: int
    reach: int
    backend: Backend = PORTABLE

    @property
    def objects(self) -> int:
        """The number of slots that are linked only to their frame's people and to themselves."""
        return self.slots - self.people

    @property
    def near(self) -> int:
        """The number of nodes that can send to a person."""
        return self.slots + 2 * self.reach * self.people

    @property
    def columns(self) -> int:
        """The number of edges in a person's row."""
        return self.near + 2 * self.objects

    def from_band(self, band: Shaped[Array, "frames slots offsets slots *features"]) -> Edges:
        """Returns the band's values on the edges, and zeros where the rectangle has none."""
        nearby = [band[:, :, self.reach + gap, : self.people] for gap in self._gaps]
        return self.from_matrix(jnp.concatenate([band[:, :, self.reach], *nearby], axis=2))

    def from_matrix(self, matrix: Shaped[Array, "frames slots near *features"]) -> Edges:
        """Returns the edges' values in each frame's matrix of receivers by `near_nodes`."""
        to_people, to_objects = jnp.split(matrix, [self.people], axis=1)
        loops = jnp.where(self._loops(matrix), to_objects[:, :, self.people : self.slots], 0)
        loops = _pad(loops.sum(1, keepdims=True), 1, 0, self.people - 1)
        return jnp.concatenate(
            [to_people, to_objects[:, :, : self.people].swapaxes(1, 2), loops], 2
        )

    def to_matrix(self, edges: Edges) -> Shaped[Array, "frames slots near *features"]:
        """Undoes `from_matrix`, with zeros where no edge can exist."""
        to_people, to_objects, loops = jnp.split(edges, [self.near, self.near + self.objects], 2)
        loops = jnp.where(self._loops(edges), loops[:, :1], 0)
        to_objects = jnp.concatenate([to_objects.swapaxes(1, 2), loops], axis=2)
        return jnp.concatenate([to_people, _pad(to_objects, 2, 0, self.near - self.slots)], axis=1)

    def near_nodes(self, x: Nodes) -> Shaped[Array, "frames near *features"]:
        """Returns the values of each frame's slots, and then of the people in nearby frames."""
        if self._uses_products(x) and self.backend.custom_gradients and self.reach:
            return edge_products.fused_near_nodes(x, self.people, self._gaps)
        return edge_products.near_nodes(x, self.people, self._gaps)

    def receivers(self, x: Nodes) -> Edges:
        """Returns the value of each edge's receiver."""
        if self._uses_products(x):
            return self._spread(self._receiver, x)
        objects = x[:, self.people :]
        columns = _pad(jnp.concatenate([objects, objects], axis=1), 1, self.near, 0)
        return _broadcast(self._receiver, x, columns)

    def senders(self, x: Nodes) -> Edges:
        """Returns the value of each edge's sender."""
        if self._uses_products(x):
            return self._spread(self._sender, self.near_nodes(x))
        objects = _pad(x[:, self.people :], 1, self.objects, 0)
        return _broadcast(self._sender, x, jnp.concatenate([self.near_nodes(x), objects], axis=1))

    def sum(self, edges: Float[Array, "frames people columns *features"]) -> Nodes:
        """Returns the sum of each receiver's edges."""
        if not self._uses_products(edges):
            return self._reduce(jnp.sum, jnp.add, edges.astype(jnp.float32)).astype(edges.dtype)
        is_fused = self.backend.custom_gradients
        collect = edge_products.fused_collect if is_fused else edge_products.collect
        sums = collect(self._receiver, lax.collapse(edges, 3))
        return sums.reshape(len(edges), self.slots, *edges.shape[3:])

    def max(self, edges: Float[Array, "frames people columns *features"]) -> Nodes:
        """Returns the maximum of each receiver's edges."""

        def unrolled(x: Array, axis: int) -> Array:  # which a CPU runs several times faster
            return reduce(jnp.maximum, jnp.unstack(x, axis=axis))

        return self._reduce(unrolled if self._uses_products(edges) else jnp.max, jnp.maximum, edges)

    @property
    def _gaps(self) -> tuple[int, ...]:
        return tuple(gap for gap in range(-self.reach, self.reach + 1) if gap)

    @property
    def _receiver(self) -> End:
        objects = range(self.people, self.slots)
        return End(self.people, self.slots, (*[-1] * self.near, *objects, *objects))

    @property
    def _sender(self) -> End:
        objects = range(self.people, self.slots)
        return End(self.people, self.near, (*range(self.near), *[-1] * self.objects, *objects))

    def _loops(self, edges: Array) -> np.ndarray:
        """Returns the diagonal of objects by objects, in a shape that broadcasts to `edges`."""
        return np.expand_dims(np.eye(self.objects, dtype=bool), tuple(range(2, edges.ndim - 1)))

    def _uses_products(self, x: Array) -> bool:
        return self.backend.platform == "cpu" and x.dtype == jnp.float32 and self.near <= MAX_NEAR

    def _spread(self, end: End, x: Array) -> Edges:
        is_fused = self.backend.custom_gradients
        spread = edge_products.fused_spread if is_fused else edge_products.spread
        edges = spread(end, lax.collapse(x, 2))
        return edges.reshape(*edges.shape[:3], *x.shape[2:])

    def _reduce(
        self, along_axis: Callable[..., Array], of_two: Callable[..., Array], edges: Edges
    ) -> Nodes:
        to_people, others = jnp.split(edges, [self.near], axis=2)
        to_objects, loops = jnp.split(along_axis(others, 1), 2, axis=1)
        return jnp.concatenate([along_axis(to_people, 2), of_two(to_objects, loops)], axis=1)


def _broadcast(end: End, x: Nodes, columns: Shaped[Array, "frames columns *features"]) -> Edges:
    """Gives each edge its row's person or its column's value, whichever is at that `end`."""
    is_row = np.expand_dims(np.array(end.of_column) < 0, tuple(range(1, x.ndim - 1)))
    return jnp.where(is_row, x[:, : end.people, None], columns[:, None])


def _pad(x: Array, axis: int, before: int, after: int) -> Array:
    return jnp.pad(x, [(before, after) if other == axis else (0, 0) for other in range(x.ndim)])
