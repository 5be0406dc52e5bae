"""Dual-Glance from photos through tiny backbones, and the paper's variants."""

import jax
import numpy as np
import pytest
from jaxsocial.training.placement import training_program
from PIL import Image

import jaxsocial
from jaxsocial.config.files import load_config, read_yaml
from jaxsocial.data.store import Dataset
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.models.dual_glance.config import backbones
from jaxsocial.models.dual_glance.inputs import first_parts
from jaxsocial.runtime.devices import make_mesh
from jaxsocial.training.commands import task_for
from jaxsocial.training.constants import constants_of, fit_buffers

TINY = {"name": "resnet18", "weights": "random", "narrow": 32, "stages": [1], "dense": False}
SETTINGS = {
    "model": {
        f"{part}_backbone": TINY | {"crop_size": 32} for part in ("person", "union", "context")
    },
    "model.width": 8,
    "model.box_width": 4,
    "train": {"batch_size": 4, "steps": 4, "learning_rate": 0.1},
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    rows = ["image,person,other,x,y,w,h,relation,split"]
    for n in range(4):
        Image.fromarray(rng.integers(0, 255, (40, 60, 3), np.uint8)).save(folder / f"{n}.png")
        rows += [
            f"{n}.png,{i},{(i + 1) % 3},{18 * i},{n},20,30,{'ab'[i % 2]},train" for i in range(3)
        ]
    (folder / "boxes.csv").write_text("\n".join(rows))
    options = {"pixels": False, "keep_frames": True, "image_size": (32, 32)}
    jaxsocial.prepare("boxes", folder / "boxes.csv", options, out=folder / "data")
    return Dataset(folder / "data")


def test_each_glance_and_its_backbones_move_in_their_own_stage_alone(photos):
    config, rows = load_config("dual_glance/pisc", SETTINGS), np.arange(4)
    task = task_for(config, photos)
    program = training_program(task, photos, 1, make_mesh(1, jax.devices()[:1]))
    stats = {"boxes": FeatureStats(np.zeros(5, "f4"), np.ones(5, "f4"))}
    constants = program.stack(
        [constants_of(config, 4, stats, fit_buffers(config, task.spec, photos, rows))]
    )
    state, inputs = program.start(constants), program.training_inputs([rows], [0], [0], 4)
    moved = []
    for step in program.steps:
        before = jax.tree.map(np.array, state.params)
        for _ in range(2):
            state, _ = step(state, constants, program.resident, next(inputs))
        same = jax.tree.map(np.array_equal, before, jax.device_get(state.params))
        moved.append({group for group, own in same.items() if not jax.tree.all(own)})
    assert moved == [
        {"first", "person_backbone", "union_backbone"},
        {"second", "regions", "context_backbone"},
    ]


def test_the_papers_nine_variants_differ(photos):
    variants, seen = read_yaml("dual_glance/ablation")["sweep"]["variants"], set()
    for settings in variants.values():
        config = load_config(
            "dual_glance/ablation", settings | {"model.scene_backbone.weights": "x"}
        )
        task = task_for(config, photos)
        task.network()
        seen.add((first_parts(config.model, task.spec), *backbones(config.model)))
    assert len(seen) == 9
    assert (("boxes",),) in seen and ((), "context_backbone") in seen
