"""The film tagger's two training steps in PyTorch, with the triplet loss.

The corrector's twin draws its questions and searches the catalogue within the step, as the product
does, from the same hash of the seeds.
"""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import jaxsocial
from benchmarks.film_scale import write_films
from benchmarks.twins.harness import Case, Weights, Workload, dropout, mean_loss

# Copies of the product's constants, whose modules would import JAX into the twin's process.
HELD_OUT, LOSES_VIEW, LOST_VIEW, DRAWN, TITLE, COUNT = range(1, 7)
CAST, WRONG, STRANGER, OFFERED, MASKED, NEGATIVES = range(7, 13)
BITS = 0xFFFFFFFF


def write(path: Path, tiny: bool) -> None:
    """The paper's 240 titles, with about ten actors each."""
    sizes = (20, 40, 5, 60, 8) if tiny else (240, 1200, 240, 2400, 1024)
    jaxsocial.prepare(
        "films", **write_films(path.with_name(f"{path.name}.files"), *sizes), out=path
    )


_TINY = {
    "train.batch_size": 16,
    "model.width": 8,
    "model.layers": 1,
    "model.heads": 2,
    "model.features": 4,
    "model.corrector_width": 6,
    "model.corrector_layers": 1,
    "model.corrector_heads": 4,
}
WORKLOADS = {
    f"{preset}_{part}": Workload(f"film_tagger/{preset}", write, tiny=_TINY, stage=stage)
    for preset in ("paper", "default")
    for stage, part in enumerate(("tagger", "corrector"))
}


def integers(seed: Tensor, stream: int, count: int, below: Any) -> Tensor:
    state = seed[:, None]
    for value in (stream, torch.arange(count, device=seed.device)):
        state = (state * 0x1E3779B1 + (state << 31) + value + 0x7F4A7C15) & BITS
        for shift, factor in ((16, 0x05EBCA6B), (13, 0x42B2AE35)):
            state = state ^ (state >> shift)
            state = (state * factor + (state << 31)) & BITS  # each factor's top bit goes apart
        state = state ^ (state >> 16)
    return (state >> 1) % below


def happens(seed: Tensor, stream: int, count: int, rate: float) -> Tensor:
    return integers(seed, stream, count, 1 << 24) < rate * (1 << 24)


def distinct(numbers: Tensor) -> Tensor:
    return numbers.masked_fill((numbers[:, :, None] == numbers[:, None]).tril(-1).any(-1), -1)


def span(starts: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    start = starts[rows.clamp(min=0)]
    return start, starts[rows + 1] - start


class Network(torch.nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case, self.config, self.buffers = case, case.config.model, case.buffers
        self.levels = list(case.spec.schema.labels)
        lengths = self.buffers["film_starts"].diff()
        self.titles, self.actors = len(self.buffers["cast_starts"]) - 1, len(lengths)
        # Each role as one ascending number, for `searchsorted`.
        self.roles = torch.repeat_interleave(lengths) * self.titles + self.buffers["films"]
        self.reach = min(self.config.training_reach, int(lengths.topk(self.config.actors)[0].sum()))
        self.largest_cast = int(self.buffers["cast_starts"].diff().max())

    def prepared(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {"classes": {k: hot.long().argmax(-1) for k, hot in batch["labels"].items()}}

    def forward(self, weights: Weights, batch: dict[str, Any]) -> tuple[Tensor, dict]:
        return (self.corrector if self.case.stage else self.tagger)(weights, batch), {}

    def dense(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        kernel, bias = weights[f"{name}/kernel"], weights.get(f"{name}/bias")
        dtype = self.case.dtype
        return functional.linear(
            x.to(dtype), kernel.to(dtype).T, bias if bias is None else bias.to(dtype)
        )

    def encoder(
        self, weights: Weights, name: str, x: Tensor, visible: Tensor, layers: int, heads: int
    ) -> Tensor:
        def norm(part: str, x: Tensor) -> Tensor:
            scale, bias = (weights[f"{name}/{part}/{key}"].to(x.dtype) for key in ("scale", "bias"))
            return functional.layer_norm(x, x.shape[-1:], scale, bias)

        x, dense = x.to(self.case.dtype), partial(self.dense, weights)
        visible = visible | torch.eye(x.shape[1], dtype=torch.bool, device=x.device)
        for i in range(layers):
            projected = dense(f"{name}/qkv{i}", norm(f"attention_norm{i}", x))
            query, key, value = projected.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(query, key, value, visible)
            x = x + dense(f"{name}/out{i}", mixed.transpose(1, 2).flatten(2))
            x = x + dense(f"{name}/down{i}", dense(f"{name}/up{i}", norm(f"mlp_norm{i}", x)).relu())
        return norm("norm", x).float()

    def tagger(self, weights: Weights, batch: dict[str, Any]) -> Tensor:
        config, dense, seed = self.config, partial(self.dense, weights), batch["seed"]
        tokens, views = [], sorted(batch["vectors"])
        for number, name in enumerate(views):
            x = functional.normalize(batch["vectors"][name].float(), dim=-1).sum(1)
            x = functional.normalize(x, dim=-1) * x.shape[-1] ** 0.5
            if config.standardize:
                x = (x - self.case.stats[name]["mean"]) / self.case.stats[name]["std"]
            x = dropout(x, config.dropout, batch)
            tokens.append(x if x.shape[-1] == config.width else dense(f"tagger/view{number}", x))
        present = torch.stack([batch["present"][name].any(1) for name in views], 1)
        lost = integers(seed, LOST_VIEW, 1, len(views)) == torch.arange(
            len(views), device=seed.device
        )
        left = present & ~(
            lost & happens(seed, LOSES_VIEW, 1, config.view_dropout) & (seed != 0)[:, None]
        )
        present = torch.where(left.any(1, keepdim=True), left, present)
        x = torch.stack([x.float() for x in tokens], 1) + weights["tagger/kinds"]
        x = self.encoder(
            weights, "tagger/fusion", x, present[:, None, None], config.layers, config.heads
        )
        shared = (x * present[..., None]).sum(1) / present.sum(1, keepdim=True).clamp(min=1)
        if config.hidden:
            shared = functional.gelu(dense("tagger/shared", shared), approximate="tanh")

        counts, slot = (
            self.buffers["title_counts"],
            self.buffers["slots"][batch["classes"]["title"]],
        )
        held_out = happens(batch["example"], HELD_OUT, 1, config.held_out)[:, 0] & (
            counts[slot] >= 3
        )
        loss, share = 0, config.similarity_weight
        for number, name in enumerate(self.levels):
            truth = slot if name == "title" else batch["classes"][name]
            learned = batch["labelled"][name] & ~held_out
            features = dense(f"tagger/features{number}", shared) if config.hidden else shared
            logits = dense(f"tagger/head{number}", features).float()
            errors = functional.cross_entropy(logits, truth, reduction="none")
            loss = loss + (1 - share) * mean_loss(errors, learned)

            similar = functional.normalize(dense(f"tagger/similar{number}", shared).float(), dim=-1)
            distance, alike = 2 - 2 * similar @ similar.T, truth[:, None] == truth
            other = learned & (batch["example"][:, None] != batch["example"])
            positive, negative = other & alike, other & ~alike
            gap = (distance * positive).amax(-1) - distance.masked_fill(~negative, 4).amin(-1)
            anchors = learned & positive.any(-1) & negative.any(-1)
            loss = loss + share * mean_loss((gap + config.triplet_margin).relu(), anchors)

        sharpness, uniform = 20 * weights["tagger/calibration"]
        sharp = (logits.detach() * sharpness.exp()).masked_fill(counts == 0, -1e30).softmax(-1)
        uniform = (uniform - 6).sigmoid()
        chance = (1 - uniform) * sharp.gather(1, slot[:, None])[:, 0] + uniform / (counts > 0).sum()
        return loss + mean_loss(-chance.log(), held_out)

    def rarest_first(self, actors: Tensor) -> Tensor:
        lengths = torch.where(
            actors >= 0, span(self.buffers["film_starts"], actors)[1], self.titles + 1
        )
        return actors.gather(1, (lengths * self.actors + actors).argsort(-1))

    def question(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        config, buffers, seed = self.config, self.buffers, batch["seed"]
        actors, slots = self.rarest_first(batch["ids"]["actors"])[:, : config.actors], config.actors
        drawn = happens(seed, DRAWN, 1, config.drawn) | (actors[:, :1] < 0)
        any_title = buffers["with_cast"][integers(seed, TITLE, 1, len(buffers["with_cast"]))]
        start, size = span(buffers["cast_starts"], any_title)
        cast = buffers["cast"][start + integers(seed, CAST, slots, size)]
        unseen = torch.arange(slots, device=seed.device) > integers(seed, COUNT, 1, 4)
        actors = torch.where(drawn, cast.masked_fill(unseen, -1), actors)
        wrong = happens(seed, WRONG, slots, config.wrong) & (actors >= 0)
        actors = torch.where(wrong, integers(seed, STRANGER, slots, self.actors), actors)
        title = torch.where(drawn, any_title, batch["classes"]["title"][:, None])
        return title, self.rarest_first(distinct(actors))

    def gather(self, actors: Tensor, seed: Tensor) -> tuple[Tensor, Tensor]:
        """Random titles and the actors' own, with each actor's billing in each."""
        offered = distinct(integers(seed, OFFERED, self.config.candidates, self.titles))
        start, length = span(self.buffers["film_starts"], actors)
        end, place = length.cumsum(-1), torch.arange(self.reach, device=seed.device)
        owner = (place[:, None] >= end[:, None]).sum(-1)
        at = place + (start + length - end).gather(1, owner.clamp(max=actors.shape[1] - 1))
        listed = self.buffers["films"][at.clamp(max=len(self.roles) - 1)].masked_fill(
            place >= end[:, -1:], -1
        )
        titles = torch.cat([offered, listed], 1)
        wanted = actors[:, None] * self.titles + titles[:, :, None]
        at = torch.searchsorted(self.roles, wanted).clamp(max=len(self.roles) - 1)
        billing = self.buffers["billing"][at].masked_fill(self.roles[at] != wanted, -1)
        earlier = torch.arange(actors.shape[1], device=seed.device) < owner[..., None]
        repeated = ((billing[:, offered.shape[1] :] >= 0) & earlier).any(-1)
        repeated = repeated | (listed[:, :, None] == offered[:, None]).any(-1)
        titles = torch.cat([offered, listed.masked_fill(repeated, -1)], 1)
        return titles, billing.masked_fill(titles[..., None] < 0, -1)

    def corrector(self, weights: Weights, batch: dict[str, Any]) -> Tensor:
        config, seed, count = self.config, batch["seed"], self.config.candidates
        title, actors = self.question(batch)
        titles, billing = self.gather(actors, seed)
        hits, size = (
            (billing >= 0).sum(-1),
            span(self.buffers["cast_starts"], titles)[1].clamp(min=1),
        )
        worth = math.log((1 - config.doubt) / config.doubt * self.actors)
        flat = torch.where(titles >= 0, -math.log(self.titles), -math.inf)
        by_evidence = flat + (hits * worth - size.log()) * (hits > 0)
        places = by_evidence.argsort(dim=-1, descending=True, stable=True)[:, :count]
        billing = billing.gather(1, places[..., None].expand(-1, -1, actors.shape[1]))
        chosen, hits, size = (x.gather(1, places) for x in (titles, hits, size))

        real = torch.cat([chosen, actors], 1) >= 0
        upper = functional.pad(billing >= 0, (count, 0, 0, actors.shape[1]))
        neighbours, heads = upper | upper.mT, config.corrector_heads
        is_local = (torch.arange(heads, device=seed.device) + 0.5 < config.local * heads)[
            :, None, None
        ]

        def states(tokens: Tensor, neighbours: Tensor) -> Tensor:
            visible = torch.where(is_local, neighbours[:, None], real[:, None, None])
            return self.encoder(
                weights, "corrector/encoder", tokens, visible, config.corrector_layers, heads
            )

        loss = 0
        if config.tokens == "learned":
            table, kinds = weights["corrector/table"], weights["corrector/kinds"]
            nodes = torch.cat([chosen, actors + self.titles], 1).clamp(min=0)
            own = functional.embedding(nodes, table)
            tokens = torch.cat([own[:, :count] + kinds[0], own[:, count:] + kinds[1]], 1)
            hidden = real & happens(seed, MASKED, nodes.shape[1], config.masked)
            edges = neighbours & ~hidden[:, None] & ~hidden[:, :, None]
            guessed = states(torch.where(hidden[..., None], kinds[2], tokens), edges)
            others = integers(seed, NEGATIVES, config.negatives, len(table))
            wrong = guessed @ functional.embedding(others, table).mT
            wrong = wrong.masked_fill(others[:, None] == nodes[:, :, None], -math.inf)
            logits = torch.cat([(guessed * own).sum(-1, keepdim=True), wrong], -1)
            loss = mean_loss(-logits.log_softmax(-1)[..., 0], hidden)
        else:
            seen = (actors >= 0).sum(-1, keepdim=True).clamp(min=1)
            billed = billing.clamp(min=0).log1p().sum(-1) / hits.clamp(min=1)
            of_titles = torch.stack(
                [size.log(), hits.log1p(), hits / seen, hits / size, billed], -1
            )
            films = span(self.buffers["film_starts"], actors)[1]
            of_actors = torch.stack([films.log1p(), seen.log().expand_as(films)], -1)
            parts = ("corrector/of_titles", of_titles), ("corrector/of_actors", of_actors)
            tokens = torch.cat([self.dense(weights, *part) for part in parts], 1)

        gain = states(tokens, neighbours)[:, :count] @ weights["corrector/head"]
        if config.evidence:
            bound = 0.49 * (worth - math.log(self.largest_cast))
            gain = bound * (gain / bound).tanh() * (hits > 0)
        logits = (by_evidence if config.evidence else flat).scatter_add(1, places, gain)
        rest = (1 - (titles >= 0).sum(-1, keepdim=True) / self.titles).clamp(min=1e-30).log()
        is_truth = titles == title
        right = torch.where(
            is_truth.any(-1), logits.masked_fill(~is_truth, 0).sum(-1), -math.log(self.titles)
        )
        return loss + (torch.cat([logits, rest], 1).logsumexp(-1) - right).mean()
