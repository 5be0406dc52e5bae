"""The arguments that operators take, and the steps that several of them share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Features = Float[Array, "nodes width"]
Edges = Float[Array, "nodes nodes"]  # [i, j] weighs the message to i from j
Mask = Bool[Array, " nodes"]

# What an operator or a builder may ask to know about each node, by naming it as an argument.
NODE_ATTRS = ("kind", "frame", "box", "track")
NodeAttrs = dict[str, Array]


def node_facts(
    boxes: Float[Array, "*batch frames slots 4"],
    track: Int[Array, "*batch frames slots"],
    people: int,
) -> NodeAttrs:
    """Returns each of `NODE_ATTRS` for clips whose first `people` slots hold people.

    `kind` is 0 for a person and 1 for an object, and `frame` counts from the clip's start.
    """
    frames, slots = track.shape[-2:]
    kind = jnp.broadcast_to((jnp.arange(slots) >= people).astype(jnp.int32), track.shape)
    frame = jnp.broadcast_to(jnp.arange(frames)[:, None], track.shape)
    return {"kind": kind, "frame": frame, "box": boxes, "track": track}


def blank_attrs(*shape: int) -> NodeAttrs:
    """Returns attributes of zeros for nodes laid out in `shape`."""
    zeros = {name: jnp.zeros(shape, jnp.int32) for name in NODE_ATTRS}
    return zeros | {"box": jnp.zeros((*shape, 4))}


def without_loops(adjacency: Edges) -> Edges:
    """Returns the adjacency with a diagonal of zeros."""
    return jnp.where(jnp.eye(len(adjacency), dtype=bool), 0, adjacency)


def split_heads(x: Features, heads: int) -> Float[Array, "heads nodes head_width"]:
    """Divides the width among attention heads."""
    if x.shape[-1] % heads:
        raise ValueError(f"heads={heads} must divide the width, {x.shape[-1]}.")
    return x.reshape(len(x), heads, -1).swapaxes(0, 1)


def attend(
    scores: Float[Array, "heads nodes nodes"],
    values: Float[Array, "heads nodes head_width"],
    adjacency: Edges,
) -> Features:
    """Weighs `values` by each head's softmax over a node's edges, and concatenates the heads.

    A node without edges gets zeros.
    """
    linked = adjacency != 0
    weights = jax.nn.softmax(jnp.where(linked, scores.astype(jnp.float32), -1e30)) * linked
    return (weights.astype(values.dtype) @ values).swapaxes(0, 1).reshape(len(adjacency), -1)
