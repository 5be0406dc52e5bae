"""Writes a trained model as StableHLO, which plain JAX runs without jaxsocial."""

import json
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxsocial.core.backend import Backend
from jaxsocial.data.spec import BatchSpec
from jaxsocial.errors import UserError
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.prediction.batching import RecordBatcher, with_dense_features, with_rows
from jaxsocial.prediction.model import BoundModel
from jaxsocial.runs.run import Run
from jaxsocial.runtime.paths import write_whole

MODEL, DESCRIPTION = "model.jaxexport", "model.json"
PLATFORMS = ("cpu", "cuda", "tpu")
MAX_PEOPLE = 1000
_NOT_INPUTS = ("labels", "labelled", "seed", "example", "precomputed")


def export_run(run: Run, out: Path, people: int | None, overwrite: bool) -> dict[str, Any]:
    """Writes the best checkpoint, in float32 and for any batch size. Returns its description."""
    _check_destination(out, overwrite)
    if people is not None and not (run.spec.labels_people and 1 <= people <= MAX_PEOPLE):
        raise UserError(
            f"--people takes 1 to {MAX_PEOPLE}, for a run that labels people or pairs. Other runs "
            "keep the slots that they were trained with."
        )
    spec = run.spec.widened(people or 0, math.comb(people or 0, 2))
    model = BoundModel.load(run)
    exported = _exported(model, spec)
    inputs = jax.tree.unflatten(exported.in_tree, exported.in_avals)[0][0]
    schema = spec.schema
    description = {
        "model": run.config.model.name,
        "step": model.step,
        "platforms": list(PLATFORMS),
        "inputs": _described(inputs),
        "outputs": _described(jax.tree.unflatten(exported.out_tree, exported.out_avals)),
        "people": spec.people,
        "labels": {name: list(group.names) for name, group in schema.labels.items()},
        "ids": {name: schema.tables[name].tolist() for name in schema.ids},
        "extraction": schema.extraction,
    }
    out.mkdir(parents=True, exist_ok=True)
    write_whole(out / MODEL, bytes(exported.serialize()))
    write_whole(out / DESCRIPTION, json.dumps(description, indent=2))
    return {"path": str(out)} | {key: value for key, value in description.items() if key != "ids"}


def _check_destination(out: Path, overwrite: bool) -> None:
    if out.is_file():
        raise UserError(f"--out {out} is a file. Name a folder.")
    if (out / DESCRIPTION).exists() and not _is_description(out / DESCRIPTION):
        raise UserError(
            f"{out / DESCRIPTION} exists and is not from jaxsocial, so --overwrite does not "
            "replace it. Choose another --out."
        )
    for file in (out / MODEL, out / DESCRIPTION):
        if file.exists() and not overwrite:
            raise UserError(f"{file} exists. Choose another --out, or pass --overwrite.")


def _is_description(file: Path) -> bool:
    """Tells an export's model.json from those of other tools, such as TensorFlow.js."""
    try:
        stored = json.loads(file.read_bytes())
    except (ValueError, IsADirectoryError):
        return False
    return isinstance(stored, dict) and {"model", "step", "platforms", "inputs"} <= stored.keys()


def _exported(model: BoundModel, spec: BatchSpec) -> jax.export.Exported:
    module = model.module_for(spec, Backend("any"))
    blank = jax.eval_shape(
        lambda: with_dense_features(RecordBatcher(spec, model.config.data, jnp.float32).zeros())
    )

    def scores_of_one(inputs: dict[str, Any]) -> dict[str, Any]:
        batch = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), blank)
        batch = batch._replace(**jax.tree.map(lambda x: x[None], inputs))
        context = model.context.replace(deterministic=True)
        scores = module.forward(model.params, with_rows(batch), context)["scores"]
        plain = {name: x._asdict() if isinstance(x, Ranked) else x for name, x in scores.items()}
        return jax.tree.map(lambda x: x[0], plain)

    [batch_size] = jax.export.symbolic_shape("batch")
    fields = {
        name: value
        for name, value in blank._asdict().items()
        if name not in _NOT_INPUTS and jax.tree.leaves(value)
    }
    inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((batch_size, *x.shape[1:]), x.dtype), fields
    )
    # The model sees a batch of one, so it need not cope with a symbolic size.
    return jax.export.export(jax.jit(jax.vmap(scores_of_one)), platforms=PLATFORMS)(inputs)


def _described(tree: Any) -> Any:
    return jax.tree.map(lambda x: f"{x.dtype}[{', '.join(map(str, x.shape))}]", tree)
