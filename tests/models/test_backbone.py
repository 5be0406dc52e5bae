import io
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from PIL import Image

from benchmarks.fine_tuning import trace
from jaxsocial.backbones import trainable
from jaxsocial.config.fields import flatten
from jaxsocial.config.files import load_config
from jaxsocial.data.batch import SceneBatch
from jaxsocial.data.records import LabelGroup, Schema
from jaxsocial.data.store import Dataset, Entry, write_dataset
from jaxsocial.errors import UserError
from jaxsocial.extract.given import given_scene
from jaxsocial.models.fine_tuning import (
    Backbone,
    BackboneConfig,
    fine_tuning_stages,
    pretrained_groups,
)
from jaxsocial.runtime import distributed
from jaxsocial.training.commands import make_step_fns
from jaxsocial.training.warm_start import load_pretrained
from tests.extract.tiny_weights import write_resnet
from tests.extract.videos import moving_pattern

BOXES = np.float32([[[[10, 5, 90, 45], [60, 20, 200, 50], [np.nan] * 4]]])
BATCH = SceneBatch(
    *(np.ones((1, 1), bool), np.isfinite(BOXES[..., 0]), BOXES, None, np.float32([[200, 50]])),
    *(None, None, {}, {}, None),
    pairs=np.int32([[[[1, 0], [-1, -1]]]]),
    images=np.stack(moving_pattern(1, 96, 64))[None],
)


def unit(x):
    return x / x.square().mean(-1, keepdim=True).sqrt()


def test_features_and_gradients_are_those_of_pytorch_with_frozen_batch_norm(tmp_path):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    from torchvision.ops import roi_align

    from tests.backbones.test_parity import normalised, saved

    torch.manual_seed(0)
    model = timm.create_model("resnet18", channels=(4, 8, 16, 32))
    model.conv1, model.bn1 = torch.nn.Conv2d(3, 4, 7, 2, 3, bias=False), torch.nn.BatchNorm2d(4)
    model.layer1 = torch.nn.Sequential(*(timm.models.resnet.BasicBlock(4, 4) for _ in range(2)))
    weights = saved(model, tmp_path)
    config = BackboneConfig("resnet18", weights, stages=(2, 3), bins=2, crop_size=32, narrow=16)
    params, network = pretrained_groups(net=config)["net"](), Backbone(config)

    def ours(params):
        embedded = network.apply({"params": params}, BATCH)
        crops = network.apply({"params": params}, BATCH, BOXES, BATCH.mask, method="crops")
        regions = embedded.box_features.take()[0, 0, :2], embedded.pair_features.take()[0, 0, :1]
        parts = *regions, embedded.frame_features[0], crops[0, 0, :2]
        return sum((x**3).mean() for x in parts), parts

    def maps(images):
        return model.forward_intermediates(images, [2, 3], intermediates_only=True)

    def pooled(x, size, samples):
        boxes = np.r_[BOXES[0, 0, :2], [[10, 5, 200, 50]]] / ([200, 50] * 2)
        boxes = torch.tensor(boxes * ([x.shape[3], x.shape[2]] * 2)).float()
        return roi_align(x, [boxes], size, sampling_ratio=samples, aligned=True)

    images = normalised(BATCH.images[0])
    grids = torch.cat([pooled(x, 2, 7) for x in maps(images)], 1).permute(0, 2, 3, 1).flatten(1)
    wholes = [maps(x)[-1].mean((2, 3)) for x in (images, pooled(images, 32, 2)[:2])]
    expected = [unit(x) for x in (grids[:2], grids[2:], *wholes)]
    sum((x**3).mean() for x in expected).backward()

    gradients, parts = jax.jit(jax.grad(ours, has_aux=True))(params)
    for got, truth in zip(parts, expected, strict=True):
        np.testing.assert_allclose(got, truth.detach(), atol=1e-4)
    stem, truth = gradients["network"]["stem"], model.conv1.weight.grad.permute(2, 3, 1, 0)
    np.testing.assert_allclose(stem["kernel"], truth, atol=1e-3 * truth.abs().max().item())
    np.testing.assert_allclose(stem["bias"], model.bn1.bias.grad, rtol=1e-2, atol=1e-5)
    assert not stem["scale"].any() and "layer4_0" not in gradients["network"]

    shutil.rmtree(tmp_path)  # the architecture follows from the config alone
    made = jax.eval_shape(network.init, jax.random.key(0), BATCH)["params"]
    assert jax.tree.map(np.shape, made) == jax.tree.map(np.shape, params)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (BackboneConfig("resnet18"), "does not hold a resnet18"),
        (BackboneConfig("vgg16", narrow=32), "does not hold a vgg16"),
        (BackboneConfig("resnet18", stages=(5,)), "has stages 1 to 4"),
        (BackboneConfig("resnet18", dense=True), "needs a VGG"),
    ],
)
def test_weights_and_settings_of_another_architecture_are_refused(tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        pretrained_groups(net=replace(config, weights=str(write_resnet(tmp_path))))["net"]()


def test_a_share_of_all_or_nothing_leaves_one_stage():
    def frozen(**settings):
        return [stage.frozen for stage in fine_tuning_stages(BackboneConfig(**settings))]

    assert frozen() == frozen(name="vgg16", share=1) == [()]
    assert frozen(name="vgg16", share=0) == [("backbone",)]


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    """Synthetic frames, in which only the colour of the people tells the class."""
    groups = {level: LabelGroup(("red", "green"), False, level) for level in ("clip", "pair")}
    entries = []
    for number in range(4):
        pixels, kind, file = (
            np.array(moving_pattern(1, 32, 32, number)[0]),
            number % 2,
            io.BytesIO(),
        )
        pixels[8:24] = 255 * np.eye(3)[kind]
        Image.fromarray(pixels).save(file, "JPEG")
        boxes = [[0, 16, 24, 48], [40, 16, 64, 48], [26, 20, 38, 40]]
        labels = {"clip": np.arange(2) == kind, "pair": np.int32([kind])}
        scene = given_scene((64, 64), [0], [0, 0, 0], boxes, pairs=[[0, 1]], labels=labels)
        entries.append(Entry(str(number), "train", "", replace(scene, images=(file.getvalue(),))))
    path = tmp_path_factory.mktemp("painted") / "dataset"
    write_dataset(path, Schema(groups, 0, 0, "float32", image_size=(32, 32)), entries, total=4)
    return Dataset(path)


TINY = {"name": "vgg16", "weights": "random", "narrow": 16, "stages": 1, "crop_size": 32}
GLANCES = {"person_backbone": TINY, "context_backbone": TINY, "parts": "people", "box_width": 4}


@pytest.mark.parametrize(
    ("model", "moving"),
    [
        ({"name": "msgrm", "backbone": TINY, "lstm": False, "scales": 1}, [["backbone"], []]),
        ({"name": "msir", "backbone": TINY, "scales": 2}, [["backbone"], []]),
        ({"name": "dual_glance", **GLANCES}, [["person_backbone"], ["context_backbone"]]),
    ],
    ids=["msgrm", "msir", "dual_glance"],
)
def test_the_loss_falls_and_a_backbone_moves_only_in_its_stage(painted, tmp_path, model, moving):
    (tmp_path / "c.yaml").write_text("train: {steps: 40, batch_size: 4, learning_rate: 0.02}")
    stages = trace(load_config(tmp_path / "c.yaml", {"model": model | {"width": 8}}), painted)
    assert [[group for group, far in s.moved.items() if far] for s in stages] == moving
    assert stages[-1].losses[1] < 0.5 * stages[0].losses[0]


def test_hosts_with_different_pretrained_weights_do_not_train(painted, monkeypatch):
    backbone = {"model.backbone": TINY | {"weights": "lab/net"}}
    fns = make_step_fns(load_config("msgrm/demo", flatten(backbone)), painted)
    kernel, told = np.zeros(3), []
    monkeypatch.setattr("jaxsocial.models.fine_tuning.pinned", str)
    monkeypatch.setattr(trainable, "pretrained_weights", lambda *_: {"kernel": kernel})
    monkeypatch.setattr(distributed, "count", lambda: 2)
    # The other host has the weights that this one had at first.
    monkeypatch.setattr(distributed, "gather", lambda value: told.append(value) or [told[0], value])
    load_pretrained(fns)
    kernel[1] = 1
    with pytest.raises(UserError, match="differ in their pretrained weights"):
        load_pretrained(fns)
