"""MSIR in PyTorch, vectorised over people and sub-groups: on stored features at the paper's size,
and on the boxes of a key frame as in `msir/volleyball_boxes`."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.twins.harness import Case, Weights, Workload, dropout, mean_loss
from jaxsocial.data.records import LabelGroup, Scene, Schema
from jaxsocial.data.store import Entry, write_dataset

PEOPLE = 12


def write_games(path: Path, tiny: bool, frames: int, features: int) -> None:
    """Random boxes, features and labels, in the numbers of Volleyball."""
    random, width = np.random.default_rng(0), features // 128 if tiny else features
    groups = {
        "activity": LabelGroup(tuple("abcdefgh"), False),
        "action": LabelGroup(tuple("abcdefghi"), False, "person"),
    }

    def scene() -> Scene:
        people = random.choice([10, 11, PEOPLE], p=[0.05, 0.2, 0.75])
        frame, track = np.divmod(np.arange(frames * people, dtype=np.int32), np.int32(people))
        corner = random.uniform((0, 250), (1200, 550), (len(frame), 2))
        sides = random.uniform((40, 90), (80, 170), (len(frame), 2))
        action = np.where(frame == frames // 2, random.integers(9, size=len(frame)), -1)
        return Scene(
            size=(1280, 720),
            source_frames=np.arange(frames, dtype=np.int32),
            frame=frame,
            boxes=np.float32(np.hstack([corner, corner + sides])),
            is_person=frame >= 0,
            category=np.ones_like(frame),
            track=track,
            score=np.ones(len(frame), np.float32),
            box_features=random.random((len(frame), width), np.float32) if width else None,
            labels={"activity": np.arange(8) == random.integers(8), "action": np.int32(action)},
        )

    entries = [Entry(str(n), "train", "", scene()) for n in range(16 if tiny else 256)]
    write_dataset(path, Schema(groups, width, 0, "float32"), entries, total=len(entries))


TINY = {"model.width": 8, "train.batch_size": 3}
WORKLOADS = {
    "paper": Workload(
        "msir/volleyball",
        partial(write_games, frames=3, features=1024),
        {"model.backbone.name": None},
        TINY,
    ),
    "boxes": Workload(
        "msir/volleyball_boxes", partial(write_games, frames=1, features=0), {}, TINY
    ),
}


def offsets(values: Tensor) -> Tensor:
    return values[..., None, :] - values[..., :, None]


def mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)


def nearest(similarity: Tensor, both: Tensor, size: int) -> Tensor:
    """[..., people, size, people], one-hot: each person, and then the most similar others."""
    slots = torch.arange(both.shape[-1], device=both.device)
    score = similarity.detach().masked_fill(slots[:, None] == slots, torch.inf)
    best, members = score.masked_fill(~both, -torch.inf).topk(size)
    return ((members[..., None] == slots) & (best > -torch.inf)[..., None]).float()


def cosines(x: Tensor) -> Tensor:
    products = (x @ x.mT).float()
    scale = (products.diagonal(dim1=-2, dim2=-1) + 1e-12).rsqrt()
    return products * scale[..., None] * scale[..., None, :]


def distances(p: Tensor) -> Tensor:
    return offsets(p[..., 0]).square() + offsets(p[..., 1]).square()


def geometry(boxes: Tensor, size: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """All cues of one frame, and who stands on the right."""
    left, top, right, foot = (boxes / size[..., 1:] * mask[..., None]).unbind(-1)
    wide, high = ((b - a).clamp(min=1e-3).log() for a, b in ((left, right), (top, foot)))
    own = torch.stack([(left + right - size[..., 0] / size[..., 1]) / 2, foot, high, wide - high])
    count = mask.sum(-1, keepdim=True).clamp(min=1)
    ranks = -(offsets(own[:2]).sign() * mask[..., None, :]).sum(-1) / count

    x, y, height, aspect = own - mean(own, mask)
    x, y = (v * (-mean(high, mask)).exp() for v in (x, y))
    spread_x, spread_y = ((mean(v * v, mask) + 0.01).sqrt() for v in (x, y))
    stature = height - y * mean(y * height, mask) / spread_y**2
    relative = torch.stack([x, y, height, aspect, stature])
    ends = [x - (x * mask).amin(-1, True).clamp(max=0), x - (x * mask).amax(-1, True).clamp(min=0)]
    slant = mean(x * y, mask) / (spread_x * spread_y)
    crowd = [*relative, x / spread_x, y / spread_y, *ranks, *ends, spread_x, spread_y, slant]

    def summary(team: Tensor) -> Tensor:
        middle = mean(relative, team)
        return torch.cat([middle, (mean((relative - middle) ** 2, team) + 1e-4).sqrt()])

    on_right = ranks[0] > 0
    teams = summary(mask & on_right), summary(mask & ~on_right)
    ours, theirs = torch.where(on_right, *teams), torch.where(~on_right, *teams)
    sides = [on_right.float(), *(relative - ours[:5]), *ours, *theirs]

    across, down, taller, wider = offsets(own)
    unit = 2 / (high.exp()[..., None] + high.exp()[..., None, :])
    distance = (across * unit) ** 2 + (down * unit) ** 2 + 4 * taller**2
    between = [(across * unit).asinh(), down * unit, taller, (-distance).exp(), wider]
    chosen = nearest(-distance, mask[..., None] & mask[..., None, :], 4)[..., 1:, :]
    neighbours = (chosen @ torch.stack(between, -1)).flatten(-2)
    cues = torch.broadcast_tensors(own[3], *own[:3], count.log(), *crowd, *sides)
    return torch.cat([torch.stack(cues, -1), neighbours], -1) * mask[..., None], on_right


class Network(torch.nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.config, self.dtype, self.stats = case.config.model, case.dtype, case.stats
        self.register_buffer("others", 1 - torch.eye(PEOPLE))
        self.register_buffer("sway", torch.tensor([1, 0.4, 0.4, 0.6]) * self.config.sway)
        self.register_buffer("warp", torch.tensor([0.5, 1, 0.25, 0.25, 1]) * self.config.warp)
        self.register_buffer("across", torch.tensor([1.0, 0]))

    def forward(self, w: Weights, batch: dict[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
        config, mask, size = self.config, batch["mask"], batch["size"][:, None, None]
        boxes, there = batch["boxes"], mask[..., None]
        both = there & mask[..., None, :]
        if "appearance" in self.stats:
            x = self.dense(w, "appearance", self.standard("appearance", batch["box_features"]))
            x = x.relu() * there
        else:
            boxes = self.disturbed(boxes, size, batch)
            cues, right = geometry(boxes, size, mask)
            cues = dropout(self.standard("geometry", cues), config.cue_dropout, batch)
            x = self.dense(w, "geometry_out", self.dense(w, "geometry", cues).relu()).relu() * there
            x = self.teams(w, x, torch.stack([mask & right, mask & ~right], 2)) * there
        centres = (boxes[..., :2] + boxes[..., 2:]) / (2 * size[..., :1])

        near = both & (distances(centres) <= config.reach**2)
        graph = cosines(x).masked_fill(~near, -1e9).softmax(-1) * there
        states = self.dense(w, "individuals/gcn", graph.to(x.dtype) @ x).relu()
        states = states + self.sub_groups(w, x, centres, batch, both)
        return self.heads(w, (states + x if config.residual else states).float(), batch)

    def dense(self, w: Weights, name: str, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype, bias = dtype or self.dtype, w.get(f"{name}/bias")
        kernel, bias = w[f"{name}/kernel"].to(dtype), None if bias is None else bias.to(dtype)
        return functional.linear(x.to(dtype), kernel.T, bias)

    def standard(self, name: str, x: Tensor) -> Tensor:
        return (x - self.stats[name]["mean"]) / self.stats[name]["std"]

    def disturbed(self, boxes: Tensor, size: Tensor, batch: dict[str, Any]) -> Tensor:
        def noise(*shape: int) -> Tensor:
            drawn = 2 * torch.rand(shape, device=boxes.device) - 1
            return drawn * (batch["seed"] != 0).view(-1, 1, 1, 1)

        centre, sides = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
        sway, warp = noise(*boxes.shape) * self.sway, noise(len(boxes), 1, 1, 5) * self.warp
        centre = (centre + sway[..., :2] * sides[..., 1:] - size / 2) * warp[..., :2].exp()
        centre = centre + size / 2 + centre[..., 1:] * warp[..., 4:] * self.across
        sides = sides * (sway[..., 2:3] + sway[..., 3:] * self.across + warp[..., 2:4]).exp()
        jitter = noise(*boxes.shape) * self.config.jitter * sides.tile(2)
        moved = torch.cat([centre - sides / 2, centre + sides / 2], -1) + jitter
        return torch.where((batch["seed"] != 0).view(-1, 1, 1, 1), moved, boxes)

    def teams(self, w: Weights, x: Tensor, teams: Tensor) -> Tensor:
        shares = (teams / teams.sum(-1, keepdim=True).clamp(min=1)).to(x.dtype)
        summary = torch.cat([(x[:, :, None] * teams[..., None]).amax(-2), shares @ x], -1)
        heard = self.dense(w, "teams_0/teams", torch.cat([summary, summary.flip(2)], -1))
        return x + (self.dense(w, "teams_0/own", x) + teams.mT.to(x.dtype) @ heard).relu()

    def sub_groups(
        self, w: Weights, x: Tensor, centres: Tensor, batch: dict[str, Any], both: Tensor
    ) -> Tensor:
        config, mask, positions = self.config, batch["mask"], self.standard("centre", centres)
        hidden = self.dense(w, "sub_groups/position", positions).relu()
        similarity = cosines(x + self.dense(w, "sub_groups/position_out", hidden))
        alpha = (w["sub_groups/theta"].tanh() + 1) / 2
        near = (-distances(positions) / 2).exp()
        relations = alpha * (similarity.tanh() + 1) / 2 + (1 - alpha) * near
        kept = dropout(mask.float(), config.node_dropout, batch) > 0
        relations = relations * (
            kept[..., None] & kept[..., None, :] & (relations >= config.threshold)
        )

        largest = nearest(similarity, both, max(config.scales))
        projected = self.dense(w, "sub_groups/between", x)
        partners = (mask.sum(-1) - 1).clamp(min=1)[..., None, None]
        heard = []
        for size in config.scales:
            chosen = largest[..., :size, :]
            count = chosen.sum((-2, -1)).clamp(min=1)[..., None]
            star = torch.cat([1 / count, (2 * count).rsqrt().expand(*mask.shape, size - 1)], -1)
            step = self.pooled if config.pool_first else self.each
            heard.append(step(projected, relations, chosen, (star / partners)[..., None]))
        return self.dense(w, "sub_groups/star", torch.stack(heard)).relu().mean(0)

    def each(self, x: Tensor, relations: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """All pairs of sub-groups in one batched product."""
        blocks = torch.einsum("ctaim,ctmn,ctbjn->ctbaij", chosen, relations, chosen)
        blocks = blocks * (blocks.sum(-1, True) * blocks.sum(-2, True) + 1e-5).rsqrt()
        blocks = blocks * weights[:, :, None] * self.others[..., None, None]
        members = (chosen.flatten(2, 3).to(x.dtype) @ x).unflatten(2, chosen.shape[2:4])
        states = (blocks.flatten(3, 4).to(x.dtype) @ members).relu()
        return states.unflatten(3, chosen.shape[2:4]).sum((2, 4))

    def pooled(self, x: Tensor, relations: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        inside, flat = chosen.sum(-2), chosen.flatten(2, 3)
        by_column = (inside @ relations + 1e-5).rsqrt()
        partners = (flat @ by_column.mT).view(chosen.shape) * self.others[:, None]
        scale = (partners.flatten(2, 3) @ inside).view(chosen.shape) * by_column[..., None, :]
        heard = (flat @ relations).view(chosen.shape) * scale * weights
        return (heard.flatten(2, 3).to(x.dtype) @ x).relu().unflatten(2, chosen.shape[2:4]).sum(3)

    def heads(
        self, w: Weights, states: Tensor, batch: dict[str, Any]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """A player keeps their slot through a clip, so a track's mean is a mean over frames."""
        config, there = self.config, batch["mask"][..., None]
        head = partial(self.dense, w, dtype=torch.float32)
        people = dropout(states, config.dropout, batch)
        if config.pooling == "soft":
            activity = head("head_0", people).masked_fill(~there, -1e9).logsumexp(2)
        else:
            activity = head("head_0", dropout((states * there).amax(2), config.dropout, batch))
        action = head("head_1", people).mean(1, keepdim=True).expand(*states.shape[:3], -1)
        loss, scores = 0, {}
        for name, logits, weight in (
            ("activity", activity.mean(1), 1),
            ("action", action, config.action_weight),
        ):
            values = -(logits.log_softmax(-1) * batch["labels"][name]).sum(-1)
            loss = loss + weight * mean_loss(values, batch["labelled"][name].float())
            scores[name] = logits.detach().softmax(-1)
        return loss, scores
