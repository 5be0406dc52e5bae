"""Trains any model's PyTorch twin as the product does, on a case that the product exported.

A twin is one module of this folder, with:

- `WORKLOADS`: a `Workload` by name.
- `Network(case)`: a `torch.nn.Module` whose `forward(weights, batch)` gives the loss and the scores
  of each label group. `weights` has the product's names and shapes ("head/kernel": [in, out]).
  `batch` is a dict with the fields of the product's batch, and `state` if examples own one.
- Optionally `Network.prepared(batch)`, for what is computed once and not timed.
"""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Weights = dict[str, Tensor]
EXAMPLES = "examples"
FEATURES = ("box_features", "frame_features", "pair_features", "vectors")


@dataclass(frozen=True)
class Workload:
    preset: str
    write: Callable[[Path, bool], None]  # a dataset at that path, tiny or not
    settings: dict[str, Any] = field(default_factory=dict)
    tiny: dict[str, Any] = field(default_factory=dict)  # further settings under --tiny
    on_cpu: dict[str, Any] = field(default_factory=dict)  # and on a CPU
    stage: int = 0


@dataclass
class Case:
    """What a twin knows of the run. Its arrays are on the device."""

    config: Any
    spec: Any
    stage: int
    dtype: torch.dtype  # of the product's activations
    device: torch.device
    stats: dict[str, dict[str, Tensor]]  # `mean` and `std`
    buffers: dict[str, Tensor]


def dropout(x: Tensor, rate: float, batch: dict[str, Any]) -> Tensor:
    """As in the product, a seed of 0 keeps all. So the program that is timed is the one checked."""
    if not rate:
        return x
    own = (rate * (batch["seed"] != 0)).view(-1, *[1] * (x.ndim - 1))
    return (x * ((torch.rand(x.shape, device=x.device) >= own) / (1 - own))).to(x.dtype)


def mean_loss(values: Tensor, weights: Tensor) -> Tensor:
    """One `LossTerm` of the product's loss."""
    return (values * weights).sum() / weights.sum().clamp(min=1e-30)


def relative_error(ours: list[Tensor], theirs: list[Tensor]) -> float:
    a, b = (torch.cat([x.detach().cpu().double().flatten() for x in xs]) for xs in (ours, theirs))
    return float((a - b).norm() / b.norm().clamp(min=1e-30))


def captured(steps: list[Callable], forget: Callable[[], None]) -> list[Callable]:
    """One CUDA graph for each batch, which spares the copy into a graph's own input."""

    def replay(graph: torch.cuda.CUDAGraph, outputs: Any) -> Any:
        graph.replay()
        return outputs

    stream, pool, replays = torch.cuda.Stream(), torch.cuda.graph_pool_handle(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for step in steps * 2:
            step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    for step in steps:
        graph = torch.cuda.CUDAGraph()
        forget()
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            outputs = step()
        replays.append(partial(replay, graph, outputs))
    return replays


class Twin:
    """`form` is `eager` or `compiled`, which on a GPU also makes the whole step one CUDA graph."""

    def __init__(self, module: str, exported: dict[str, Any], form: str) -> None:
        self.on_gpu = exported["platform"] == "gpu"
        device = self.device = torch.device("cuda" if self.on_gpu else "cpu")
        dtype, self.train = getattr(torch, exported["precision"]), exported["config"].train
        own = tree_map_only(
            np.ndarray, lambda x: torch.tensor(x, device=device), exported["arrays"]
        )
        facts = (exported[key] for key in ("config", "spec", "stage"))
        self.case = Case(*facts, dtype, device, own["stats"], own["buffers"])
        network = import_module(module).Network(self.case).to(device)
        self.batches = [self._prepared(network, batch) for batch in own["batches"]]
        self.weights, self.examples, self.expected = own["params"], own["examples"], own["expected"]
        self.turns = exported["turns"]
        self.optimizers = [self._optimizers(turn) for turn in self.turns]

        compiles = form == "compiled"
        self.forward = (
            torch.compile(network, fullgraph=True, dynamic=False) if compiles else network
        )
        start = time.perf_counter()
        self.errors = self._errors()
        steps = [partial(self._step, batch) for batch in self.batches]
        self._steps = itertools.cycle(
            captured(steps, self._forget) if compiles and self.on_gpu else steps
        )
        self.run(1)
        self.compile_seconds = time.perf_counter() - start

    def check(self) -> dict[str, Any]:
        """Relative errors against the product, from the same weights and without randomness."""
        return {
            "errors": self.errors,
            "precision": str(self.case.dtype).removeprefix("torch."),
            "compile_seconds": self.compile_seconds,
            "versions": {"torch": str(torch.__version__)},
        }

    def run(self, count: int) -> None:
        for step in itertools.islice(self._steps, count):
            self._loss = step()
        torch.get_device_module(self.device).synchronize()

    def rest(self) -> None:
        if not self._loss.isfinite():
            raise FloatingPointError("The run diverged.")
        torch.cuda.empty_cache()

    def _prepared(self, network: torch.nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        for key in batch.keys() & FEATURES:
            batch[key] = tree_map_only(Tensor, lambda x: x.to(self.case.dtype), batch[key])
        return network.prepared(batch) if hasattr(network, "prepared") else batch

    def _moving(self, turn: list[str]) -> Weights:
        return {k: x.requires_grad_() for k, x in self.weights.items() if _group(k) in turn}

    def _optimizers(self, turn: list[str]) -> list[torch.optim.Optimizer]:
        train, kinds = self.train, {"adam": {}, "sgd": {}}
        for name, x in self._moving(turn).items():
            rate = train.learning_rates.get(_group(name), train.learning_rate)
            alike = kinds[train.optimizers.get(_group(name), train.optimizer)]
            alike.setdefault((rate, train.weight_decay * (x.ndim > 1)), []).append(x)
        makers = {
            "adam": partial(torch.optim.AdamW, fused=True, capturable=self.on_gpu),
            "sgd": partial(torch.optim.SGD, fused=True, momentum=train.momentum),
        }
        return [
            makers[kind]([{"params": p, "lr": r, "weight_decay": d} for (r, d), p in alike.items()])
            for kind, alike in kinds.items()
            if alike
        ]

    def _turn(self, turn: list[str], batch: dict[str, Any]) -> tuple[Tensor, Weights, Any]:
        """Leaves the turn's gradients in its weights, and in the state that it returns."""
        self._forget()
        weights = {k: x if _group(k) in turn else x.detach() for k, x in self.weights.items()}
        if self.examples is not None:
            state = self.examples[batch["example"]].requires_grad_(EXAMPLES in turn)
            batch = batch | {"state": state}
        loss, scores = self.forward(weights, batch)
        loss.backward()
        return loss.detach(), scores, batch.get("state")

    def _step(self, batch: dict[str, Any]) -> Tensor:
        train = self.train
        for turn, optimizers in zip(self.turns, self.optimizers, strict=True):
            loss, _, state = self._turn(turn, batch)
            for optimizer in optimizers:
                optimizer.step()
            if EXAMPLES in turn:
                rate = train.learning_rates.get(EXAMPLES, train.learning_rate) * train.batch_size
                self.examples.index_add_(0, batch["example"], state.grad, alpha=-rate)
        return loss

    def _errors(self) -> dict[str, float]:
        batch = self.batches[0] | {"seed": torch.zeros_like(self.batches[0]["seed"])}
        expected, errors = self.expected, {}
        for turn in self.turns:
            loss, scores, state = self._turn(turn, batch)
            ours = {name: x.grad for name, x in self._moving(turn).items()}
            ours |= {EXAMPLES: state.grad} if EXAMPLES in turn else {}
            for group in turn:
                theirs = {k: x for k, x in expected["gradients"].items() if _group(k) == group}
                own = [0 * x if ours[k] is None else ours[k] for k, x in theirs.items()]
                errors[f"gradients/{group}"] = relative_error(own, list(theirs.values()))
        errors["loss"] = relative_error([loss], [expected["loss"]])
        for name, ours in scores.items():  # none, if training scores only a sample
            known, theirs = batch["labelled"][name], expected["scores"][name]
            errors[f"scores/{name}"] = relative_error([ours[known]], [theirs[known]])
        return errors

    def _forget(self) -> None:
        for x in self.weights.values():
            x.grad = None


def _group(name: str) -> str:
    return name.partition("/")[0]
