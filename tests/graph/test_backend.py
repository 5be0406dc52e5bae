from unittest.mock import Mock

import jax
import pytest

from jaxsocial.core import backend
from jaxsocial.core.backend import Backend, default_dtype


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        ("6.1", "float32"),
        ("7.0", "float32"),
        ("7.5", "float32"),
        ("8.0", "bfloat16"),
        ("9.0", "bfloat16"),
        ("12.0", "bfloat16"),
        ("gfx90a", "bfloat16"),
    ],
)
def test_cards_before_ampere_compute_in_float32(capability, dtype):
    assert default_dtype(Mock(jax.Device, platform="gpu", compute_capability=capability)) == dtype


def test_cpus_compute_in_float32_and_tpus_in_bfloat16():
    assert default_dtype(jax.devices("cpu")[0]) == "float32"
    assert default_dtype(Mock(jax.Device, platform="tpu")) == "bfloat16"


def test_kernels_need_a_jax_with_the_triton_backend(monkeypatch):
    assert Backend(kernels=True).kernels == (jax.__version_info__ < (0, 12))
    monkeypatch.setattr(backend, "has_triton", lambda: False)
    assert not Backend("gpu", kernels=True).kernels
