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


def cosine_distances(features: Float[Array, "*batch frames people width"], reach: int) -> Distances:
    """1 - cos between people of nearby frames, in float32. A zero vector is at distance 1.

    `[t, r, i, j]` is between person i of frame t and person j of frame t + r + 1.

    >>> features = jnp.array([[[1.0, 0.0]], [[2.0, 0.0]], [[-1.0, 0.0]]])
    >>> cosine_distances(features, reach=1)[:2].ravel().tolist()
    [0.0, 2.0]
    """
    norms = jnp.sqrt(jnp.square(features.astype(jnp.float32)).sum(-1))
    distances = []
    for gap in range(1, reach + 1):
        products = jnp.einsum(
            "...id,...jd->...ij",
            features,
            shift(features, gap, axis=-3),
            preferred_element_type=jnp.float32,
            precision="highest",
        )
        scale = norms[..., :, None] * shift(norms, gap, axis=-2)[..., None, :]
        distances.append(1 - products / jnp.where(scale > 0, scale, 1))
    return jnp.stack(distances, axis=-3)


def same_track(track: Int[Array, "*batch frames people"], reach: int) -> Links:
    """Which people of nearby frames share a track. A negative id matches nothing."""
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
    """Equation 1 links people at a distance of `tau` or more: `different` people.

    `same` links those below `tau`, `both` links all, and `track` those who share a track.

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
    """Self-loops, person-person and person-object edges in a frame, and `links` both ways.

    One frame with a person and two objects, and the band's block for that frame itself:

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
    """The graph in which no node hears another."""
    return (mask[..., None] & np.eye(mask.shape[-1], dtype=bool))[..., None, :].astype(jnp.float32)
