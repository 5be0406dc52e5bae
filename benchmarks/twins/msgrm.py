"""The model of the preset `msgrm/benchmark` in PyTorch, as functions of the product's weights."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = dict[str, Tensor]  # by the product's names, with the feature statistics among them


class Batch(NamedTuple):
    boxes: Tensor  # [batch, frames, slots, features], zero in empty slots
    mask: Tensor  # [batch, frames, slots]
    distances: Tensor  # [batch, frames, people, people], to the people of the next frame
    frames: Tensor  # [frames, batch, features], the order that cuDNN reads
    frame_mask: Tensor  # [batch, frames]
    labels: Tensor  # [batch, classes]
    edges: Any = ()  # for PyTorch Geometric


def pad_axis(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 1 - axis) + (before, after)) if before or after else x


def shift(x: Tensor, by: int, axis: int) -> Tensor:
    """`out[t] = x[t + by]` along `axis`, and zero past either end."""
    return pad_axis(x, axis, 1, 1).narrow(axis, 1 + by, x.shape[axis])


def cosine_distances(people: Tensor) -> Tensor:
    unit = F.normalize(people.float(), dim=-1)
    return 1 - unit @ shift(unit, 1, 1).mT


class Windows:
    """One scale's windows, each a run of whole strides.

    Slices of strides do the work of `Tensor.unfold`, whose gradient would be a scatter.
    """

    def __init__(self, frames: int, window: int, stride: int, device: torch.device) -> None:
        self.frames, self.stride = frames, stride
        self.count = math.ceil((frames - window) / self.stride) + 1
        self.strides = math.ceil(window / self.stride)
        place = torch.arange(self.strides * self.stride, device=device)
        self.inside = place < window
        self.share = 1 / self.fold(self.inside.float().expand(1, self.count, -1))[0]
        gap = place - place[:, None]
        self.block = torch.where(gap.abs() <= 1, gap + 1, 3)  # behind, within, ahead or none

    def unfold(self, x: Tensor) -> Tensor:
        """[batch, frames, ...] to [batch, windows, frames of a window, ...]."""
        length = (self.count + self.strides - 1) * self.stride
        x = pad_axis(x, 1, 0, length - self.frames).unflatten(1, (-1, self.stride))
        if self.strides == 1:
            return x
        return torch.cat([x[:, k : k + self.count] for k in range(self.strides)], 2)

    def fold(self, x: Tensor) -> Tensor:
        """The sum over the windows that hold each frame."""
        parts = x.split(self.stride, 2) if self.strides > 1 else [x]
        first, *rest = [pad_axis(p, 1, k, self.strides - 1 - k) for k, p in enumerate(parts)]
        total = sum(rest, first).flatten(1, 2)
        return total if total.shape[1] == self.frames else total[:, : self.frames]

    def adjacency(self, band: Tensor, mask: Tensor, dtype: torch.dtype) -> Tensor:
        """D^-1/2 A D^-1/2 of each window. It is normalised as a band, and written out once."""

        def senders(x: Tensor) -> Tensor:
            return torch.stack([shift(x, -1, 2), x, shift(x, 1, 2)], -2).unsqueeze(-3)

        present = self.unfold(mask.float()) * self.inside[:, None]
        band = self.unfold(band) * present[..., None, None] * senders(present)
        scale = band.sum((-2, -1)).clamp(min=1).rsqrt()
        band = pad_axis((scale[..., None, None] * band * senders(scale)).to(dtype), 4, 0, 1)
        batch, windows, length, slots = present.shape
        block = self.block[:, None, :, None].expand(batch, windows, length, slots, length, slots)
        return band.gather(4, block).reshape(batch * windows, length * slots, length * slots)


def standardized(weights: Weights, layer: str, stats: str, dtype: torch.dtype) -> list[Tensor]:
    """A layer's [out, in] kernel and its bias, with the feature statistics folded into them."""
    kernel = (weights[f"{layer}/kernel"] / weights[f"{stats}/std"]).to(dtype)
    bias = weights[f"{layer}/bias"] - (kernel * weights[f"{stats}/mean"]).sum(1)
    return [kernel, bias.to(dtype)]


class MSGRM:
    """Activations have the type of the batch's features. Weights stay float32."""

    def __init__(self, settings: dict[str, Any], device: torch.device) -> None:
        self.layers, self.tau, self.width = (settings[key] for key in ("layers", "tau", "width"))
        self.scales = [Windows(settings["frames"], *scale, device) for scale in settings["scales"]]

    def lstm_weights(self, weights: Weights, dtype: torch.dtype) -> Tensor:
        """One buffer in cuDNN's own order, so that it need not compact the weights again."""
        kernel, bias = standardized(weights, "lstm/input", "stats/frames", dtype)
        recurrent = weights["lstm/recurrent"].to(dtype)
        return torch.cat([kernel.flatten(), recurrent.flatten(), bias, torch.zeros_like(bias)])

    def lstm(self, buffer: Tensor, frames: Tensor) -> Tensor:
        """What `nn.LSTM` calls: cuDNN on a GPU, and oneDNN on a CPU."""
        width, gates, features = self.width, 4 * self.width, frames.shape[-1]
        kernel, recurrent, *biases = buffer.split([gates * features, gates * width, gates, gates])
        parts = [kernel.view(gates, features), recurrent.view(gates, width), *biases]
        zeros = frames.new_zeros(1, frames.shape[1], width)
        # With biases, one layer, no dropout, training, one direction, frames first.
        return torch.lstm(frames, (zeros, zeros), parts, True, 1, 0.0, True, False, False)[0]

    def unrolled_lstm(self, weights: Weights, frames: Tensor) -> Tensor:
        """For `vmap`, which has no rule for cuDNN's."""
        inputs = F.linear(
            frames, *standardized(weights, "lstm/input", "stats/frames", frames.dtype)
        )
        recurrent, outputs, memory = weights["lstm/recurrent"].to(frames.dtype), [], 0.0
        for gates in inputs.unbind():
            if outputs:
                gates = gates + F.linear(outputs[-1], recurrent)
            enter, keep, candidate, leave = gates.float().chunk(4, -1)
            memory = keep.sigmoid() * memory + enter.sigmoid() * candidate.tanh()
            outputs.append((leave.sigmoid() * memory.tanh()).to(frames.dtype))
        return torch.stack(outputs)

    def band(self, batch: Batch) -> Tensor:
        """The person-object graph as [batch, frames, slots, 3, slots], with empty slots' edges."""
        people, slots = batch.distances.shape[-1], batch.mask.shape[-1]
        ahead = F.pad((batch.distances >= self.tau).float(), (0, slots - people) * 2)
        slot = torch.arange(slots, device=ahead.device)
        within = (slot < people) | (slot[:, None] < people) | (slot == slot[:, None])
        return torch.stack([shift(ahead, -1, 1).mT, within.float().expand_as(ahead), ahead], -2)

    def adjacencies(self, batch: Batch) -> list[Any]:
        band = self.band(batch)
        return [scale.adjacency(band, batch.mask, batch.boxes.dtype) for scale in self.scales]

    def propagate(self, adjacency: Any, x: Tensor) -> Tensor:
        return torch.bmm(adjacency, x.reshape(*adjacency.shape[:2], -1))

    def graph(self, weights: Weights, batch: Batch) -> tuple[Tensor, Tensor]:
        """The embedded boxes, and their states after the last layer (zero in empty slots)."""
        dtype, count = batch.boxes.dtype, len(self.scales)
        embedding = standardized(weights, "appearance", "stats/appearance", dtype)
        nodes = states = F.linear(batch.boxes, *embedding).relu()
        adjacencies = batch.edges or self.adjacencies(batch)
        for layer in range(self.layers):
            kernels = [weights[f"graph/layer{layer}_scale{k}/kernel"] for k in range(count)]
            products = F.linear(states, torch.cat(kernels).to(dtype)).chunk(count, -1)
            outputs = []
            for scale, adjacency, x in zip(self.scales, adjacencies, products, strict=True):
                x = scale.unfold(x)
                x = scale.fold(self.propagate(adjacency, x).reshape(x.shape).relu())
                outputs.append(x if scale.strides == 1 else x * scale.share[:, None, None])
            states = (sum(outputs[1:], outputs[0]) / count).to(dtype)
        return nodes, states

    def head(
        self, weights: Weights, batch: Batch, nodes: Tensor, states: Tensor, sequence: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The loss and the logits."""

        def mean(total: Tensor, mask: Tensor) -> Tensor:
            return total / mask.flatten(1).sum(1, keepdim=True).clamp(min=1)

        people = batch.distances.shape[-1]
        sequence = sequence.transpose(0, 1).float() * batch.frame_mask[..., None]
        query = (weights["attention/query_weight"] * sequence).to(nodes.dtype)
        hidden = (nodes[:, :, people:] + query[:, :, None]).relu()
        scores = (hidden * weights["attention/kernel"][0]).sum(-1, keepdim=True)
        gates = (scores + weights["attention/bias"]).sigmoid()
        # Slots first and then frames: one sum over both would have too few outputs to fill a GPU.
        objects = (gates * states[:, :, people:]).sum(2).sum(1)
        persons = states[:, :, :people].sum(2, dtype=torch.float32).sum(1)
        shared = [mean(persons, batch.mask[..., :people]), mean(sequence.sum(1), batch.frame_mask)]
        logits = F.linear(torch.cat(shared, -1), weights["head/kernel"], weights["head/bias"])
        logits = logits + F.linear(mean(objects, batch.mask[..., people:]), weights["object_head"])
        losses = F.softplus(torch.where(batch.labels, -logits, logits))
        return losses.sum(-1).mean(), logits

    def after_lstm(self, weights: Weights, batch: Batch, sequence: Tensor) -> tuple[Tensor, Tensor]:
        return self.head(weights, batch, *self.graph(weights, batch), sequence)

    def unrolled(self, weights: Weights, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.after_lstm(weights, batch, self.unrolled_lstm(weights, batch.frames))


class GeometricMSGRM(MSGRM):
    """Edge lists, built and normalised before the step as a data loader would."""

    def __init__(self, *args: Any) -> None:
        from torch_geometric.nn import SimpleConv

        super().__init__(*args)
        self.convolution = SimpleConv(aggr="sum")

    def with_edges(self, batch: Batch) -> Batch:
        from torch_geometric.utils import dense_to_sparse

        return batch._replace(edges=[dense_to_sparse(dense) for dense in self.adjacencies(batch)])

    def propagate(self, adjacency: Any, x: Tensor) -> Tensor:
        return self.convolution(x.flatten(0, -2), *adjacency)
