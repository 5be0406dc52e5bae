"""What each model gets without code of its own: the library's functions, and an export."""

import json
import subprocess
import sys
from dataclasses import replace
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsocial
from jaxsocial.core.backend import Backend
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.models import MODELS
from jaxsocial.training.commands import make_step_fns
from jaxsocial.training.compile import make_mesh_fns

WITHOUT_JAXSOCIAL = """
import json, sys
from pathlib import Path
import jax, numpy as np

for folder in map(Path, sys.argv[1:]):
    model = jax.export.deserialize(bytearray((folder / "model.jaxexport").read_bytes()))
    described = json.loads((folder / "model.json").read_text())
    with np.load(folder / "inputs.npz") as arrays:
        inputs = jax.tree.unflatten(jax.tree.structure(described["inputs"]), arrays.values())
    np.savez(folder / "scores.npz", *jax.tree.leaves(model.call(inputs)))
assert not [name for name in sys.modules if name.startswith(("jaxsocial", "flax"))]
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each model's dataset, its model as trained on four devices, a test batch and its outputs."""
    made = {}
    for name in MODELS:
        tiny, folder = import_module(f"tests.models.tiny_{name}"), tmp_path_factory.mktemp(name)
        dataset = tiny.dataset(folder / "data")
        jaxsocial.train(*tiny.CONFIG, data=dataset, out=folder / "run")
        model = jaxsocial.load(folder / "run")
        batch = next(jaxsocial.batches(dataset, model, "test", batch_size=4))
        made[name] = dataset, model, batch, jax.jit(model.apply)(model.params, batch)
    return made


def assert_close(got, want, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), got, want)


@pytest.mark.parametrize("name", MODELS)
def test_every_stage_of_the_step_lowers_for_a_tpu(runs, name):
    dataset, model, _, _ = runs[name]
    tpu = Backend("tpu", jnp.dtype("bfloat16"))
    fns = replace(make_step_fns(model.config, dataset), backend=tpu)
    mesh_fns = make_mesh_fns(fns, "sharded", dataset)
    for stage in range(len(fns.stages)):
        step = jax.export.export(mesh_fns.jit_step(stage), platforms=["tpu"])
        exported = step(*mesh_fns.step_shapes())
        assert (exported.platforms, exported.nr_devices) == (("tpu",), 4)
        assert "all_reduce" in exported.mlir_module() and "bf16" in exported.mlir_module()


@pytest.mark.parametrize("name", MODELS)
def test_every_weight_belongs_to_a_group(runs, name):
    model = runs[name][1]
    assert set(map(model.module.group_of, model.params)) <= set(model.module.param_groups)


@pytest.mark.parametrize("name", MODELS)
def test_build_fits_what_train_fits(runs, name):
    dataset, model, _, _ = runs[name]
    built = jaxsocial.build(*import_module(f"tests.models.tiny_{name}").CONFIG, data=dataset)
    assert_close((built.stats, built.buffers), (model.stats, model.buffers))
    assert jax.tree.map(np.shape, built.params) == jax.tree.map(np.shape, model.params)


@pytest.mark.parametrize("name", MODELS)
def test_apply_predict_and_evaluate_agree(runs, name):
    dataset, model, batch, outputs = runs[name]
    rows, groups = batch.example.tolist(), model.spec.schema.labels
    assert outputs["scores"].keys() == outputs["logits"].keys() == groups.keys()
    assert outputs["embedding"].ndim == 2 and len(outputs["embedding"]) == 4

    want = [p["scores"] for p in jaxsocial.evaluate(model.path)["predictions"][:4]]
    whole = model.predict(dataset)
    assert_close([whole[row]["scores"] for row in rows], want)
    paired = [n for n, row in enumerate(rows) if name != "dual_glance" or len(dataset[row].pairs)]
    alone = model.predict(*(dataset[rows[n]] for n in paired))
    assert_close([p["scores"] for p in alone], [want[n] for n in paired])

    group, scores = next(iter(groups)), outputs["scores"][next(iter(groups))]
    if groups[group].level == "pair":
        scores = [scores[n][batch.pairs[n, ..., 0] >= 0].mean(0) for n in paired]
    prefix = f"{group}/" if len(model.spec.schema.groups(groups[group].level)) > 1 else ""
    labels = [prefix + label for label in groups[group].names]
    assert_close(np.array(scores), np.array([[want[n][k] for k in labels] for n in paired]))


@pytest.mark.parametrize("name", MODELS)
def test_apply_maps_over_devices_and_weights(runs, name):
    _, model, batch, outputs = runs[name]
    halves = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), batch)
    both = jax.tree.map(lambda x: jnp.stack([x, 0.5 * x]), model.params)
    mapped = jax.pmap(jax.vmap(model.apply, (0, None)), in_axes=(None, 0))(both, halves)
    embeddings = np.concatenate(np.asarray(mapped["embedding"]), axis=1)
    assert_close(embeddings[0], outputs["embedding"])
    assert not np.allclose(embeddings[0], embeddings[1])


@pytest.mark.parametrize("name", MODELS)
def test_both_modes_of_differentiation_agree_and_reach_the_inputs(runs, name):
    dataset, model, _, _ = runs[name]
    batch = next(jaxsocial.batches(dataset, model, batch_size=8))
    keys = ("vectors", "boxes", "box_features", "frame_features", "pair_features")
    inputs = {key: getattr(batch, key) for key in keys if getattr(batch, key, None) is not None}

    def loss(params, inputs):
        return model.loss(params, batch._replace(**inputs))

    @jax.jit
    def differentiate(*point):
        gradients = jax.grad(loss, (0, 1))(*point)
        return gradients, jax.jvp(loss, point, gradients)[1]

    gradients, slope = jax.device_get(differentiate(model.params, inputs))
    assert slope == pytest.approx(sum((x**2).sum() for x in jax.tree.leaves(gradients)), rel=1e-3)
    for key, gradient in gradients[1].items():
        assert all(x.any() for x in jax.tree.leaves(gradient)), key


def test_exports_give_the_runs_scores_in_a_process_without_jaxsocial(runs, tmp_path):
    for name, (_, model, batch, _) in runs.items():
        described = jaxsocial.export(model.path, out=tmp_path / name)
        inputs = {key: getattr(batch, key) for key in described["inputs"]}
        np.savez(tmp_path / name / "inputs.npz", *jax.tree.leaves(inputs))
        labels = json.loads((tmp_path / name / "model.json").read_text())["labels"]
        assert labels == {k: list(g.names) for k, g in model.spec.schema.labels.items()}

    folders = [tmp_path / name for name in runs]
    subprocess.run([sys.executable, "-c", WITHOUT_JAXSOCIAL, *folders], check=True, cwd=tmp_path)
    for name, (*_, outputs) in runs.items():
        want = {
            k: s._asdict() if isinstance(s, Ranked) else s for k, s in outputs["scores"].items()
        }
        with np.load(tmp_path / name / "scores.npz") as got:
            assert_close(list(got.values()), jax.tree.leaves(want))


def test_an_export_replaces_nothing_unasked(runs, tmp_path):
    (tmp_path / "model.json").write_text("mine")
    with pytest.raises(jaxsocial.UserError, match="--overwrite"):
        jaxsocial.export(runs["msgrm"][1].path, out=tmp_path)
    assert (tmp_path / "model.json").read_text() == "mine"
