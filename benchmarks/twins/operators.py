"""MSGRM's twin with GAT, EdgeConv or the gated operator, on edge lists or on dense blocks.

Both forms multiply each node once, and not once an edge as PyTorch Geometric's own layers for the
last two do. Their graphs and edge features are made before the step, which the product's are not.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import softmax

from benchmarks.twins.msgrm import MSGRM, Batch, Weights, shift, standardized
from benchmarks.twins.msgrm_step import Twin


def linear(weights: Weights, name: str, x: Tensor) -> Tensor:
    bias = weights.get(f"{name}/bias")
    bias = None if bias is None else bias.to(x.dtype)
    return F.linear(x, weights[f"{name}/kernel"].to(x.dtype), bias)


class Blocks(NamedTuple):
    """For each frame, its slots by those that can send to them: its own, and nearby people."""

    linked: Tensor  # [batch, frames, slots, near]
    features: Tensor  # [batch, frames, slots, near, features]

    def near(self, x: Tensor) -> Tensor:
        people = x[:, :, : (self.linked.shape[3] - x.shape[2]) // 2]
        return torch.cat([x, shift(people, -1, 1), shift(people, 1, 1)], 2)

    def attend(self, values: Tensor, receiver: Tensor, sender: Tensor) -> Tensor:
        scores = F.leaky_relu(receiver[:, :, :, None] + self.near(sender)[:, :, None], 0.2)
        linked = self.linked[..., None]
        attention = scores.float().masked_fill(~linked, -1e30).softmax(3) * linked
        return torch.einsum("btrsh,btshw->btrhw", attention.to(values.dtype), self.near(values))

    def maximum(self, receiver: Tensor, sender: Tensor, edge: Tensor) -> Tensor:
        messages = (receiver[:, :, :, None] + self.near(sender)[:, :, None] + edge).relu()
        return (messages * self.linked[..., None]).amax(3)

    def gated_sum(self, key: Tensor, query: Tensor, value: Tensor, edge: Tensor) -> Tensor:
        gates = (key[:, :, :, None] + self.near(query)[:, :, None] + edge).sigmoid()
        return (gates * self.linked[..., None] * self.near(value)[:, :, None]).sum(3)


class _Attention(MessagePassing):
    def forward(
        self, edge_index: Tensor, values: Tensor, receiver: Tensor, sender: Tensor
    ) -> Tensor:
        return self.propagate(edge_index, values=values, receiver=receiver, sender=sender)

    def message(
        self, values_j: Tensor, receiver_i: Tensor, sender_j: Tensor, index: Tensor, size_i: int
    ) -> Tensor:
        scores = F.leaky_relu(receiver_i + sender_j, 0.2).float()
        return softmax(scores, index, num_nodes=size_i).to(values_j.dtype)[..., None] * values_j


class _EdgeConv(MessagePassing):
    def forward(self, edge_index: Tensor, receiver: Tensor, sender: Tensor, edge: Tensor) -> Tensor:
        return self.propagate(edge_index, receiver=receiver, sender=sender, edge=edge)

    def message(self, receiver_i: Tensor, sender_j: Tensor, edge: Tensor) -> Tensor:
        return (receiver_i + sender_j + edge).relu()


class _Gated(MessagePassing):
    def forward(
        self, edge_index: Tensor, key: Tensor, query: Tensor, value: Tensor, edge: Tensor
    ) -> Tensor:
        return self.propagate(edge_index, key=key, query=query, value=value, edge=edge)

    def message(self, key_i: Tensor, query_j: Tensor, value_j: Tensor, edge: Tensor) -> Tensor:
        return (key_i + query_j + edge).sigmoid() * value_j


_ATTENTION, _EDGE_CONV, _GATED = _Attention(node_dim=0), _EdgeConv("max"), _Gated()


class EdgeList(NamedTuple):
    """The edges that exist, between the slots of the whole batch."""

    index: Tensor  # [2, edges]: senders and receivers
    features: Tensor  # [edges, features]

    def attend(self, values: Tensor, receiver: Tensor, sender: Tensor) -> Tensor:
        return self._propagate(
            _ATTENTION, {"values": values, "receiver": receiver, "sender": sender}
        )

    def maximum(self, receiver: Tensor, sender: Tensor, edge: Tensor) -> Tensor:
        return self._propagate(_EDGE_CONV, {"receiver": receiver, "sender": sender}, edge=edge)

    def gated_sum(self, key: Tensor, query: Tensor, value: Tensor, edge: Tensor) -> Tensor:
        return self._propagate(_GATED, {"key": key, "query": query, "value": value}, edge=edge)

    def _propagate(self, layer: MessagePassing, nodes: dict[str, Tensor], **edges: Any) -> Tensor:
        flat = {name: x.flatten(0, 2) for name, x in nodes.items()}
        out = layer(self.index, **flat, **edges)
        return out.unflatten(0, next(iter(nodes.values())).shape[:3])


Graph = Blocks | EdgeList


def gat(weights: Weights, x: Tensor, graph: Graph) -> Tensor:
    values = linear(weights, "project", x).unflatten(-1, (weights["sender"].shape[1], -1))
    scores = [(values * weights[name].T).sum(-1) for name in ("receiver", "sender")]
    return graph.attend(values, *scores).flatten(-2) + weights["bias"]


def edgeconv(weights: Weights, x: Tensor, graph: Graph) -> Tensor:
    centre, difference = (linear(weights, name, x) for name in ("centre", "difference"))
    return graph.maximum(centre - difference, difference, linear(weights, "edge", graph.features))


def gated(weights: Weights, x: Tensor, graph: Graph) -> Tensor:
    root, *parts = [linear(weights, name, x) for name in ("root", "key", "query", "value")]
    return root + graph.gated_sum(*parts, linear(weights, "edge", graph.features))


OPERATORS = {operator.__name__: operator for operator in (gat, edgeconv, gated)}


class OperatorMSGRM(MSGRM):
    """Windows that do not overlap only cut edges, so each scale is one graph of the whole clip."""

    def __init__(self, settings: dict[str, Any], device: torch.device) -> None:
        super().__init__(settings, device)
        assert all(window == stride for window, stride in settings["scales"])
        operator = OPERATORS[settings["operator"]]
        self.layer = lambda weights, x, mask, graph: operator(weights, x, graph).relu() * mask

    def graphs(self, batch: Batch, features: Tensor, as_lists: bool) -> list[Graph]:
        """Returns each scale's graph. `features` are those of the whole band."""
        people, mask = batch.distances.shape[-1], batch.mask
        senders = torch.stack([shift(mask, -1, 1), mask, shift(mask, 1, 1)], 2)[:, :, None]
        band = (self.band(batch) > 0) & mask[..., None, None] & senders
        frame = torch.arange(mask.shape[1], device=mask.device)[:, None]
        nearby, graphs = frame + torch.arange(-1, 2, device=mask.device), []
        for scale in self.scales:
            linked = band & (frame // scale.stride == nearby // scale.stride)[:, None, :, None]
            if as_lists:
                clip, t, i, offset, j = linked.nonzero(as_tuple=True)
                first = (clip * mask.shape[1] + t) * mask.shape[2]
                index = torch.stack([first + (offset - 1) * mask.shape[2] + j, first + i])
                graphs.append(EdgeList(index, features[linked]))
            else:
                graphs.append(Blocks(*(_near_columns(x, people) for x in (linked, features))))
        return graphs

    def embed(self, weights: Weights, boxes: Tensor) -> Tensor:
        layer = standardized(weights, "appearance", "stats/appearance", boxes.dtype)
        return F.linear(boxes, *layer).relu()

    def graph(self, weights: Weights, batch: Batch) -> tuple[Tensor, Tensor]:
        nodes = states = self.embed(weights, batch.boxes)
        mask = batch.mask[..., None]
        for layer in range(self.layers):
            outputs = [
                self.layer(_under(f"graph/layer{layer}_scale{k}/", weights), states, mask, graph)
                for k, graph in enumerate(batch.edges)
            ]
            states = (sum(outputs[1:], outputs[0]) / len(outputs)).to(nodes.dtype)
        return nodes, states


class OperatorTwin(Twin):
    """Compiles the operator once for all layers and scales, and the other parts by themselves."""

    def _model(self, settings: dict[str, Any]) -> MSGRM:
        return OperatorMSGRM(settings, self.device)

    def _with_edges(self, batch: Batch, step: int, member: int) -> Batch:
        features = self.file.get_tensor("batches/edge_features")[step, member]
        features = features.to(self.device, self.dtype)
        return batch._replace(edges=self.model.graphs(batch, features, self.form.edges))

    def _forward(self, backend: str) -> Callable[[Batch], tuple[Tensor, Tensor]]:
        model, weights = self.model, self.weights
        if self.form.compile:
            # The number of edges differs from batch to batch.
            model.layer = torch.compile(model.layer, backend=backend, dynamic=None)
            for name in ("embed", "head", "lstm_weights"):
                setattr(model, name, torch.compile(getattr(model, name), backend=backend))

        def forward(batch: Batch) -> tuple[Tensor, Tensor]:
            sequence = model.lstm(model.lstm_weights(weights, self.lstm_dtype), batch.frames)
            self.lstm_backward = sequence.grad_fn.name()
            nodes, states = model.graph(weights, batch)
            return model.head(weights, batch._replace(edges=()), nodes, states, sequence)

        return forward


def _near_columns(band: Tensor, people: int) -> Tensor:
    return torch.cat([band[:, :, :, 1], band[:, :, :, 0, :people], band[:, :, :, 2, :people]], 3)


def _under(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}
