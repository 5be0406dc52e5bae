"""Subspace encoding in PyTorch. Its label graph is a dense matrix, which is the fastest here."""

from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.subspace_clips import write_clips
from benchmarks.twins.harness import Case, Weights, Workload, mean_loss

WORKLOADS = {
    "paper": Workload(
        "subspace/paper",
        lambda path, tiny: write_clips(path, *((40, 12, 5) if tiny else (2048,))),
        tiny={"model.width": 8, "model.decoder": [6], "model.gcn": [7], "train.batch_size": 8},
    )
}


class Network(torch.nn.Module):
    """The paper's training: free vectors that labels shape, and one group of several labels."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case, self.config, buffers = case, case.config.model, case.buffers
        labels = len(buffers["prior"])
        ends = buffers["receivers"].long(), buffers["senders"].long()
        graph = torch.zeros(labels, labels, device=case.device)
        self.graph = graph.index_put(ends, buffers["weights"], accumulate=True).to(case.dtype)

    def forward(self, weights: Weights, batch: dict[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        h, config = batch["state"], self.config
        errors = self.reconstruction(weights, batch, h)
        pulled = h.detach() + config.label_weight * (h - h.detach())
        features = (pulled * config.width**0.5).to(self.case.dtype)
        logits = functional.linear(features, self.classifiers(weights)).float()
        truth = batch["labels"]["label"].float()
        entropy = functional.binary_cross_entropy_with_logits(logits, truth, reduction="none")
        loss = mean_loss(errors, (batch["example"] >= 0).float())
        loss += mean_loss(entropy.sum(1), batch["labelled"]["label"].float())
        return loss, {"label": logits.sigmoid()}

    def reconstruction(self, weights: Weights, batch: dict[str, Any], h: Tensor) -> Tensor:
        dtype, buffers, views = self.case.dtype, self.case.buffers, self.case.spec.schema.views
        first = functional.linear(h.to(dtype), weights["decoders/first"].to(dtype))
        errors = torch.zeros(len(h), device=h.device)
        for view, name, x in zip(count(), views, first.chunk(len(views), 1)):
            for layer, size in enumerate(self.config.decoder):
                scale = (size * len(views)) ** 0.5
                x = functional.silu((x + weights[f"decoders/bias{view}_{layer}"]) * scale) / scale
                kernel = weights[f"decoders/kernel{view}_{layer}"]
                x = functional.linear(x.to(dtype), kernel.to(dtype))
            start, slope, mean = (buffers[f"{key}{view}"] for key in ("start", "slope", "mean"))
            coded = ((batch["vectors"][name][:, 0] - start) * slope).clamp(-10, 10)
            error = (x - (coded - mean) / buffers["length"]).square().sum(1)
            errors = errors + error * batch["present"][name][:, 0]
        return errors / 2

    def classifiers(self, weights: Weights) -> Tensor:
        dtype, x = self.case.dtype, weights["graph/vectors"]
        for layer in range(len(self.config.gcn) + 1):
            is_last = layer == len(self.config.gcn)
            x = x / x.shape[1] ** 0.5 if is_last else x
            x = self.graph @ x.to(dtype) @ weights[f"graph/layer{layer}/kernel"].to(dtype)
            x = x if is_last else functional.leaky_relu(x, 0.2)
        return x
