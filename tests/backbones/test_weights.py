import huggingface_hub.constants
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub.utils import httpx
from safetensors.numpy import load_file, save_file

from jaxsocial.backbones.pretrained import Pretrained, load_backbone, load_detector
from jaxsocial.backbones.weights import load_weights, pinned
from jaxsocial.errors import UserError
from tests.extract.tiny_weights import write_detr, write_resnet
from tests.extract.videos import moving_pattern

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """The snapshots of lab/net, whose main branch is at `NEW`, in an offline hub cache."""
    model = tmp_path / "models--lab--net"
    (model / "refs").mkdir(parents=True)
    (model / "refs" / "main").write_text(NEW)
    write_resnet(model / "snapshots" / NEW)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return model / "snapshots"


def test_a_file_a_folder_and_a_cached_hub_name_are_alike(hub_cache):
    folder = hub_cache / NEW
    expected = jax.device_get(load_backbone(str(folder)).params)
    for source in (str(folder / "model.safetensors"), "lab/net", "lab/net@main", f"lab/net@{NEW}"):
        np.testing.assert_equal(jax.device_get(load_backbone(source).params), expected)


def test_a_pinned_name_keeps_its_weights_when_the_hub_moves_on(hub_cache):
    assert pinned("lab/net") == pinned("lab/net@main") == f"lab/net@{NEW}"
    assert pinned(f"lab/net@{OLD}") == f"lab/net@{OLD}"
    with pytest.raises(UserError, match=OLD):  # and never the weights of another commit
        load_weights(f"lab/net@{OLD}")
    (hub_cache / OLD).mkdir()
    save_file({"old": np.ones(1)}, hub_cache / OLD / "model.safetensors")
    assert list(load_weights(f"lab/net@{OLD}").tensors) == ["old"]


def test_a_local_path_is_not_pinned(tmp_path):
    folder = str(write_resnet(tmp_path / "net@2"))
    assert pinned(folder) == folder


@pytest.mark.parametrize("error", [httpx.ProxyError, httpx.ReadTimeout, httpx.RemoteProtocolError])
def test_a_broken_download_is_one_message(hub_cache, monkeypatch, error):
    def download(*arguments, **options):
        raise error("The connection broke")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(UserError, match=f"lab/net.*{error.__name__}.*connection"):
        load_weights(f"lab/net@{OLD}")


def test_unusable_weights_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "net.pth").write_bytes(b"not safetensors")
    detr, resnet = write_detr(tmp_path / "detr"), write_resnet(tmp_path / "resnet")
    for source in (tmp_path / "net.pth", tmp_path / "gone", tmp_path, detr, "lab/gone"):
        with pytest.raises(UserError, match=str(source)):
            load_backbone(str(source))
    with pytest.raises(UserError, match="no tensor"):
        load_detector(str(resnet))
    (detr / "config.json").write_text('{"id2label": {"0": "cat"}}')
    with pytest.raises(UserError, match="person"):
        load_detector(str(detr))


def test_a_variant_with_more_layers_is_refused(tmp_path):
    file = write_resnet(tmp_path) / "model.safetensors"
    save_file(load_file(file) | {"layer1.0.se.fc1.weight": np.ones(2)}, tmp_path / "se.safetensors")
    with pytest.raises(UserError, match=r"layer1\.0\.se"):
        load_backbone(str(tmp_path / "se.safetensors"))


def test_bfloat16_stays_near_float32_and_boxes_stay_float32(tmp_path):
    source, pixels = str(write_detr(tmp_path)), np.stack(moving_pattern(2, 64, 64))
    exact, rounded = (
        jax.jit(Pretrained.__call__)(load_detector(source, dtype), pixels)[1]
        for dtype in (jnp.float32, jnp.bfloat16)
    )
    assert rounded.dtype == np.float32
    assert 0 < np.abs(exact - rounded).mean() < 0.02
