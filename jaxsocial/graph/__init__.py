"""Graph operators in pure JAX. docs/graph.md explains the band and the windows."""

from jaxsocial.graph.band import band_to_dense, mask_band
from jaxsocial.graph.banded_gcn import multi_scale_gcn
from jaxsocial.graph.person_object import cosine_distances, link_people, person_object_graph
from jaxsocial.graph.propagation import normalize, propagate_band, propagate_dense
from jaxsocial.graph.sparse import propagate_jraph, to_graphs_tuple
from jaxsocial.graph.windows import Scale, multi_scale, sliding_windows

__all__ = [
    "Scale",
    "band_to_dense",
    "cosine_distances",
    "link_people",
    "mask_band",
    "multi_scale",
    "multi_scale_gcn",
    "normalize",
    "person_object_graph",
    "propagate_band",
    "propagate_dense",
    "propagate_jraph",
    "sliding_windows",
    "to_graphs_tuple",
]
