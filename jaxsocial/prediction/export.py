"""Writes a trained model as StableHLO, which plain JAX runs without jaxsocial."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsocial.core.backend import Backend
from jaxsocial.core.rows import Rows
from jaxsocial.errors import UserError
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.runs.run import Run
from jaxsocial.runtime.paths import write_whole
from jaxsocial.training.trained import RecordList, Trained

MODEL, DESCRIPTION = "model.jaxexport", "model.json"
PLATFORMS = ("cpu", "cuda", "tpu")
MAX_PEOPLE = 1000
_NOT_INPUTS = ("labels", "labelled", "seed", "example", "precomputed")


def export_run(run: Run, out: Path, people: int | None, overwrite: bool) -> dict[str, Any]:
    """The best checkpoint, in float32, for any batch size. Gives what `DESCRIPTION` holds."""
    _check_destination(out, overwrite)
    if people is not None and not (run.spec.labels_people and 1 <= people <= MAX_PEOPLE):
        raise UserError(
            f"--people takes 1 to {MAX_PEOPLE}, for a run that labels people or pairs. Other runs "
            "keep the slots that they were trained with."
        )
    spec = run.spec.widened(people or 0, math.comb(people or 0, 2))
    trained = Trained(run, RecordList(spec.schema, []), batch_size=1, spec=spec)
    exported = _exported(trained)
    inputs = jax.tree.unflatten(exported.in_tree, exported.in_avals)[0][0]
    schema = spec.schema
    description = {
        "model": run.config.model.name,
        "step": trained.step,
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
    return {"path": str(out)} | {key: v for key, v in description.items() if key != "ids"}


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


def _exported(trained: Trained) -> jax.export.Exported:
    task = replace(trained.program.task, backend=Backend("any"))
    one = trained.program.batch_shapes

    def scores_of_one(inputs: dict[str, Any]) -> dict[str, Any]:
        given = {
            key: _as_rows(x[None]) if isinstance(getattr(one, key), Rows) else _with_batch(x)
            for key, x in inputs.items()
        }
        batch = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), one)._replace(**given)
        batch = _without_padding(batch)
        batch = batch._replace(precomputed=task.network().precompute(batch))
        params, constants = jax.tree.map(jnp.asarray, (trained.params, trained.constants))
        scores = task.infer(params, constants, batch)[0]["scores"]
        plain = {k: own._asdict() if isinstance(own, Ranked) else own for k, own in scores.items()}
        return jax.tree.map(lambda x: x[0], plain)

    [batch_size] = jax.export.symbolic_shape("batch")

    def input_of(x: Any) -> jax.ShapeDtypeStruct:
        shape, x = (
            ((*x.at.shape, x.table.shape[1]), x.table) if isinstance(x, Rows) else (x.shape, x)
        )
        dtype = jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
        return jax.ShapeDtypeStruct((batch_size, *shape[1:]), dtype)

    fields = {k: v for k, v in one._asdict().items() if k not in _NOT_INPUTS and jax.tree.leaves(v)}
    inputs = jax.tree.map(input_of, fields, is_leaf=lambda x: isinstance(x, Rows))
    # The model sees a batch of one, so it need not cope with a symbolic size.
    return jax.export.export(jax.jit(jax.vmap(scores_of_one)), platforms=PLATFORMS)(inputs)


def _with_batch(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[None], tree)


def _as_rows(features: Array) -> Rows:
    table = features.reshape(-1, features.shape[-1])
    return Rows(table, jnp.arange(len(table)).reshape(features.shape[:-1]))


def _without_padding(batch: Any) -> Any:
    """As from a loader: the features of an empty slot read as zeros."""
    for key in batch._fields:
        if isinstance(rows := getattr(batch, key), Rows):
            filled = batch.pairs[..., 0] >= 0 if key == "pair_features" else batch.mask
            batch = batch._replace(**{key: Rows(rows.table, jnp.where(filled, rows.at, -1))})
    return batch


def _described(tree: Any) -> Any:
    return jax.tree.map(lambda x: f"{x.dtype}[{', '.join(map(str, x.shape))}]", tree)
