"""What an operator or a builder may ask to know about each node."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

FACTS = ("kind", "frame", "box", "track")
Facts = dict[str, Array]


def node_facts(
    boxes: Float[Array, "*batch frames slots 4"],
    track: Int[Array, "*batch frames slots"],
    people: int,
) -> Facts:
    """`kind` is 0 for a person and 1 for an object, and `frame` counts from the clip's start."""
    frames, slots = track.shape[-2:]
    kind = jnp.broadcast_to((jnp.arange(slots) >= people).astype(jnp.int32), track.shape)
    frame = jnp.broadcast_to(jnp.arange(frames)[:, None], track.shape)
    return {"kind": kind, "frame": frame, "box": boxes, "track": track}


def blank_facts(*shape: int) -> Facts:
    return {name: jnp.zeros(shape, jnp.int32) for name in FACTS} | {"box": jnp.zeros((*shape, 4))}
