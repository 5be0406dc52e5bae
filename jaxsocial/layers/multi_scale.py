"""Layers of a graph operator in sliding windows, with weights for each layer and scale."""

from functools import partial
from typing import Literal

import flax.linen as nn
import jax
from jaxtyping import Array, Bool, Float

from jaxsocial.core.backend import PORTABLE, Backend
from jaxsocial.graph.band import Band, SlotMask, reach_of
from jaxsocial.graph.banded_gcn import multi_scale_gcn
from jaxsocial.graph.propagation import propagate_dense
from jaxsocial.graph.sparse import propagate_jraph, to_graphs_tuple
from jaxsocial.graph.windows import Scale, multi_scale

Propagation = Literal["band", "dense", "jraph"]
Nodes = Float[Array, "batch frames slots width"]


def weights_name(layer: int, scale: int) -> str:
    return f"layer{layer}_scale{scale}"


def bandwidth_of(adjacency: Array) -> int | None:
    """How far apart linked nodes can be in a batch of bands. None for dense adjacencies."""
    return (reach_of(adjacency) + 1) * adjacency.shape[-1] - 1 if adjacency.ndim == 5 else None


class MultiScaleGCN(nn.Module):
    """All three kinds of `propagation` have the same weights and the same result.

    In place of the band it takes a dense `[batch, nodes, nodes]`, which has no shortcut.
    """

    layers: int
    scales: tuple[Scale, ...]
    propagation: Propagation = "band"
    backend: Backend = PORTABLE

    @nn.compact
    def __call__(self, x: Nodes, band: Band, mask: SlotMask) -> Nodes:
        def initial(key: Array) -> dict[str, Array]:
            return {"kernel": nn.initializers.he_normal()(key, (x.shape[-1], x.shape[-1]))}

        weights = [
            [self.param(weights_name(i, k), initial)["kernel"] for k in range(len(self.scales))]
            for i in range(self.layers)
        ]
        bandwidth = bandwidth_of(band)
        if self.propagation == "band" and bandwidth is not None:
            return multi_scale_gcn(x, band, mask, weights, scales=self.scales, backend=self.backend)
        for layer in weights:
            operators = [partial(self._convolve, kernel, bandwidth) for kernel in layer]
            x = jax.vmap(partial(multi_scale, operators, scales=self.scales, hops=1))(x, band, mask)
        return x

    @nn.nowrap
    def _convolve(
        self,
        kernel: Float[Array, "width width"],
        bandwidth: int | None,
        x: Float[Array, "nodes width"],
        adjacency: Float[Array, "nodes nodes"],
        mask: Bool[Array, " nodes"],
    ) -> Float[Array, "nodes width"]:
        x = x @ kernel.astype(x.dtype)
        if self.propagation != "jraph":
            return nn.relu(propagate_dense(x, adjacency, mask))
        return nn.relu(
            propagate_jraph(to_graphs_tuple(x, adjacency, mask, bandwidth=bandwidth))[:-1]
        )
