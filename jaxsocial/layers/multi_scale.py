"""Layers of a graph operator in sliding windows, with weights for each layer and scale."""

from functools import partial
from typing import Literal

import flax.linen as nn
import jax
from jaxtyping import Array, Bool, Float

from jaxsocial.graph.band import Band, SlotMask, reach_of
from jaxsocial.graph.banded_gcn import multi_scale_gcn
from jaxsocial.graph.propagation import propagate_dense
from jaxsocial.graph.target import PORTABLE, Target
from jaxsocial.graph.windows import Scale, multi_scale

Propagation = Literal["band", "dense", "jraph"]
Nodes = Float[Array, "batch frames slots width"]


class MultiScaleGCN(nn.Module):
    """All three kinds of `propagation` have the same weights and the same result."""

    layers: int
    scales: tuple[Scale, ...]
    propagation: Propagation = "band"
    target: Target = PORTABLE

    @nn.compact
    def __call__(self, x: Nodes, band: Band, mask: SlotMask) -> Nodes:
        def initial(key: Array) -> dict[str, Array]:
            return {"kernel": nn.initializers.he_normal()(key, (x.shape[-1], x.shape[-1]))}

        weights = [
            [self.param(f"layer{i}_scale{k}", initial)["kernel"] for k in range(len(self.scales))]
            for i in range(self.layers)
        ]
        if self.propagation == "band":
            return multi_scale_gcn(x, band, mask, weights, scales=self.scales, target=self.target)
        bandwidth = (reach_of(band) + 1) * mask.shape[-1] - 1
        for layer in weights:
            operators = [partial(self._convolve, kernel, bandwidth) for kernel in layer]
            x = jax.vmap(partial(multi_scale, operators, scales=self.scales, hops=1))(x, band, mask)
        return x

    @nn.nowrap
    def _convolve(
        self,
        kernel: Float[Array, "width width"],
        bandwidth: int,
        x: Float[Array, "nodes width"],
        adjacency: Float[Array, "nodes nodes"],
        mask: Bool[Array, " nodes"],
    ) -> Float[Array, "nodes width"]:
        x = x @ kernel.astype(x.dtype)
        if self.propagation == "dense":
            return nn.relu(propagate_dense(x, adjacency, mask))
        from jaxsocial.graph.sparse import propagate_jraph, to_graphs_tuple

        return nn.relu(
            propagate_jraph(to_graphs_tuple(x, adjacency, mask, bandwidth=bandwidth))[:-1]
        )
