"""GCN layers in sliding windows, with separate weights for each layer and scale."""

from functools import partial
from typing import Literal

import flax.linen as nn
import jax
from jaxtyping import Array, Bool, Float

from jaxsocial.core.backend import PORTABLE, Backend
from jaxsocial.graph.band import reach_of
from jaxsocial.graph.banded_gcn import multi_scale_gcn
from jaxsocial.graph.propagation import propagate_dense
from jaxsocial.graph.sparse import propagate_jraph, to_graphs_tuple
from jaxsocial.graph.windows import Scale, multi_scale
from jaxsocial.operators.common import Edges, Features, Mask

Propagation = Literal["band", "dense", "jraph"]
Nodes = Float[Array, "batch frames slots width"]
NodeMask = Bool[Array, "batch frames slots"]
# For each clip, a band or a dense adjacency.
Graphs = Float[Array, "batch frames slots offsets slots"] | Float[Array, "batch nodes nodes"]


class MultiScaleGCN(nn.Module):
    """Layers of mean_scales mean_windows ReLU(D^-1/2 A D^-1/2 X W).

    All three kinds of `propagation` have the same weights and the same result. "band" is the
    fastest, and falls back to "dense" if the adjacency is dense.
    """

    layers: int
    scales: tuple[Scale, ...]
    propagation: Propagation = "band"
    backend: Backend = PORTABLE

    @nn.compact
    def __call__(self, x: Nodes, adjacency: Graphs, mask: NodeMask) -> Nodes:
        def init(key: Array) -> dict[str, Array]:
            return {"kernel": nn.initializers.he_normal()(key, (x.shape[-1], x.shape[-1]))}

        weights = [
            [self.param(param_name(i, k), init)["kernel"] for k in range(len(self.scales))]
            for i in range(self.layers)
        ]
        bandwidth = _bandwidth(adjacency)
        if self.propagation == "band" and bandwidth is not None:
            return multi_scale_gcn(
                x, adjacency, mask, weights, scales=self.scales, backend=self.backend
            )
        for kernels in weights:
            operators = [partial(self._convolve, kernel, bandwidth) for kernel in kernels]
            layer = partial(multi_scale, operators, scales=self.scales, hops=1)
            x = jax.vmap(layer)(x, adjacency, mask)
        return x

    @nn.nowrap
    def _convolve(
        self,
        kernel: Float[Array, "width width"],
        bandwidth: int | None,
        x: Features,
        adjacency: Edges,
        mask: Mask,
    ) -> Features:
        x = x @ kernel.astype(x.dtype)
        if self.propagation != "jraph":
            return nn.relu(propagate_dense(x, adjacency, mask))
        graph = to_graphs_tuple(x, adjacency, mask, bandwidth=bandwidth)
        return nn.relu(propagate_jraph(graph)[:-1])


def param_name(layer: int, scale: int) -> str:
    """Returns the name of one layer's weights at one scale."""
    return f"layer{layer}_scale{scale}"


def _bandwidth(adjacency: Graphs) -> int | None:
    """Returns how far apart linked nodes can be in bands, or None for dense adjacencies."""
    return (reach_of(adjacency) + 1) * adjacency.shape[-1] - 1 if adjacency.ndim == 5 else None
