"""The base class of operators on edges, and the arguments that operators take."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsocial.graph.edge_features import track_velocity

Features = Float[Array, "nodes width"]
Edges = Float[Array, "nodes nodes"]  # [i, j] weighs the message to i from j
Mask = Bool[Array, " nodes"]
Nodes = Float[Array, "frames slots width"]

# What an operator or a builder may ask to know about each node, by naming it as an argument.
NODE_ATTRS = ("kind", "frame", "box", "track", "velocity")
NodeAttrs = dict[str, Array]


class MessagePassing(nn.Module):
    """An operator that says what happens on one edge, and costs as much as there can be edges.

    A subclass defines `__call__(self, x, graph)`, which may also take `train` and any of
    `NODE_ATTRS`. `x` is `[..., nodes, width]`, `graph` is a `jaxsocial.graph.Graph`, and the result
    has the shape of `x`.
    """


def node_attrs(
    boxes: Float[Array, "*batch frames slots 4"],
    track: Int[Array, "*batch frames slots"],
    mask: Bool[Array, "*batch frames slots"],
    people: int,
) -> NodeAttrs:
    """Returns each of `NODE_ATTRS` for clips whose first `people` slots hold people.

    `kind` is 0 for a person and 1 for an object, and `frame` counts from the clip's start.
    """
    frames, slots = track.shape[-2:]
    kind = jnp.broadcast_to((jnp.arange(slots) >= people).astype(jnp.int32), track.shape)
    frame = jnp.broadcast_to(jnp.arange(frames)[:, None], track.shape)
    boxes = jnp.where(mask[..., None], boxes, 0)
    velocity = track_velocity(boxes, track, mask)
    return {"kind": kind, "frame": frame, "box": boxes, "track": track, "velocity": velocity}


def blank_attrs(*shape: int) -> NodeAttrs:
    """Returns attributes of zeros for nodes laid out in `shape`."""
    zeros = {name: jnp.zeros(shape, jnp.int32) for name in NODE_ATTRS}
    return zeros | {"box": jnp.zeros((*shape, 4)), "velocity": jnp.zeros((*shape, 2))}


def split_heads(x: Float[Array, "*batch width"], heads: int) -> Float[Array, "*batch heads part"]:
    """Divides the width among attention heads."""
    if x.shape[-1] % heads:
        raise ValueError(f"heads={heads} must divide the width, {x.shape[-1]}.")
    return x.reshape(*x.shape[:-1], heads, -1)
