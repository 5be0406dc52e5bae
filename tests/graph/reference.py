"""The paper's graph maths as plain float64 loops, which share no code with the library."""

import itertools

import jax
import numpy as np


def dense_of(band):
    frames, slots, offsets, _ = band.shape
    dense = np.zeros((frames, slots, frames, slots))
    for t, offset in itertools.product(range(frames), range(offsets)):
        if 0 <= (sender := t + offset - offsets // 2) < frames:
            dense[t, :, sender] = band[t, :, offset]
    return dense.reshape(frames * slots, -1)


def cosine_distance(a, b):
    scale = np.linalg.norm(a) * np.linalg.norm(b)
    return 1 - a @ b / scale if scale else 1.0


def person_object_graph(mask, people, reach, linked):
    """Equations 1 and 2. `linked(a, b)` decides for people at (frame, slot) in nearby frames."""
    adjacency = np.zeros(mask.shape * 2)
    for a, b in itertools.product(zip(*np.nonzero(mask), strict=True), repeat=2):
        if a[0] == b[0]:
            adjacency[a + b] = a == b or a[1] < people or b[1] < people
        elif abs(a[0] - b[0]) <= reach and a[1] < people and b[1] < people:
            adjacency[a + b] = linked(a, b)
    return adjacency.reshape(mask.size, -1)


def link_rule(rule, tau, distance, track):
    return {
        "different": lambda a, b: distance(a, b) >= tau,
        "same": lambda a, b: distance(a, b) < tau,
        "both": lambda a, b: True,
        "track": lambda a, b: track[a] == track[b] >= 0,
    }[rule]


def propagate(x, adjacency):
    degree, out = adjacency.sum(1), np.zeros_like(x)
    for i, j in zip(*np.nonzero(adjacency), strict=True):
        if degree[i] > 0 and degree[j] > 0:
            out[i] += adjacency[i, j] / np.sqrt(degree[i] * degree[j]) * x[j]
    return out


def in_windows(operator, x, adjacency, mask, window, stride):
    """The mean over windows of `operator(x, adjacency)` on each window's real nodes."""
    frames, slots = mask.shape
    x, frame = x.reshape(mask.size, -1), np.arange(mask.size) // slots
    total, count = np.zeros(x.shape), np.zeros((mask.size, 1))
    for start in itertools.count(0, stride):
        nodes = np.flatnonzero(mask.ravel() & (frame >= start) & (frame < start + window))
        if len(nodes):
            total[nodes] += operator(x[nodes], adjacency[np.ix_(nodes, nodes)])
            count[nodes] += 1
        if start + window >= frames:
            return (total / np.maximum(count, 1)).reshape(frames, slots, -1)


def multi_scale_gcn(x, adjacency, mask, weights, scales):
    """Equations 3 and 4, with `weights[layer][scale]` and scales of (window, stride)."""
    for layer in weights:
        outputs = [
            in_windows(lambda x, a, w=w: np.maximum(propagate(x @ w, a), 0), x, adjacency, mask, *s)
            for w, s in zip(layer, scales, strict=True)
        ]
        x = np.mean(outputs, axis=0)
    return x


def float32(tree):
    return jax.tree.map(lambda x: x.astype("f4") if x.dtype == np.float64 else x, tree)


def random_like(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape), shapes)


def assert_gradients(function, point, gradients):
    """Each leaf's gradient against a central difference along a random direction."""
    rng, step = np.random.default_rng(0), 1e-7
    leaves, tree = jax.tree.flatten(point)
    for index, (path, gradient) in enumerate(jax.tree.leaves_with_path(gradients)):
        direction = rng.normal(size=gradient.shape)
        ahead, behind = (
            function(tree.unflatten([*leaves[:index], moved, *leaves[index + 1 :]]))
            for moved in (leaves[index] + step * direction, leaves[index] - step * direction)
        )
        ours, theirs = (np.asarray(gradient) * direction).sum(), (ahead - behind) / (2 * step)
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, err_msg=str(path))


def random_graph(frames, slots=3, reach=1, width=4, seed=0):
    """Features, a weighted and directed band, and a mask, with NaN wherever a slot is empty."""
    rng = np.random.default_rng(seed)
    mask = rng.random((frames, slots)) < 0.8
    mask[0, 0], mask[3:4] = True, False
    shape = (frames, slots, 2 * reach + 1, slots)
    band = rng.uniform(0.1, 2, shape) * (rng.random(shape) < 0.7)
    band[-1, -1] = 0  # a node without incoming edges
    band[~mask] = np.nan
    return np.where(mask[..., None], rng.normal(size=(frames, slots, width)), np.nan), band, mask


def largest_array(jaxpr):
    """The most elements in any array that a traced function makes."""
    import jax.extend.core

    sizes = [np.prod(v.aval.shape) for equation in jaxpr.eqns for v in equation.outvars]
    return max([0, *sizes, *map(largest_array, jax.extend.core.subjaxprs(jaxpr))])
