from types import SimpleNamespace

import jax
import pytest

from jaxsocial.config import TrainConfig
from jaxsocial.training.devices import local_target


@pytest.mark.parametrize(
    ("platform", "kind", "settings", "dtype", "kernels"),
    [
        ("cpu", "cpu", {}, "float32", False),
        ("tpu", "TPU v5 lite", {}, "bfloat16", False),
        ("gpu", "NVIDIA H100 80GB HBM3", {}, "bfloat16", True),
        ("gpu", "NVIDIA H200", {}, "bfloat16", True),
        ("gpu", "NVIDIA H200", {"kernels": False}, "bfloat16", False),
        ("gpu", "NVIDIA H200", {"precision": "float32"}, "float32", False),
        ("gpu", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", {}, "bfloat16", False),
        ("gpu", "NVIDIA H20", {}, "bfloat16", False),
        ("gpu", "NVIDIA A100-SXM4-80GB", {}, "bfloat16", False),
    ],
)
def test_precision_and_kernels_follow_the_device(
    monkeypatch, platform, kind, settings, dtype, kernels
):
    device = SimpleNamespace(platform=platform, device_kind=kind)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    target = local_target(TrainConfig(**settings))
    assert (target.platform, target.dtype.name, target.kernels) == (platform, dtype, kernels)
