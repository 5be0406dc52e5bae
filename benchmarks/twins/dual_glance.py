"""Dual-Glance's training step in PyTorch, on geometry or on stored features."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.twins.harness import Case, Weights, Workload, dropout, mean_loss

Batch = dict[str, Any]
PEOPLE = (2, 2, 2, 2, 2, 3, 3, 4, 4, 6)  # in a photo, about as in PISC
MAX_PEOPLE = 12


def write(path: Path, tiny: bool, features: int = 0, proposals: int = 0) -> None:
    """Synthetic photos with random boxes, features and labels."""
    from jaxsocial.data.records import LabelGroup, Schema
    from jaxsocial.data.store import Entry, write_dataset
    from jaxsocial.extract.given import given_scene

    random, features = np.random.default_rng(0), min(features, 8) if tiny else features

    def entry(number: int) -> Entry:
        people = random.choice(PEOPLE) if number else MAX_PEOPLE
        count, pairs = people + proposals, np.transpose(np.triu_indices(people, 1))[:64]
        corner = random.uniform(0, 400, (count, 2))
        scene = given_scene(
            (640, 640),
            [0],
            np.zeros(count),
            np.c_[corner, corner + random.uniform(40, 240, (count, 2))],
            is_person=np.arange(count) < people,
            pairs=pairs,
            labels={"relationship": random.integers(0, 6, len(pairs))},
        )
        if features:
            of_boxes, of_pairs = (random.random((n, features), "f4") for n in (count, len(pairs)))
            scene = replace(scene, box_features=of_boxes, pair_features=of_pairs)
        return Entry(f"photo{number}", "train", "", scene)

    groups = {"relationship": LabelGroup(tuple("abcdef"), False, "pair")}
    schema, count = Schema(groups, features, 0, "float32", pair_width=features), 16 if tiny else 256
    write_dataset(path, schema, map(entry, range(count)), total=count)


def _stored(stage: int) -> Workload:
    return Workload(
        "dual_glance/pisc",
        partial(write, features=2048, proposals=30),
        {f"model.{part}_backbone.name": None for part in ("person", "union", "context")},
        tiny={"model.width": 8, "model.box_width": 4, "train.batch_size": 4},
        on_cpu={"model.width": 1024},
        stage=stage,
    )


WORKLOADS = {
    "boxes": Workload("dual_glance/pisc_boxes", write, tiny={"train.batch_size": 8}),
    "first": _stored(0),
    "second": _stored(1),
}


class Network(torch.nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case, self.config = case, case.config.model
        [self.group] = case.spec.schema.labels
        self.staged = self.config.first_share > 0

    def prepared(self, batch: Batch) -> Batch:
        """Photos have one frame."""
        keys = ("mask", "boxes", "pairs", "box_features", "pair_features")
        own = {key: batch[key][:, 0] for key in keys if batch[key] is not None}
        labels, known = batch["labels"][self.group][:, 0], batch["labelled"][self.group][:, 0]
        return batch | own | {"classes": labels.int().argmax(-1), "known": known}

    def forward(self, weights: Weights, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        config, dtype = self.config, self.case.dtype

        def dense(name: str, x: Tensor, dtype: torch.dtype = dtype) -> Tensor:
            kernel, bias = weights[f"{name}/kernel"].to(dtype), weights.get(f"{name}/bias")
            return F.linear(x.to(dtype), kernel.T, None if bias is None else bias.to(dtype))

        def standard(name: str, x: Tensor) -> Tensor:
            stats = self.case.stats[name]
            return (x - stats["mean"]) / stats["std"]

        rows, place, pairs = self.drawn(batch)
        boxes, features = batch["boxes"], batch.get("box_features")
        numbers = standard("boxes", placement(boxes, batch["size"][:, None], config.relative))
        both = boxes[rows[..., None], pairs]

        x = numbers[rows[..., None], pairs].flatten(2)
        if config.relative:
            x = torch.cat([x, 2 * relation(both[:, :, 0], both[:, :, 1])], -1)
        parts = {"boxes": dense("first/boxes", x, torch.float32).relu()}
        if features is not None:
            parts["people"] = standard("box", features[rows[..., None], pairs]).flatten(2)
            parts["union"] = standard("pair", batch["pair_features"][rows, place])
        top = weights["first/layer0/bias"].to(dtype)
        for name, part in parts.items():
            top = top + part.to(dtype) @ weights[f"first/layer0/{name}"].to(dtype)
        top = top.relu()
        is_frozen = self.staged and self.case.stage == 1
        logits = dense(
            "first/head", dropout(top, 0 if is_frozen else config.dropout, batch)
        ).float()

        if is_frozen or not self.staged:
            v = 0 if features is None else dense("regions/appearance", standard("box", features))
            if features is None or config.relative:
                v = v + dense("regions/boxes", numbers, torch.float32).to(dtype)
            v = v[:, None]
            if config.relative:
                each = [relation(both[:, :, n, None], boxes[:, None]) for n in (0, 1)]
                v = v + dense("second/relations", 2 * torch.cat(each, -1))
            v = v.relu()
            slots = torch.arange(boxes.shape[1], device=boxes.device)
            apart = iou(both[..., None, :], boxes[:, None, None]) < config.tau
            context = batch["mask"][:, None] & (apart & (pairs[..., None] != slots)).all(2)
            h = (v + (weights["second/w"] * top).to(dtype)[:, :, None]).relu()
            a = ((h * weights["second/gate"]).sum(-1) + weights["second/gate_bias"]).sigmoid()
            s = a[..., None] * (v @ weights["second/head"].to(dtype)) + weights["second/head_bias"]
            s = F.pad(s.masked_fill(~context[..., None], -torch.inf), (0, 0, 1, 0))
            logits = logits + weights["second/alpha"] * s.logsumexp(2)

        classes = batch["classes"][rows, place]
        losses = F.cross_entropy(logits.flatten(0, 1), classes.flatten(), reduction="none")
        return mean_loss(losses, batch["known"][rows, place].flatten().float()), {}

    def drawn(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Pairs by class weight, at even steps from a random start. Half are swapped."""
        count, device, is_random = self.config.pairs, self.case.device, batch["seed"][:, None] != 0
        ends = (self.case.buffers[self.group][batch["classes"]] * batch["known"]).cumsum(-1)
        chance = torch.rand(len(ends), 1 + count, device=device) * is_random
        points = (chance[:, :1] + torch.arange(count, device=device)) / count * ends[:, -1:]
        place = (ends[:, None, :-1] <= points[..., None]).sum(-1)
        rows = torch.arange(len(ends), device=device)[:, None]
        pairs = batch["pairs"][rows, place].clamp(min=0)
        return rows, place, torch.where(chance[:, 1:, None] > 0.5, pairs.flip(-1), pairs)


def sides(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=1)


def placement(boxes: Tensor, size: Tensor, shapes: bool) -> Tensor:
    low, high, own = boxes[..., :2] / size, boxes[..., 2:] / size, sides(boxes)
    numbers = [low, high, (high - low).prod(-1, keepdim=True)]
    logs = [(own / size).log(), (own[..., :1] / own[..., 1:]).log()] if shapes else []
    return torch.cat(numbers + logs, -1)


def iou(a: Tensor, b: Tensor) -> Tensor:
    inner = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    shared = inner.clamp(min=0).prod(-1)
    both = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    return shared / (both - shared).clamp(min=1e-12)


def relation(a: Tensor, b: Tensor) -> Tensor:
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a.unbind(-1), b.unbind(-1)
    (aw, ah), (bw, bh) = sides(a).unbind(-1), sides(b).unbind(-1)
    w, h = (aw + bw) / 2, (ah + bh) / 2
    across = torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)
    down = torch.minimum(ay2, by2) - torch.maximum(ay1, by1)
    shared = across.clamp(min=0) * down.clamp(min=0)
    steps = [(bx1 + bx2 - ax1 - ax2) / (2 * w), 4 * (by1 - ay1) / h, 4 * (by2 - ay2) / h]
    steps += [2 * across / w, down / h, 2 * (bw - aw) / w, 4 * (bh - ah) / h]
    steps = [F.softsign(step) for step in steps]
    covered = [shared / (aw * ah), shared / (bw * bh)]
    return torch.stack([*steps, *(step.abs() for step in steps[:3]), *covered], -1)
