"""A random clip on the person-object graph, and plain loops for what operators are told of it."""

from typing import NamedTuple

import numpy as np

PEOPLE, SLOTS = 2, 4


class Clip(NamedTuple):
    x: np.ndarray
    band: np.ndarray  # weighted, and with edges to empty slots
    mask: np.ndarray
    boxes: np.ndarray
    track: np.ndarray


def random_clip(frames, width=4, reach=1, seed=0):
    rng, shape = np.random.default_rng(seed), (frames, SLOTS)
    is_person = np.arange(SLOTS) < PEOPLE
    can_exist = np.zeros((SLOTS, 2 * reach + 1, SLOTS), bool)
    can_exist[:PEOPLE, :, :PEOPLE] = True
    can_exist[:, reach] = is_person[:, None] | is_person | np.eye(SLOTS, dtype=bool)
    weights = rng.uniform(0.5, 2, (frames, *can_exist.shape))
    band = weights * can_exist * (rng.random(weights.shape) < 0.85)
    corner = rng.uniform(0, 60, (*shape, 2))
    boxes = np.concatenate([corner, corner + rng.uniform(20, 60, corner.shape)], -1)
    track = rng.permuted(np.broadcast_to(np.arange(SLOTS) - 1, shape), axis=-1)
    x, mask = rng.normal(size=(*shape, width)), rng.random(shape) < 0.85
    return Clip(x.astype("f4"), band.astype("f4"), mask, boxes.astype("f4"), track.astype("i4"))


def attrs_of(clip):
    centres, velocity = (
        (clip.boxes[..., :2] + clip.boxes[..., 2:]) / 2,
        np.zeros((*clip.mask.shape, 2)),
    )
    for t, i in np.argwhere(clip.mask & (clip.track >= 0)):
        same = np.argwhere(clip.mask & (clip.track == clip.track[t, i]))
        steps = [(centres[s, j] - centres[t, i]) / (s - t) for s, j in same if abs(s - t) == 1]
        velocity[t, i] = np.mean(steps, 0) if steps else 0
    frame, slot = np.indices(clip.mask.shape, dtype="i4")
    attrs = {"kind": np.int32(slot >= PEOPLE), "frame": frame, "track": clip.track}
    return attrs | {"box": clip.boxes, "velocity": velocity.astype("f4")}


def edge_features_of(attrs, adjacency):
    """Returns `[nodes, nodes, features]`, from the table in docs/operators.md."""
    nodes = {name: x.reshape(len(adjacency), *x.shape[2:]) for name, x in attrs.items()}
    features = np.zeros((*adjacency.shape, 14))
    for i, j in np.argwhere(adjacency):
        a, b = np.float64(nodes["box"][[i, j]])
        sides_a, sides_b = a[2:] - a[:2], b[2:] - b[:2]
        unit = (sides_a[1] + sides_b[1]) / 2
        offset = (b[:2] + b[2:] - a[:2] - a[2:]) / 2 / unit
        distance = np.sqrt(offset @ offset + 1e-6)
        shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
        velocity = 10 * (nodes["velocity"][j] - nodes["velocity"][i]) / unit
        features[i, j] = [
            *np.arcsinh([*offset, distance]),
            *np.log((sides_b + unit / 100) / (sides_a + unit / 100)),
            shared / (sides_a.prod() + sides_b.prod() - shared),
            *np.arcsinh([*velocity, -velocity @ offset / distance]),
            np.arcsinh(nodes["frame"][j] - nodes["frame"][i]),
            nodes["track"][i] == nodes["track"][j] >= 0,
            *nodes["kind"][[i, j]],
            adjacency[i, j],
        ]
    return features
