"""Dual-Glance from photos through tiny backbones, and the paper's variants."""

from contextlib import closing

import jax
import numpy as np
import pytest
from PIL import Image

import jaxsocial
from benchmarks.product import Stepper
from jaxsocial.config.files import load_config, read_yaml
from jaxsocial.data.store import Dataset
from jaxsocial.models.dual_glance.config import backbones
from jaxsocial.training.commands import make_step_fns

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
    config, moved = load_config("dual_glance/pisc", SETTINGS), []
    with closing(Stepper(config, photos, rows=np.arange(4))) as stepper:
        for stage in range(2):
            stepper.stage = stage
            before = jax.tree.map(np.array, stepper.state.params)
            stepper.run(2)
            same = jax.tree.map(np.array_equal, before, jax.device_get(stepper.state.params))
            moved.append({group for group, leaves in same.items() if not jax.tree.all(leaves)})
    assert moved == [
        {"first", "person_backbone", "union_backbone"},
        {"second", "regions", "context_backbone"},
    ]


def test_the_papers_nine_variants_differ(photos):
    variants, designs = read_yaml("dual_glance/ablation")["sweep"]["variants"], set()
    for settings in variants.values():
        config = load_config(
            "dual_glance/ablation", settings | {"model.scene_backbone.weights": "x"}
        )
        network = make_step_fns(config, photos).network()
        designs.add((network.parts, *backbones(config.model)))
    assert len(designs) == 9
    assert (("boxes",),) in designs and ((), "context_backbone") in designs
