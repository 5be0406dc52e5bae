"""The person-object graph of MSGRM. The first `people` slots of each frame hold people."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsocial.graph.band import Band, SlotMask, mask_band, shift

LinkRule = Literal["different", "same", "both", "track"]
# [t, r, i, j] relates person i of frame t to person j of frame t + r + 1.
Distances = Float[Array, "*batch frames reach people people"]
Links = Bool[Array, "*batch frames reach people people"]


def same_track(track: Int[Array, "*batch frames people"], reach: int) -> Links:
    """Returns which people of nearby frames share a track. A negative id matches nothing."""
    ids = jnp.maximum(track + 1, 0)
    later = jnp.stack([shift(ids, gap, axis=-2) for gap in range(1, reach + 1)], axis=-2)
    ids = ids[..., None, :, None]
    return (ids == later[..., None, :]) & (ids > 0)


def link_people(
    distances: Distances,
    track: Int[Array, "*batch frames people"],
    *,
    rule: LinkRule,
    tau: float | Array,
) -> Links:
    """Returns which people of nearby frames are linked.

    The rule "different" is the paper's equation 1, and links people at a distance of `tau` or more.
    "same" links those below `tau`, "both" links all, and "track" links those who share a track.

    >>> distances, track = jnp.array([0.0, 2.0]).reshape(2, 1, 1, 1), jnp.zeros((2, 1), int)
    >>> link_people(distances, track, rule="different", tau=0.2).ravel().tolist()
    [False, True]
    """
    if rule == "track":
        return same_track(track, distances.shape[-3])
    if rule == "both":
        return jnp.ones(distances.shape, bool)
    return distances >= tau if rule == "different" else distances < tau


def person_object_graph(links: Links, mask: SlotMask) -> Band:
    """Returns the band of MSGRM's graph, with `links` between frames in both directions.

    Within a frame it has self-loops, and person-person and person-object edges. Here is one frame
    with a person and two objects:

    >>> band = person_object_graph(jnp.zeros((1, 1, 1, 1), bool), jnp.ones((1, 3), bool))
    >>> band[0, :, 1].tolist()
    [[1.0, 1.0, 1.0], [1.0, 1.0, 0.0], [1.0, 0.0, 1.0]]
    """
    reach, people, slots = links.shape[-3], links.shape[-1], mask.shape[-1]
    is_person = np.arange(slots) < people
    within = is_person[:, None] | is_person[None, :] | np.eye(slots, dtype=bool)
    links = jnp.pad(links, [(0, 0)] * (links.ndim - 2) + [(0, slots - people)] * 2)
    ahead = [links[..., gap, :, :] for gap in range(reach)]
    behind = [shift(block, -gap, axis=-3).mT for gap, block in enumerate(ahead, start=1)]
    blocks = [*behind[::-1], jnp.broadcast_to(within, (*mask.shape, slots)), *ahead]
    return mask_band(jnp.stack(blocks, axis=-2).astype(jnp.float32), mask)


def self_loops(mask: SlotMask) -> Band:
    """Returns the band that links each node to itself alone."""
    return (mask[..., None] & np.eye(mask.shape[-1], dtype=bool))[..., None, :].astype(jnp.float32)
