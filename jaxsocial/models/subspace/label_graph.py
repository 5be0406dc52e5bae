"""The graph of labels that occur together, and the GCN that turns it into classifiers.

The graph is that of ML-GCN (Chen et al., 2019). Its nodes are the labels of all groups.
"""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import jraph
import numpy as np
from jaxtyping import Array, Float

from jaxsocial.core.backend import Backend
from jaxsocial.data.records import LABEL_VECTORS
from jaxsocial.data.spec import BatchSpec
from jaxsocial.models.base import LabelCounts
from jaxsocial.models.subspace.config import SubspaceConfig
from jaxsocial.runtime.progress import log


def fit_labels(
    config: SubspaceConfig, spec: BatchSpec, labels: LabelCounts
) -> dict[str, np.ndarray]:
    """Returns the graph's edges, each label's `prior` logit, and the dataset's `label_vectors`."""
    from scipy import sparse

    schema = spec.schema
    truth = sparse.hstack([labels[name] > 0 for name in schema.labels], "csr", np.float64)
    count = truth.sum(0)
    frequency = (count + 0.5) / (truth.shape[0] + 1)
    multi = np.concatenate([[group.multi] * len(group.names) for group in schema.labels.values()])
    buffers = _edges(config, (truth.T @ truth).tocoo(), count)
    buffers["prior"] = np.log(frequency / np.where(multi, 1 - frequency, 1)).astype(np.float32)
    tables = [LABEL_VECTORS.format(name) for name in schema.labels]
    if config.label_vectors == "auto" and all(name in schema.tables for name in tables):
        vectors = np.concatenate([schema.tables[name] for name in tables]).astype(np.float32)
        buffers["label_vectors"] = vectors / (np.sqrt(np.square(vectors).mean()) or 1)
    return buffers


def _edges(config: SubspaceConfig, cooccurrence: Any, count: np.ndarray) -> dict[str, np.ndarray]:
    """Returns D^-1/2 A^T D^-1/2 as an edge list, padded with loops of weight 0."""
    labels = len(count)
    slots = labels * min(labels, config.edges_per_label)
    rows, columns = cooccurrence.row, cooccurrence.col
    conditional = cooccurrence.data / count[rows]  # P_ij = P(label j | label i)
    links = np.flatnonzero((conditional >= config.threshold) & (rows != columns) & config.graph)
    if len(links) > slots - labels:
        log.warning(
            f"The label graph keeps the strongest {slots - labels} of its {len(links)} links. Set "
            f"model.edges_per_label={len(links) // labels + 2} to keep all."
        )
        links = links[np.argsort(-conditional[links], kind="stable")[: slots - labels]]
    neighbours = np.bincount(rows[links], minlength=labels)
    loops = np.arange(slots - len(links)) % labels
    senders, receivers = (np.concatenate([end[links], loops]) for end in (rows, columns))
    weights = np.zeros(slots)
    weights[: len(links)] = config.neighbour_share / neighbours[rows[links]]
    weights[len(links) : len(links) + labels] = 1 - config.neighbour_share
    degree = np.bincount(senders, weights)
    weights /= np.sqrt(degree[senders] * degree[receivers])
    ends = {"senders": senders.astype(np.int32), "receivers": receivers.astype(np.int32)}
    return ends | {"weights": weights.astype(np.float32)}


_propagate = jraph.GraphNetwork(
    update_edge_fn=lambda weights, sent, received, _: weights * sent,
    update_node_fn=lambda nodes, sent, received, _: received,
)


class LabelGCN(nn.Module):
    """Turns each label's vector into its classifier, by H' = LeakyReLU(A H W) (equation 5)."""

    config: SubspaceConfig
    backend: Backend

    @nn.compact
    def __call__(self, buffers: Mapping[str, Array], width: int) -> Float[Array, "labels width"]:
        labels, weights = len(buffers["prior"]), buffers["weights"][:, None]
        sizes = jnp.array([labels]), jnp.array([len(weights)])

        def propagate(x: Array) -> Array:
            graph = jraph.GraphsTuple(
                x, weights, buffers["receivers"], buffers["senders"], None, *sizes
            )
            return _propagate(graph).nodes

        x = buffers.get("label_vectors")
        if x is None:
            x = self.param("vectors", nn.initializers.normal(1), (labels, self.config.label_width))
        for layer, size in enumerate((*self.config.gcn, width)):
            is_last = layer == len(self.config.gcn)
            # The classifiers start at 0. From inputs of length about 1, any width learns alike.
            init = nn.initializers.zeros if is_last else nn.initializers.he_normal()
            dense = nn.Dense(
                size,
                use_bias=False,
                dtype=self.backend.dtype,
                kernel_init=init,
                name=f"layer{layer}",
            )
            x = x / x.shape[1] ** 0.5 if is_last else x
            # Edges cost less on the narrower side of W.
            x = dense(propagate(x)) if x.shape[1] < size else propagate(dense(x))
            x = x if is_last else nn.leaky_relu(x.astype(jnp.float32), 0.2)
        return x
