"""The product's side: the step that `jaxsocial train` runs, and a large matrix product."""

import dataclasses
import itertools
import json
import platform
import tempfile
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from jaxsocial.training.grid import measure_moments
from jaxsocial.training.placement import training_program
from safetensors.numpy import save_file

import jaxsocial
from benchmarks.workloads import Workload
from jaxsocial.config.files import load_config
from jaxsocial.config.schema import Config
from jaxsocial.core.backend import default_dtype
from jaxsocial.data.folds import split_rows
from jaxsocial.data.store import Dataset, is_dataset
from jaxsocial.models.msgrm.config import sliding_scales
from jaxsocial.runtime.devices import make_mesh
from jaxsocial.runtime.resources import available_cores
from jaxsocial.sources.synthetic import GROUP
from jaxsocial.training.commands import task_for
from jaxsocial.training.constants import constants_of, fit_buffers
from jaxsocial.training.evaluation import paced

PRESET = "msgrm/benchmark"
ENDLESS = 1 << 30  # steps


def machine() -> dict[str, Any]:
    return {
        "platform": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "cores": available_cores(),
        "versions": {"python": platform.python_version(), "jax": jax.__version__},
    }


def synthetic(workload: Workload, path: Path) -> Dataset:
    if not is_dataset(path):
        jaxsocial.prepare("synthetic", out=path, **workload.data())
    return Dataset(path)


class Stepper:
    """A stage's step. Each member has its own seed, and so its own weights and batches."""

    def __init__(self, config: Config, dataset: Dataset, members: int = 1, stage: int = 0) -> None:
        self.config, self.stage, task = config, stage, task_for(config, dataset)
        mesh = make_mesh(members, jax.devices()[:1])  # one device, as for the twins
        self.program = program = training_program(task, dataset, members, mesh)
        self.rows = [split_rows(dataset, config.data)["train"]] * members

        start = time.perf_counter()
        _ = program.steps
        self.compile_seconds = time.perf_counter() - start

        buffers, examples = fit_buffers(config, task.spec, dataset, self.rows[0]), len(self.rows[0])
        own = [
            constants_of(dataclasses.replace(config, seed=seed), examples, stats, buffers)
            for seed, stats in enumerate(measure_moments(program, self.rows))
        ]
        self.constants = program.stack(own)
        begun = program.stack([constants.bounds[stage] for constants in own])
        self.state, self._inputs = program.start(self.constants)._replace(step=begun), self.inputs()

    def inputs(self) -> Any:
        members = len(self.rows)
        return self.program.training_inputs(self.rows, range(members), [0] * members, ENDLESS)

    def run(self, count: int) -> None:
        def step(inputs: Any) -> Any:
            self.state, report = program.steps[self.stage](
                self.state, self.constants, program.resident, inputs
            )
            return report

        program = self.program
        deque(paced(map(step, itertools.islice(self._inputs, count)), program.calls_ahead), 0)
        jax.block_until_ready(self.state)

    def rest(self) -> None:
        if np.any(self.state.diverged):
            raise FloatingPointError("The run diverged.")

    def check(self) -> dict[str, Any]:
        backend, memory = self.program.task.backend, self.memory()
        return {
            "precision": jnp.dtype(backend.dtype).name,
            "kernels": backend.kernels,
            "runs": len(self.rows),
            "compile_seconds": self.compile_seconds,
            "data_mib": memory["data_mib"],
            "device_peak_mib": sum(memory.values()) if backend.platform != "cpu" else None,
        }

    def memory(self) -> dict[str, float]:
        """The dataset, and the state and activations that the compiled step says it needs."""
        data = sum(table.nbytes for table in jax.tree.leaves(self.program.resident))
        use = self.program.steps[self.stage].memory_analysis()
        step = use.output_size_in_bytes + use.temp_size_in_bytes
        return {"data_mib": data / 2**20, "step_mib": step / 2**20}

    def load_seconds(self) -> float:
        """From the page cache to the device."""
        start = time.perf_counter()
        jax.block_until_ready(self.program.loader.load_resident())
        return time.perf_counter() - start

    def profile(self, steps: int = 5) -> list[dict[str, Any]]:
        """Each kernel's calls and microseconds in a step, the longest first."""
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                self.run(steps)
            trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        on_gpu, times, calls = jax.default_backend() == "gpu", Counter(), Counter()
        for line in (line for plane in trace.planes for line in plane.lines):
            for event in line.events:
                if line.name.startswith("Stream") if on_gpu else "hlo_op" in dict(event.stats):
                    times[event.name] += event.duration_ns / 1e3
                    calls[event.name] += 1
        return [
            {"kernel": name, "calls": calls[name] / steps, "microseconds": total / steps}
            for name, total in times.most_common()
        ]


class Product(Stepper):
    """MSGRM on a workload's synthetic scenes."""

    def __init__(self, workload: Workload, data: Path, settings: dict[str, Any]) -> None:
        settings = {"train.steps": ENDLESS, "data.placement": "device"} | settings
        config = load_config(PRESET, workload.settings() | settings)
        super().__init__(config, synthetic(workload, data), workload.members)

    def export(self, path: Path, steps: int = 2) -> None:
        """Takes the first step, and writes all that a twin needs to repeat it and go on."""
        program, members = self.program, len(self.rows)
        inputs = list(itertools.islice(self.inputs(), steps))

        def gather(resident: Any, own: Any) -> dict[str, jax.Array]:
            batch = program.loader.batch(resident, own)
            masks = {"mask": batch.mask, "frame_mask": batch.frame_mask}
            features = {"boxes": batch.box_features.take(), "frames": batch.frame_features}
            return {"labels": batch.labels[GROUP], **masks, **features}

        def batches() -> dict[str, np.ndarray]:
            gathered = jax.jit(jax.vmap(gather, (None, 0)))
            parts = [jax.device_get(gathered(program.resident, own)) for own in inputs]
            return jax.tree.map(lambda *leaves: np.stack(leaves), *parts)

        with ThreadPoolExecutor(1) as background:
            gathering = background.submit(batches)
            inferred = program.infer(self.state.params, self.constants, program.resident, inputs[0])
        scores = np.asarray(inferred["scores"][GROUP], np.float64)
        tree = {
            "batches": gathering.result(),
            "logits": np.log(scores) - np.log1p(-scores),
            "params": jax.tree.map(np.array, self.state.params),
            "moments": {name: m._asdict() for name, m in self.constants.stats.items()},
        }
        self.run(1)
        # Adam's first average is a tenth of the gradient, so these come from the real step.
        averages = optax.tree_utils.tree_get(self.state.optimizer, "mu")
        tree["gradients"] = jax.tree.map(lambda average: np.asarray(average) * 10, averages)
        model, spec = self.config.model, program.task.spec
        settings = {
            **{key: getattr(model, key) for key in ("layers", "tau", "width")},
            "scales": [(s.window, s.stride) for s in sliding_scales(model, spec.frames)],
            "learning_rate": self.config.train.learning_rate,
            "frames": spec.frames,
            "people": spec.people,
            "members": members,
            "platform": jax.default_backend(),
            "precision": jnp.dtype(program.task.backend.dtype).name,
        }
        arrays = {name: np.ascontiguousarray(x) for name, x in flatten_dict(tree, sep="/").items()}
        save_file(arrays, path, {"settings": json.dumps(settings)})


class LargeProduct:
    """The device's rate on one large matrix product, in the product's default precision."""

    def __init__(self, size: int) -> None:
        dtype = default_dtype(jax.local_devices()[0])
        self.matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
        self.run(1)

    def run(self, count: int) -> None:
        for _ in range(count):
            product = jnp.matmul(self.matrix, self.matrix)
        product.block_until_ready()

    def rest(self) -> None:
        pass
