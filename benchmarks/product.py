"""The jaxsocial side of the benchmarks: the step that `jaxsocial train` runs."""

import itertools
import json
import platform
import tempfile
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

import jaxsocial
from benchmarks.workloads import Workload
from jaxsocial.config.files import load_config
from jaxsocial.config.schema import Config
from jaxsocial.core.backend import default_dtype
from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.folds import split_rows
from jaxsocial.data.store import Dataset, is_dataset
from jaxsocial.graph.band import shift
from jaxsocial.graph.edge_features import edge_features
from jaxsocial.models.msgrm.network import sliding_scales
from jaxsocial.operators.common import node_attrs
from jaxsocial.runtime.devices import make_mesh
from jaxsocial.runtime.resources import available_cores
from jaxsocial.sources.synthetic import GROUP
from jaxsocial.training.commands import make_step_fns
from jaxsocial.training.compile import CompiledSteps, choose_placement
from jaxsocial.training.constants import fit_buffers, fit_class_weights, make_run_params
from jaxsocial.training.warm_start import load_pretrained

PRESET = "msgrm/benchmark"
ENDLESS = 1 << 30  # steps


def machine() -> dict[str, Any]:
    """Describes the device, and the versions of Python and JAX."""
    return {
        "platform": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "cores": available_cores(),
        "versions": {"python": platform.python_version(), "jax": jax.__version__},
    }


def synthetic(workload: Workload, path: Path) -> Dataset:
    """Returns a workload's synthetic dataset, which it writes unless `path` has one."""
    if not is_dataset(path):
        jaxsocial.prepare("synthetic", out=path, **workload.data())
    return Dataset(path)


class Stepper:
    """The compiled step of one stage, with the state of `members` runs that differ in their seeds.

    Attributes:
        stage: the stage whose step `run` takes.
        compiled: the steps, and the data on the device.
        run_params: the runs' `RunParams`, stacked.
        state: the runs' `TrainState`, stacked. It begins at the first step of the stage.
        rows: each run's training rows.
    """

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        members: int = 1,
        stage: int = 0,
        rows: np.ndarray | None = None,
    ) -> None:
        """`rows` are those to train on, by default the training split."""
        self.config, self.stage, fns = config, stage, make_step_fns(config, dataset)
        mesh = make_mesh(members, jax.devices()[:1])  # one device, as for the twins
        start = time.perf_counter()
        mesh_fns, steps = choose_placement(fns, dataset, members, mesh, None)
        self.compile_seconds = time.perf_counter() - start
        resident = mesh_fns.feed.loader.load_resident()
        self.compiled = CompiledSteps(mesh_fns, steps, mesh_fns.compile_infer(), resident)

        rows = split_rows(dataset, config.data)["train"] if rows is None else rows
        self.rows = [rows] * members
        buffers = fit_buffers(config, fns.spec, dataset, rows)
        weights = fit_class_weights(config, fns.spec, dataset, rows)
        runs = [
            make_run_params(replace(config, seed=seed), len(rows), stats, buffers, None, weights)
            for seed, stats in enumerate(self.compiled.measure_stats(self.rows))
        ]
        self.run_params = self.compiled.sharding.stack(runs)
        first_steps = self.compiled.sharding.stack([run.bounds[stage] for run in runs])
        self.state = mesh_fns.init(self.run_params)._replace(step=first_steps)
        if pretrained := load_pretrained(fns):
            params = self.state.params | self.compiled.sharding.stack([pretrained])
            optimizer = mesh_fns.init_optimizers(params, self.run_params)
            self.state = self.state._replace(params=params, optimizer=optimizer)
        self._inputs = self.inputs()

    def inputs(self) -> Any:
        """Returns the inputs of all steps, from the first."""
        members = len(self.rows)
        return self.compiled.feed.training_inputs(self.rows, range(members), [0] * members, ENDLESS)

    def run(self, count: int) -> None:
        """Takes `count` steps as the trainer dispatches them, and waits for the last."""
        compiled = self.compiled

        def step(inputs: Any) -> Any:
            self.state, metrics = compiled.steps[self.stage](
                self.state, self.run_params, compiled.resident, inputs
            )
            return metrics

        deque(compiled.limit_in_flight(map(step, itertools.islice(self._inputs, count))), 0)
        jax.block_until_ready(self.state)

    def close(self) -> None:
        """Stops the threads that read a streamed dataset."""
        self._inputs.close()

    def rest(self) -> None:
        """Ends a round of timing. A run that diverged has no time to report."""
        if np.any(self.state.diverged):
            raise FloatingPointError("The run diverged.")

    def check(self) -> dict[str, Any]:
        """Describes what is timed, with its compilation time and memory."""
        backend, memory = self.compiled.fns.backend, self.memory()
        return {
            "precision": jnp.dtype(backend.dtype).name,
            "kernels": backend.kernels,
            "runs": len(self.rows),
            "compile_seconds": self.compile_seconds,
            "data_mib": memory["data_mib"],
            "device_peak_mib": sum(memory.values()) if backend.platform != "cpu" else None,
        }

    def memory(self) -> dict[str, float]:
        """Returns the MiB of the dataset, and of the state and activations of the compiled step."""
        data = sum(table.nbytes for table in jax.tree.leaves(self.compiled.resident))
        use = self.compiled.steps[self.stage].memory_analysis()
        step = use.output_size_in_bytes + use.temp_size_in_bytes
        return {"data_mib": data / 2**20, "step_mib": step / 2**20}

    def load_seconds(self) -> float:
        """Times loading the dataset from the page cache to the device."""
        start = time.perf_counter()
        jax.block_until_ready(self.compiled.feed.loader.load_resident())
        return time.perf_counter() - start

    def profile(self, steps: int = 5) -> list[dict[str, Any]]:
        """Returns each kernel's calls and microseconds in a step, the longest first."""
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
        compiled, members = self.compiled, len(self.rows)
        inputs = list(itertools.islice(self.inputs(), steps))

        def gather(resident: Any, of_run: Any) -> dict[str, jax.Array]:
            batch = compiled.feed.loader.batch(resident, of_run)
            masks = {"mask": batch.mask, "frame_mask": batch.frame_mask}
            features = {"boxes": batch.box_features.take(), "frames": batch.frame_features}
            if self.config.model.operator != "gcn":
                features["edge_features"] = _band_features(batch, compiled.fns.spec.people)
            return {"labels": batch.labels[GROUP], **masks, **features}

        def batches() -> dict[str, np.ndarray]:
            gathered = jax.jit(jax.vmap(gather, (None, 0)))
            parts = [jax.device_get(gathered(compiled.resident, of_step)) for of_step in inputs]
            return jax.tree.map(lambda *leaves: np.stack(leaves), *parts)

        with ThreadPoolExecutor(1) as background:
            gathering = background.submit(batches)
            inferred = compiled.infer(
                self.state.params, self.run_params, compiled.resident, inputs[0]
            )
        scores = np.asarray(inferred["scores"][GROUP], np.float64)
        tree = {
            "batches": gathering.result(),
            "logits": np.log(scores) - np.log1p(-scores),
            "params": jax.tree.map(np.array, self.state.params),
            "stats": {name: x._asdict() for name, x in self.run_params.stats.items()},
        }
        self.run(1)
        # Adam's first average is a tenth of the gradient, so these come from the real step.
        averages = optax.tree_utils.tree_get(self.state.optimizer, "mu")
        tree["gradients"] = jax.tree.map(lambda average: np.asarray(average) * 10, averages)
        model, spec = self.config.model, compiled.fns.spec
        settings = {
            **{key: getattr(model, key) for key in ("layers", "tau", "width", "operator")},
            "scales": [(s.window, s.stride) for s in sliding_scales(model, spec.frames)],
            "learning_rate": self.config.train.learning_rate,
            "frames": spec.frames,
            "people": spec.people,
            "members": members,
            "platform": jax.default_backend(),
            "precision": jnp.dtype(compiled.fns.backend.dtype).name,
        }
        arrays = {name: np.ascontiguousarray(x) for name, x in flatten_dict(tree, sep="/").items()}
        save_file(arrays, path, {"settings": json.dumps(settings)})


def _band_features(batch: SceneBatch, people: int) -> jax.Array:
    """Returns the features of all edges that a band of reach 1 can have, at a weight of 1."""
    attrs = node_attrs(batch.boxes, batch.track, batch.mask, people)
    receivers = {name: x[:, :, :, None, None] for name, x in attrs.items()}
    senders = {
        name: jnp.stack([shift(x, gap, axis=1) for gap in (-1, 0, 1)], axis=2)[:, :, None]
        for name, x in attrs.items()
    }
    return edge_features(receivers, senders, jnp.ones((*batch.mask.shape, 3, batch.mask.shape[-1])))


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
