"""The Flax networks against timm, torchvision and transformers, in float32."""

import functools

import jax
import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from PIL import Image

from jaxsocial.backbones.pretrained import Pretrained, load_backbone, load_detector
from jaxsocial.errors import UserError
from jaxsocial.extract.config import extraction_config
from jaxsocial.extract.decode import Clip
from jaxsocial.extract.pipeline import Extractor
from jaxsocial.extract.sampling import canvas
from tests.extract.videos import moving_pattern

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")
save_file = pytest.importorskip("safetensors.torch").save_file

PIXELS = np.stack(moving_pattern(2, 99, 67))
run = jax.jit(Pretrained.__call__)


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def normalised(pixels, model=None):
    images = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
    mean, std = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    if model:
        mean, std = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    return torchvision.transforms.functional.normalize(images, mean, std)


def saved(model, folder, gain=1):
    """Draws batch norms far from the identity, so that a wrong fold shows."""
    for name, tensor in model.eval().state_dict().items():
        if tensor.ndim == 1:
            low, high = {"running_var": (1, 3), "weight": (0.3 * gain, 0.9 * gain)}.get(
                name.split(".")[-1], (-0.1, 0.1)
            )
            tensor.uniform_(low, high)
    save_file(model.state_dict(), folder / "model.safetensors")
    return str(folder)


def assert_close(got, expected, rtol=0):
    assert expected.std() > 0.01
    np.testing.assert_allclose(got, expected, atol=1e-4, rtol=rtol)


def assert_same_backbone(source, model, pixels):
    maps, vectors = run(load_backbone(source), pixels)
    expected = model.forward_features(normalised(pixels, model))
    assert_close(maps, expected.permute(0, 2, 3, 1))
    assert_close(vectors, model.forward_head(expected, pre_logits=True))


def assert_same_detector(source, model, pixels):
    logits, boxes = run(load_detector(source), pixels)
    expected = model(normalised(pixels))
    # Logits reach 20, where PyTorch's own float32 and float64 differ by more than 1e-4.
    assert_close(logits, expected.logits, rtol=1e-4)
    assert_close(jax.nn.softmax(logits), expected.logits.softmax(-1))
    assert_close(boxes, torchvision.ops.box_convert(expected.pred_boxes, "cxcywh", "xyxy"))


@pytest.mark.parametrize("name", ["resnet18", "resnet101"])
def test_random_resnets(tmp_path, name):
    model = timm.create_model(name, channels=(16, 16, 32, 32))
    assert_same_backbone(saved(model, tmp_path), model, PIXELS)


@pytest.mark.parametrize("name", ["resnet18d", "seresnet18", "resnext50_32x4d"])
def test_other_resnets_are_refused(tmp_path, name):
    with pytest.raises(UserError, match="plain ResNet"):
        load_backbone(saved(timm.create_model(name, channels=(16, 16, 32, 32)), tmp_path))


def test_a_narrow_inception_from_torchvision(tmp_path):
    inception = torchvision.models.inception

    def narrow(inputs, outputs, **options):
        block = inception.BasicConv2d(inputs // 16 or 3, outputs // 16, **options)
        torch.nn.init.kaiming_normal_(block.conv.weight)
        return block

    kinds = (getattr(inception, f"Inception{kind}") for kind in ("A", "B", "C", "D", "E", "Aux"))
    blocks = [narrow, *(functools.partial(kind, conv_block=narrow) for kind in kinds)]
    model = inception.Inception3(inception_blocks=blocks, init_weights=False)
    model.fc = torch.nn.Identity()
    source, pixels = saved(model, tmp_path, gain=2), np.stack(moving_pattern(2, 139, 107))
    expected = model(torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1)
    assert_close(run(load_backbone(source), pixels)[1], expected)
    assert (expected[0] - expected[1]).abs().max() > 1e-3
    for stage in range(1, 5):
        backbone = load_backbone(source, stage=stage)
        assert jax.eval_shape(run, backbone, pixels)[1].shape[1] == backbone.module.width
    with pytest.raises(UserError, match="at least 75 pixels"):
        run(backbone, PIXELS)


def test_a_narrow_vgg_from_torchvision(tmp_path):
    nn, vgg = torch.nn, torchvision.models.vgg
    features = vgg.make_layers([x if x == "M" else 8 for x in vgg.cfgs["D"]])
    dense = nn.Sequential(nn.Linear(392, 9), nn.ReLU(), nn.Dropout(), nn.Linear(9, 9), nn.ReLU())
    model = nn.ModuleDict({"features": features, "classifier": dense})
    for conv in (layer for layer in features if isinstance(layer, nn.Conv2d)):
        nn.init.kaiming_normal_(conv.weight)
    got = run(load_backbone(saved(model, tmp_path)), PIXELS)[1]
    assert_close(got, dense(nn.AdaptiveAvgPool2d(7)(features(normalised(PIXELS))).flatten(1)))


def test_a_random_detr_saved_by_transformers(tmp_path):
    sizes = {"layers": 2, "ffn_dim": 48, "attention_heads": 4}
    config = transformers.DetrConfig(
        backbone_config=transformers.TimmBackboneConfig(backbone="resnet18", out_indices=[4]),
        d_model=32,
        num_queries=7,
        init_std=0.2,
        id2label={0: "cup", 1: "bag", 2: "Person"},
        **{f"{half}_{key}": sizes[key] for half in ("encoder", "decoder") for key in sizes},
    )
    model = transformers.DetrForObjectDetection(config).eval()
    model.save_pretrained(tmp_path)
    assert_same_detector(str(tmp_path), model, PIXELS)
    assert load_detector(str(tmp_path)).module.person == 2


@pytest.fixture
def photo(real_data):
    return min((real_data / "pisc").rglob("*.jpg"))


@pytest.mark.parametrize(
    "name", ["resnet18.a1_in1k", "resnet50.a1_in1k", "vgg16.tv_in1k", "inception_v3.tv_in1k"]
)
def test_hub_backbones(photo, name):
    pixels = np.array(Image.open(photo).convert("RGB").resize((224, 224)))[None]
    load_backbone(f"timm/{name}")  # fills the cache
    file = try_to_load_from_cache(f"timm/{name}", "model.safetensors")
    assert_same_backbone(
        f"timm/{name}", timm.create_model(name, checkpoint_path=file).eval(), pixels
    )


def test_hub_detr_from_file_to_boxes(photo):
    config = extraction_config({"pixels": False, "people": 20, "objects": 20, "threshold": 0.9})
    scene = next(Extractor(config).scenes([Clip(photo)]))
    model = transformers.DetrForObjectDetection.from_pretrained(config.detector).eval()
    image = Image.open(photo).convert("RGB")
    width, height = canvas(image.size, config.detector_size)
    processor = transformers.DetrImageProcessorPil(size={"height": height, "width": width})
    outputs = model(**processor(image, return_tensors="pt"))
    expected = processor.post_process_object_detection(outputs, 0.9, [image.size[::-1]])[0]
    matches = np.abs(scene.score[:, None] - expected["scores"].numpy()).argmin(1)
    assert scene.is_person.sum() >= 2 and len(set(matches)) == len(expected["scores"])
    np.testing.assert_allclose(scene.score, expected["scores"][matches], atol=1e-4)
    np.testing.assert_array_equal(scene.category, expected["labels"][matches])
    boxes = np.clip(expected["boxes"][matches].numpy() / (image.size * 2), 0, 1)
    np.testing.assert_allclose(scene.boxes / (image.size * 2), boxes, atol=1e-4)
    pixels = np.array(image.resize((width, height), Image.Resampling.BILINEAR))[None]
    assert_same_detector(config.detector, model, pixels)
