"""The product's side of a twin's workload, and all that the twin needs to repeat its step."""

import itertools
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from benchmarks.product import ENDLESS, Stepper
from jaxsocial.config.files import load_config
from jaxsocial.data.store import Dataset, is_dataset
from jaxsocial.layers.losses import probabilities
from jaxsocial.models.base import EXAMPLES, Context
from jaxsocial.prediction.batching import with_dense_features

BATCHES = 4  # that a twin takes in turn


def workloads(module: str) -> list[str]:
    """Returns the names of a twin's workloads."""
    return list(import_module(module).WORKLOADS)


class Product(Stepper):
    """The step of one workload of the twin in `module`, on a dataset that is kept at `data`."""

    def __init__(self, module: str, name: str, data: Path, tiny: bool) -> None:
        workload = import_module(module).WORKLOADS[name]
        if not is_dataset(data):
            workload.write(data, tiny)
        settings = {"train.steps": ENDLESS, "train.warmup": 0} | workload.settings
        settings |= workload.on_cpu if jax.default_backend() == "cpu" else {}
        config = load_config(workload.preset, settings | (workload.tiny if tiny else {}))
        super().__init__(config, Dataset(data), stage=workload.stage)

    def export(self) -> dict[str, Any]:
        """Returns what a twin needs. Its batches are already gathered and augmented."""
        compiled, fns = self.compiled, self.compiled.fns
        [run], [state] = map(compiled.sharding.unstack, (self.run_params, self.state))
        random = np.random.default_rng(0)

        def nonzero(x: Any) -> Any:
            """Parts that begin at zero would hide the gradients behind them."""
            return x if x.any() else random.normal(0, 0.02, x.shape).astype(x.dtype)

        params, examples = jax.tree.map(nonzero, (state.params, state.examples))
        gather = jax.jit(lambda data, inputs: compiled.feed.loader.batch(data, _first(inputs)))
        batches = [
            gather(compiled.resident, inputs) for inputs in itertools.islice(self.inputs(), BATCHES)
        ]
        vectors = None if examples is None else examples[np.asarray(batches[0].example)]

        def loss(params: Any, vectors: Any, batch: Any) -> Any:
            stats, buffers = jax.tree.map(jnp.asarray, (run.stats, run.buffers))
            context = Context(stats, buffers, self.stage, vectors)
            outputs, terms = fns.infer(params, run, batch, context)
            means = (
                (v * w).sum(where=w > 0) / jnp.maximum(w.sum(), 1e-30) for v, w in terms.values()
            )
            scores = {  # which a model leaves out in training
                name: probabilities(logits, multi=fns.spec.schema.labels[name].multi)
                for name, logits in outputs.get("logits", {}).items()
            }
            return sum(means), scores

        without_dropout = batches[0]._replace(seed=0 * batches[0].seed)
        differentiated = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))
        (value, scores), (gradients, of_vectors) = differentiated(params, vectors, without_dropout)
        gradients = flatten_dict(gradients, sep="/") | {EXAMPLES: of_vectors}
        arrays = {
            "params": flatten_dict(params, sep="/"),
            "examples": examples,
            "stats": {name: x._asdict() for name, x in run.stats.items()},
            "buffers": run.buffers,
            "batches": [with_dense_features(batch)._asdict() for batch in batches],
            "expected": {"loss": value, "scores": scores, "gradients": gradients},
        }
        return {
            "arrays": jax.tree.map(_for_torch, arrays),
            "config": self.config,
            "spec": fns.spec,
            "stage": self.stage,
            "turns": fns.turns(fns.stages[self.stage], params),
            "platform": jax.default_backend(),
            "precision": jnp.dtype(fns.backend.dtype).name,
        }


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)


def _for_torch(x: Any) -> np.ndarray:
    """PyTorch takes no bfloat16 from NumPy, and indexes by int64."""
    wider = {"bfloat16": np.float32, "int32": np.int64, "uint32": np.int64}
    return np.array(x, wider.get(np.asarray(x).dtype.name))
