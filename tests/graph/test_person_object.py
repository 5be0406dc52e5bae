import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsocial import graph
from tests.graph import reference


@pytest.mark.parametrize(
    "rule, frames, reach",
    [("different", 6, 2), ("same", 6, 1), ("both", 2, 3), ("track", 6, 2), ("different", 1, 1)],
)
def test_equals_the_papers_graph(rule, frames, reach):
    people, tau = 3, 0.9
    features, _, mask = reference.random_graph(frames, slots=5)
    features[0, 0] = 0
    track = np.random.default_rng(0).integers(-2, 3, mask.shape)

    @jax.jit
    def build(features, track, mask, tau):
        distances = graph.cosine_distances(features[:, :people], reach)
        links = graph.link_people(distances, track[:, :people], rule=rule, tau=tau)
        return graph.person_object_graph(links, mask)

    def distance(a, b):
        return reference.cosine_distance(features[a], features[b])

    linked = reference.link_rule(rule, tau, distance, track)
    expected = reference.person_object_graph(mask, people, reach, linked)
    band = np.asarray(build(features, track, mask, tau))
    np.testing.assert_array_equal(reference.dense_of(band), expected)
    assert band.sum() == expected.sum(), "an edge leaves the clip"


def test_a_distance_of_exactly_tau_counts_as_different():
    distances, track = jnp.full((1, 1, 1, 1), 0.5), jnp.zeros((1, 1), int)
    assert graph.link_people(distances, track, rule="different", tau=0.5).all()
    assert not graph.link_people(distances, track, rule="same", tau=0.5).any()
