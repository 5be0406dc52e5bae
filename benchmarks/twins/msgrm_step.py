"""The twin's training step in each of its forms, on a case that the product exported."""

import itertools
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._inductor.compile_fx  # slow to import, and no part of the compile time
from safetensors import safe_open
from torch import Tensor

from benchmarks.twins.harness import captured, relative_error
from benchmarks.twins.msgrm import MSGRM, Batch, GeometricMSGRM, Weights, cosine_distances
from benchmarks.workloads import FORMS

MAX_BATCHES = 16  # taken in turn, so that none stays in the cache
# Keeps float16 gradients from underflowing. Adam ignores it, once its epsilon is scaled too.
LOSS_SCALE = 256.0


def _transposed(x: Tensor) -> Tensor:
    """Between Flax's [members, in, out] and PyTorch's [members, out, in]."""
    return x.mT.contiguous() if x.ndim == 3 else x


class Twin:
    def __init__(self, case: Path, form: str, backend: str = "inductor") -> None:
        self.form, self.file = FORMS[form], safe_open(case, "pt")
        settings = json.loads(self.file.metadata()["settings"])
        self.on_gpu = settings["platform"] == "gpu"
        self.device = torch.device("cuda" if self.on_gpu else "cpu")
        self.dtype = getattr(torch, self.form.precision or settings["precision"])
        # PyTorch gives only float16 to cuDNN's persistent kernels.
        halved = self.on_gpu and self.dtype == torch.bfloat16 and not self.form.vmap
        self.lstm_dtype = getattr(torch, self.form.lstm) if halved else self.dtype
        self.runs = settings["members"] if self.form.vmap else 1

        self.model = self._model(settings)
        self.batches = self._batches(settings["people"])
        self.params = {k: x.requires_grad_() for k, x in self.stored("params/").items()}
        stats = {f"stats/{k}": x for k, x in self.stored("stats/").items()}
        self.weights = self.params | stats
        self.optimizer = torch.optim.Adam(
            self.params.values(),
            settings["learning_rate"],
            eps=1e-8 * LOSS_SCALE,
            fused=True,
            capturable=self.on_gpu,
        )
        self.forward = self._forward(backend)
        self.lstm_backward = "unrolled"

        start = time.perf_counter()
        steps = [partial(self._step, batch) for batch in self.batches]
        if self.on_gpu and self.form.captured:
            steps = captured(steps, self.optimizer.zero_grad)
        steps[0]()
        self._wait()
        self.compile_seconds = time.perf_counter() - start
        self._steps = itertools.cycle(steps)
        self._restart()

    def stored(self, prefix: str) -> Weights:
        """The file's arrays under `prefix`: of all members under `vmap`, and else of the first."""
        names = [name for name in self.file.keys() if name.startswith(prefix)]  # noqa: SIM118
        arrays = {n.removeprefix(prefix): _transposed(self.file.get_tensor(n)) for n in names}
        return {
            name: (x if self.form.vmap else x[0]).to(self.device, copy=True)
            for name, x in arrays.items()
        }

    def check(self) -> dict[str, Any]:
        """Takes the first step, and compares its logits and gradients with the product's."""
        if self.on_gpu and not self.form.captured:
            torch.cuda.reset_peak_memory_stats()
        logits, gradients = next(self._steps)()
        theirs, expected = self.stored("gradients/"), self.file.get_tensor("logits")
        errors = {"logits": relative_error([logits], [expected[: self.runs]])}
        for group in sorted({name.split("/")[0] for name in theirs}):
            names = [name for name in theirs if name.split("/")[0] == group]
            errors[f"gradients/{group}"] = relative_error(
                [gradients[name] / LOSS_SCALE for name in names], [theirs[name] for name in names]
            )
        data = sum(x.nbytes for batch in self.batches for x in batch[:-1])
        return {
            "errors": errors,
            "precision": str(self.dtype).removeprefix("torch."),
            "lstm": f"{self.lstm_dtype}, {self.lstm_backward}",
            "runs": self.runs,
            "compile_seconds": self.compile_seconds,
            "data_mib": data / 2**20,
            "device_peak_mib": torch.cuda.max_memory_allocated() / 2**20 if self.on_gpu else None,
            "versions": {"torch": str(torch.__version__), "cudnn": torch.backends.cudnn.version()},
        }

    def run(self, count: int) -> None:
        for step in itertools.islice(self._steps, count):
            self._logits, _ = step()
        self._wait()

    def rest(self) -> None:
        """Leaves the device's memory to the other contenders."""
        if not self._logits.isfinite().all():
            raise FloatingPointError("The run diverged.")
        torch.cuda.empty_cache()

    def _model(self, settings: dict[str, Any]) -> MSGRM:
        return (GeometricMSGRM if self.form.edges else MSGRM)(settings, self.device)

    def _with_edges(self, batch: Batch, step: int, member: int) -> Batch:
        return self.model.with_edges(batch) if self.form.edges else batch

    def _batches(self, people: int) -> list[Batch]:
        names = ("boxes", "mask", "frames", "frame_mask", "labels")
        stored = [self.file.get_tensor(f"batches/{name}") for name in names]  # [steps, members]

        def batch(step: int, member: int) -> Batch:
            boxes, mask, frames, frame_mask, labels = (
                x[step, member].to(self.device, copy=True) for x in stored
            )
            distances = cosine_distances(boxes[:, :, :people])
            frames = frames.transpose(0, 1).contiguous().to(self.lstm_dtype)
            made = Batch(boxes.to(self.dtype), mask, distances, frames, frame_mask, labels)
            return self._with_edges(made, step, member)

        steps, members = map(range, stored[0].shape[:2])
        if self.form.vmap:
            grids = ([batch(step, member)[:-1] for member in members] for step in steps)
            return [Batch(*map(torch.stack, zip(*grid, strict=True))) for grid in grids]
        return [batch(s, m) for m, s in list(itertools.product(members, steps))[:MAX_BATCHES]]

    def _forward(self, backend: str) -> Callable[[Batch], tuple[Tensor, Tensor]]:
        def compiled(function: Callable) -> Callable:
            if not self.form.compile:
                return function
            options = {"mode": self.form.compile} if backend == "inductor" else {}
            return torch.compile(
                function, fullgraph=True, dynamic=False, backend=backend, **options
            )

        model, weights = self.model, self.weights
        if self.form.vmap:

            def member(own: Weights, arrays: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
                return model.unrolled(own, Batch(*arrays))

            def members(stacked: Weights, arrays: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
                losses, logits = torch.func.vmap(member)(stacked, arrays)
                return losses.sum(), logits

            grid = compiled(members)
            return lambda batch: grid(weights, batch[:-1])

        buffer, after_lstm, graph, head = map(
            compiled, (model.lstm_weights, model.after_lstm, model.graph, model.head)
        )

        def lstm(batch: Batch) -> Tensor:
            sequence = model.lstm(buffer(weights, self.lstm_dtype), batch.frames)
            self.lstm_backward = sequence.grad_fn.name()  # shows whether cuDNN ran
            return sequence

        if not self.form.side_stream:
            return lambda batch: after_lstm(weights, batch, lstm(batch))

        streams = torch.get_device_module(self.device)  # on a CPU, these do nothing
        side = streams.Stream(priority=-1)

        def side_by_side(batch: Batch) -> tuple[Tensor, Tensor]:
            """Autograd runs each backward operation on the stream of its forward one."""
            side.wait_stream(streams.current_stream())
            with streams.stream(side):
                sequence = lstm(batch)
            nodes, states = graph(weights, batch)
            streams.current_stream().wait_stream(side)
            return head(weights, batch, nodes, states, sequence)

        return side_by_side

    def _step(self, batch: Batch) -> tuple[Tensor, Weights]:
        self.optimizer.zero_grad()
        loss, logits = self.forward(batch)
        (loss * LOSS_SCALE).backward()
        self.optimizer.step()
        return logits.detach(), {name: x.grad for name, x in self.params.items()}

    @torch.no_grad()
    def _restart(self) -> None:
        """Undoes the warm-up in place, as the graphs hold these addresses."""
        for name, initial in self.stored("params/").items():
            self.params[name].copy_(initial)
            for moment in self.optimizer.state[self.params[name]].values():
                moment.zero_()

    def _wait(self) -> None:
        torch.get_device_module(self.device).synchronize()
