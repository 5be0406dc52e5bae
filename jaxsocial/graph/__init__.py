"""Graph operators in pure JAX. docs/graph.md explains the band and the windows."""

from jaxsocial.graph.band import band_to_dense, mask_band
from jaxsocial.graph.banded_gcn import multi_scale_gcn
from jaxsocial.graph.cosine import cosine_distances, cosine_similarities
from jaxsocial.graph.edge_features import EDGE_FEATURES
from jaxsocial.graph.message_passing import Graph
from jaxsocial.graph.person_object import link_people, person_object_graph
from jaxsocial.graph.propagation import normalize, propagate_band, propagate_dense
from jaxsocial.graph.sparse import propagate_jraph, to_graphs_tuple
from jaxsocial.graph.sub_groups import (
    divide_sub_groups,
    normalize_relations,
    relation_matrix,
    squared_distances,
    sub_group_gcn,
)
from jaxsocial.graph.windows import Scale, multi_scale, sliding_windows

__all__ = [
    "EDGE_FEATURES",
    "Graph",
    "Scale",
    "band_to_dense",
    "cosine_distances",
    "cosine_similarities",
    "divide_sub_groups",
    "link_people",
    "mask_band",
    "multi_scale",
    "multi_scale_gcn",
    "normalize",
    "normalize_relations",
    "person_object_graph",
    "propagate_band",
    "propagate_dense",
    "propagate_jraph",
    "relation_matrix",
    "sliding_windows",
    "squared_distances",
    "sub_group_gcn",
    "to_graphs_tuple",
]
