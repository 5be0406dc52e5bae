"""The methods of `Graph` in each layout and on each backend, against loops over the edges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsocial.core.backend import PLAIN, PORTABLE, Backend
from jaxsocial.graph import band_to_dense, mask_band
from jaxsocial.graph.edge_features import edge_features, track_velocity
from jaxsocial.operators.forms import EdgeForm, Piece
from tests.graph import reference
from tests.operators.clips import PEOPLE, attrs_of, edge_features_of, random_clip

pytestmark = pytest.mark.usefixtures("quick_compilation")


def softmax(scores):
    weights = np.exp(scores - scores.max(0))
    return weights / weights.sum(0)


def loops(a, b, adjacency, features):
    """`a` and `b` are `[nodes, heads, width]`."""
    out = np.zeros((8, *a.shape))
    degree = adjacency.sum(1)
    for i in np.flatnonzero(degree):
        j = np.flatnonzero(adjacency[i])
        m = np.tanh(a[i] + b[j] + features[i, j].sum(-1)[:, None, None] / 10)
        attention = softmax((a[i] * b[j]).sum(-1))
        normalized = adjacency[i, j] / np.sqrt(degree[i] * np.where(degree[j], degree[j], np.inf))
        out[:5, i] = m.sum(0), m.mean(0), m.max(0), m.min(0), (softmax(m) * m).sum(0)
        out[5, i] = (attention[..., None] * b[j]).sum(0)
        out[6, i] = (normalized[:, None, None] * b[j]).sum(0)
        out[7, i] = b[j[j != i]].sum(0) + len(j)
    return out


def methods(a, b, graph):
    edge = graph.edge_features.sum(-1)[..., None, None] / 10
    m = jnp.tanh(graph.receivers(a) + graph.senders(b) + edge)
    m = jnp.where(graph.edge_mask[..., None, None], m, jnp.nan)  # which must not matter
    return jnp.stack(
        [
            *(graph.aggregate(m, how) for how in ("sum", "mean", "max", "min", "softmax")),
            graph.propagate(b, graph.softmax(graph.dot(a, b))),
            graph.propagate(b, graph.normalize(graph.weights)),
            graph.propagate(b, 1.0 - graph.is_loop) + graph.degree[..., None, None],
        ]
    )


@pytest.mark.parametrize(
    "layout, reach, backend",
    [
        ("person_object", 1, PORTABLE),
        ("person_object", 2, Backend("tpu")),
        ("person_object", 0, PLAIN),
        ("band", 2, PORTABLE),
        ("dense", 1, Backend("gpu", custom_gradients=False)),
    ],
    ids=["cpu", "elsewhere", "plain", "band", "dense"],
)
def test_values_and_gradients_equal_the_loops(layout, reach, backend):
    clip, rng = random_clip(frames=4, reach=reach), np.random.default_rng(1)
    if layout != "person_object":
        clip = clip._replace(band=rng.random(clip.band.shape, "f4").round(1))
    mask, attrs = clip.mask, attrs_of(clip)
    adjacency = reference.dense_of(clip.band) * mask.ravel() * mask.reshape(-1, 1)
    features = edge_features_of(attrs, adjacency)
    a, b = rng.normal(size=(2, mask.size, 2, 3))
    probe = rng.normal(size=(8, *a.shape))

    def total(a, b):
        band = mask_band(clip.band, mask)
        band = band_to_dense(band)[None, :, None] if layout == "dense" else band
        piece = jax.tree.map(jnp.asarray, Piece(band, None, mask, attrs, np.ones(4, "f4")))
        people = PEOPLE if layout == "person_object" else None
        graph = EdgeForm.of(piece, people, jnp.float32, backend).graph
        out = methods(*(x.reshape(*graph.mask.shape, 2, 3) for x in (a, b)), graph)
        return (out.reshape(probe.shape) * probe).sum(), out.reshape(probe.shape)

    gradients, out = jax.jit(jax.grad(total, (0, 1), has_aux=True))(a, b)
    np.testing.assert_allclose(out, loops(a, b, adjacency, features), atol=2e-5)
    reference.assert_gradients(
        lambda point: (loops(*point, adjacency, features) * probe).sum(), (a, b), gradients
    )


@pytest.mark.parametrize("backend", [PORTABLE, PLAIN])
def test_messages_that_tie_share_the_gradient_of_their_maximum(backend):
    attrs = {name: x[:1] for name, x in attrs_of(random_clip(1)).items()}
    piece = Piece(jnp.ones((1, 4, 1, 4)), None, jnp.ones((1, 4), bool), attrs, jnp.ones(1))
    graph = EdgeForm.of(piece, None, jnp.float32, backend).graph
    peak = jax.grad(lambda x: graph.aggregate(graph.senders(x), "max")[0, 0])
    np.testing.assert_allclose(
        jax.jit(peak)(jnp.array([[2.0, 0, 2, 2]])), [[1 / 3, 0, 1 / 3, 1 / 3]]
    )


@pytest.mark.parametrize("backend", [PORTABLE, Backend("any", custom_gradients=False)])
def test_infinities_whole_numbers_and_one_head_are_taken_as_they_are_meant(backend):
    mask, attrs = jnp.array([[True, True, True, False]]), attrs_of(random_clip(1))
    piece = Piece(mask_band(jnp.ones((1, 4, 1, 4)), mask), None, mask, attrs, jnp.ones(1))

    @jax.jit
    def results(x):
        graph = EdgeForm.of(piece, None, jnp.float32, backend).graph
        others = jnp.where(graph.is_loop, -jnp.inf, graph.senders(x))
        return [
            graph.aggregate(graph.senders(x / graph.degree)),
            graph.aggregate(graph.senders(attrs["kind"]), "mean"),
            graph.aggregate(~graph.is_loop),
            graph.aggregate(others, "max"),
            graph.propagate(jnp.stack([x, x], -1), graph.softmax(graph.weights[..., None]))[..., 1],
        ]

    expected = [[2, 2, 2, 0], [1 / 3] * 3 + [0], [2, 2, 2, 0], [3, 3, 2, 0], [2, 2, 2, 0]]
    np.testing.assert_allclose(np.concatenate(results(jnp.arange(1.0, 5)[None])), expected, 1e-6)


def test_edge_features_stay_when_a_scene_is_moved_and_scaled():
    clip = random_clip(frames=5)

    @jax.jit
    def features(boxes):
        nodes = attrs_of(clip) | {
            "box": boxes,
            "velocity": track_velocity(boxes, clip.track, clip.mask),
        }
        nodes = {name: x.reshape(-1, *x.shape[2:]) for name, x in nodes.items()}
        ends = (jax.tree.map(lambda x, index=i: x[index], nodes) for i in (np.s_[:, None], None))
        return edge_features(*ends, weights)

    weights = np.float32(clip.mask.ravel() * clip.mask.reshape(-1, 1))
    expected = edge_features_of(attrs_of(clip), weights)
    for boxes in (clip.boxes, (clip.boxes + np.float32([300, -40, 300, -40])) / 640):
        np.testing.assert_allclose(features(boxes), expected, atol=1e-4)
    assert np.isfinite(features(0 * clip.boxes)).all()
