"""The way between nodes and edges as small matrix products, for a CPU.

There XLA runs a loop ten times slower if it holds a concatenation, a pad or a sum over a middle
axis, and it fuses those into whatever reads them. A product is fast, and is never fused.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxsocial.graph.band import shift


class End(NamedTuple):
    """Which node is at one end of each edge in a frame's rectangle of people by columns."""

    people: int
    nodes: int
    of_column: tuple[int, ...]  # -1: the row's person

    def incidence(self) -> Float[np.ndarray, "people columns nodes"]:
        """Returns a one for each edge's node."""
        column = np.array(self.of_column)
        node = np.where(column < 0, np.arange(self.people)[:, None], column)
        return np.eye(self.nodes, dtype=np.float32)[node]


def spread(end: End, x: Float[Array, "frames nodes width"]) -> Float[Array, "frames _ _ width"]:
    """Returns the value of each edge's node."""
    incidence = end.incidence()
    return _apply(incidence.reshape(-1, end.nodes), x).reshape(len(x), *incidence.shape[:2], -1)


def collect(
    end: End, edges: Float[Array, "frames _ _ width"]
) -> Float[Array, "frames nodes width"]:
    """Returns the sum of each node's edges. It is the transpose of `spread`."""
    return _apply(end.incidence().reshape(-1, end.nodes).T, lax.collapse(edges, 1, 3))


def _broadcast(end: End, x: Array) -> Array:
    """Equals `spread`, but stores only a row of the result. The rest is fused into its readers."""
    columns = _apply(end.incidence()[0], x)
    is_row = (np.array(end.of_column) < 0)[:, None]
    return jnp.where(is_row, x[:, : end.people, None], columns[:, None])


# The same two with custom gradients, which never store a plain copy of the nodes for each edge.
fused_spread = jax.custom_vjp(_broadcast, nondiff_argnums=(0,))
fused_spread.defvjp(lambda end, x: (_broadcast(end, x), None), lambda end, _, d: (collect(end, d),))
fused_collect = jax.custom_vjp(collect, nondiff_argnums=(0,))
fused_collect.defvjp(
    lambda end, x: (collect(end, x), None), lambda end, _, d: (_broadcast(end, d),)
)


def near_nodes(x: Array, people: int, gaps: tuple[int, ...]) -> Array:
    """Returns each frame's slots, and then the people of the frames that are `gaps` later."""
    return jnp.concatenate([x, *(shift(x[:, :people], gap, 0) for gap in gaps)], axis=1)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def fused_near_nodes(x: Array, people: int, gaps: tuple[int, ...]) -> Array:
    """Equals `near_nodes`, with a backward pass that has no pads."""
    return near_nodes(x, people, gaps)


def _near_nodes_backward(people: int, gaps: tuple[int, ...], _: None, d: Array) -> tuple[Array]:
    slots = d.shape[1] - people * len(gaps)
    within, *nearby = jnp.split(d, [slots + people * n for n in range(len(gaps))], axis=1)
    returned = [shift(part, -gap, 0) for part, gap in zip(nearby, gaps, strict=True)]
    slot = np.concatenate([np.arange(slots), *[np.arange(people)] * len(gaps)])
    parts = lax.collapse(jnp.concatenate([within, *returned], axis=1), 2)
    return (_apply(np.eye(slots, dtype=np.float32)[slot].T, parts).reshape(within.shape),)


fused_near_nodes.defvjp(lambda *args: (near_nodes(*args), None), _near_nodes_backward)


def _apply(matrix: np.ndarray, x: Array) -> Array:
    return jnp.broadcast_to(matrix, (len(x), *matrix.shape)) @ x
