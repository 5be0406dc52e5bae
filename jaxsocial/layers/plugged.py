"""Layers of any operator in sliding windows, and the graph of any builder, on a batch."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array

from jaxsocial.graph.band import SlotMask, reach_of
from jaxsocial.graph.windows import Scale, multi_scale
from jaxsocial.layers.multi_scale import Nodes, bandwidth_of, weights_name
from jaxsocial.operators.builder import Builder
from jaxsocial.operators.facts import Facts
from jaxsocial.operators.operator import Operator


class MultiScaleOperator(nn.Module):
    """Layers of mean_scales mean_windows ReLU(operator), with weights for each layer and scale."""

    operator: Operator
    layers: int
    scales: tuple[Scale, ...]

    @nn.compact
    def __call__(self, x: Nodes, adjacency: Array, mask: SlotMask, facts: Facts) -> Nodes:
        operator, bandwidth = self.operator, bandwidth_of(adjacency)
        initial = partial(operator.init, width=x.shape[-1], dtype=x.dtype)
        facts = {name: facts[name] for name in operator.facts}

        def activated(params: Any, x: Array, adjacency: Array, mask: Array, facts: Facts) -> Array:
            return nn.relu(operator.apply(params, x, adjacency, mask, facts, bandwidth))

        for i in range(self.layers):
            weights = [self.param(weights_name(i, k), initial) for k in range(len(self.scales))]
            operators = [partial(activated, params) for params in weights]
            layer = partial(multi_scale, operators, scales=self.scales, hops=operator.hops)
            x = jax.vmap(layer)(x, adjacency, mask, facts)
        return x


class BuiltGraph(nn.Module):
    """A band or a dense adjacency for each clip."""

    builder: Builder

    @nn.compact
    def __call__(self, x: Nodes, mask: SlotMask, facts: Facts) -> Array:
        reach = reach_of(facts["band"])
        params = self.param("weights", self.builder.init, x.shape[1:], reach, x.dtype)
        return jax.vmap(partial(self.builder.apply, params))(x, mask, facts)
