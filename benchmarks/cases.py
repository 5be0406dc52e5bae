"""The product's side of a twin's workload, and all that the twin needs to repeat its step."""

import itertools
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from benchmarks.product import ENDLESS, Stepper, machine  # noqa: F401 (workers call `machine`)
from jaxsocial.config.files import load_config
from jaxsocial.core.rows import Rows
from jaxsocial.data.store import Dataset, is_dataset
from jaxsocial.models.base import EXAMPLES, Context

BATCHES = 4  # that a twin takes in turn


def workloads(module: str) -> list[str]:
    return list(import_module(module).WORKLOADS)


class Product(Stepper):
    def __init__(self, module: str, name: str, data: Path, tiny: bool) -> None:
        workload = import_module(module).WORKLOADS[name]
        if not is_dataset(data):
            workload.write(data, tiny)
        settings = {"train.steps": ENDLESS, "train.warmup": 0} | workload.settings
        settings |= workload.on_cpu if jax.default_backend() == "cpu" else {}
        config = load_config(workload.preset, settings | (workload.tiny if tiny else {}))
        super().__init__(config, Dataset(data), stage=workload.stage)

    def export(self) -> dict[str, Any]:
        """Batches as they are after augmentation, so a twin is spared gathering and augmenting."""
        program, task = self.program, self.program.task
        [constants], [state] = program.unstack(self.constants), program.unstack(self.state)
        # Parts that begin at zero would hide the gradients behind them.
        random = np.random.default_rng(0)

        def stirred(x: Any) -> Any:
            return x if x.any() else random.normal(0, 0.02, x.shape).astype(x.dtype)

        params, examples = jax.tree.map(stirred, (state.params, state.examples))
        gather = jax.jit(lambda resident, own: program.loader.batch(resident, _first(own)))
        batches = [
            gather(program.resident, own) for own in itertools.islice(self.inputs(), BATCHES)
        ]
        own = None if examples is None else examples[np.asarray(batches[0].example)]
        turns = task._turns(task.stages[self.stage], params)

        def loss(params: Any, own: Any, batch: Any) -> Any:
            context = Context(jax.tree.map(jnp.asarray, constants.buffers), self.stage, own)
            outputs, terms = task.infer(params, constants, batch, context)
            means = (
                (v * w).sum(where=w > 0) / jnp.maximum(w.sum(), 1e-30) for v, w in terms.values()
            )
            scores = outputs.get("scores", {})
            return sum(means), {k: x for k, x in scores.items() if isinstance(x, jax.Array)}

        calm = batches[0]._replace(seed=0 * batches[0].seed)
        differentiated = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))
        (value, scores), (gradients, of_own) = differentiated(params, own, calm)
        gradients = flatten_dict(gradients, sep="/") | {EXAMPLES: of_own}
        arrays = {
            "params": flatten_dict(params, sep="/"),
            "examples": examples,
            "moments": {name: m._asdict() for name, m in constants.stats.items()},
            "fitted": constants.buffers,
            "batches": [_taken(batch) for batch in batches],
            "expected": {"loss": value, "scores": scores, "gradients": gradients},
        }
        return {
            "arrays": jax.tree.map(_for_torch, arrays),
            "config": self.config,
            "layout": task.spec,
            "stage": self.stage,
            "turns": turns,
            "platform": jax.default_backend(),
            "precision": jnp.dtype(task.backend.dtype).name,
        }


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)


def _taken(batch: Any) -> dict[str, Any]:
    return {k: x.take() if isinstance(x, Rows) else x for k, x in batch._asdict().items()}


def _for_torch(x: Any) -> np.ndarray:
    """PyTorch takes no bfloat16 from NumPy, and indexes by int64."""
    wider = {"bfloat16": np.float32, "int32": np.int64, "uint32": np.int64}
    return np.array(x, wider.get(np.asarray(x).dtype.name))
