"""The shapes that operators take, and what several of them do with edges."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Features = Float[Array, "nodes width"]
Edges = Float[Array, "nodes nodes"]  # [i, j] weighs the message to i from j
Mask = Bool[Array, " nodes"]


def without_loops(adjacency: Edges) -> Edges:
    return jnp.where(jnp.eye(len(adjacency), dtype=bool), 0, adjacency)


def split_heads(x: Features, heads: int) -> Float[Array, "heads nodes part"]:
    if x.shape[-1] % heads:
        raise ValueError(f"heads={heads} must divide the width, {x.shape[-1]}.")
    return x.reshape(len(x), heads, -1).swapaxes(0, 1)


def attend(
    scores: Float[Array, "heads nodes nodes"],
    values: Float[Array, "heads nodes part"],
    adjacency: Edges,
) -> Features:
    """Each head's softmax over a node's edges, side by side. Zero for a node without edges."""
    linked = adjacency != 0
    weights = jax.nn.softmax(jnp.where(linked, scores.astype(jnp.float32), -1e30)) * linked
    return (weights.astype(values.dtype) @ values).swapaxes(0, 1).reshape(len(adjacency), -1)
