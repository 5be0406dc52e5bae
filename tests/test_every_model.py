"""What each model gets without code of its own: a TPU lowering, and an export."""

import json
import subprocess
import sys
from importlib import import_module

import jax
import numpy as np
import pytest

import jaxsocial
from jaxsocial.core.backend import Backend
from jaxsocial.core.rows import Rows
from jaxsocial.data.loading.sampler import BatchIndices
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.models import MODELS, find_model
from jaxsocial.runs.run import Run
from jaxsocial.runtime import devices
from jaxsocial.training.placement import LOADERS
from jaxsocial.training.program import Program
from jaxsocial.training.step import Task
from jaxsocial.training.trained import Trained
from tests.training.tiny import checkpoint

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
    """Each model's dataset and run, trained on four devices."""
    made = {}
    for name in MODELS:
        tiny, folder = import_module(f"tests.models.tiny_{name}"), tmp_path_factory.mktemp(name)
        dataset = tiny.dataset(folder / "data")
        jaxsocial.train(*tiny.CONFIG, data=dataset.path, out=folder / "run")
        made[name] = dataset, Run(folder / "run")
    return made


@pytest.mark.parametrize("name", MODELS)
def test_every_stage_of_the_step_lowers_for_a_tpu(runs, name):
    dataset, run = runs[name]
    task = Task(run.config, run.spec, Backend("tpu", jax.numpy.bfloat16))
    program = Program(task, LOADERS["sharded"], dataset, 1, devices.make_mesh(1))
    for stage in range(len(task.stages)):
        step = jax.export.export(program.step_function(stage), platforms=["tpu"])
        exported = step(*program.step_shapes)
        assert (exported.platforms, exported.nr_devices) == (("tpu",), 4)
        assert "all_reduce" in exported.mlir_module() and "bf16" in exported.mlir_module()


@pytest.mark.parametrize("name", MODELS)
def test_every_weight_belongs_to_a_group(runs, name):
    run, model = runs[name][1], find_model(name)
    assert set(map(model.group_of, checkpoint(run.path)["params"])) <= set(model.param_groups)


def test_exports_give_the_runs_scores_in_a_process_without_jaxsocial(runs, tmp_path):
    wanted = {}
    for name, (dataset, run) in runs.items():
        described = jaxsocial.export(run.path, out=tmp_path / name)
        trained, rows = Trained(run, dataset), np.arange(5, dtype=np.int32)
        loader = trained.program.loader
        batch = jax.jit(loader.batch)(
            None, loader.fetch(BatchIndices(rows, np.zeros(5, np.uint32)))
        )
        inputs = {key: getattr(batch, key) for key in described["inputs"]}
        inputs = {key: x.take() if isinstance(x, Rows) else x for key, x in inputs.items()}
        np.savez(tmp_path / name / "inputs.npz", *jax.tree.leaves(inputs))
        scores = trained.infer(rows)["scores"]
        wanted[name] = {k: s._asdict() if isinstance(s, Ranked) else s for k, s in scores.items()}
        labels = json.loads((tmp_path / name / "model.json").read_text())["labels"]
        assert labels == {k: list(g.names) for k, g in run.spec.schema.labels.items()}

    folders = [tmp_path / name for name in runs]
    subprocess.run([sys.executable, "-c", WITHOUT_JAXSOCIAL, *folders], check=True, cwd=tmp_path)
    for name, scores in wanted.items():
        with np.load(tmp_path / name / "scores.npz") as got:
            for own, want in zip(got.values(), jax.tree.leaves(scores), strict=True):
                np.testing.assert_allclose(own, want, atol=1e-5, err_msg=name)


def test_an_export_replaces_nothing_unasked(runs, tmp_path):
    (tmp_path / "model.json").write_text("mine")
    with pytest.raises(jaxsocial.UserError, match="--overwrite"):
        jaxsocial.export(runs["msgrm"][1].path, out=tmp_path)
    assert (tmp_path / "model.json").read_text() == "mine"
