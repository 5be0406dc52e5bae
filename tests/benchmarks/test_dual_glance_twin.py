import pytest

pytest.importorskip("torch")

from benchmarks.cases import Product
from benchmarks.models import agrees
from benchmarks.twins.harness import Twin

MODULE = "benchmarks.twins.dual_glance"


def test_the_twin_has_the_same_loss_and_gradients(tmp_path):
    product = Product(MODULE, "boxes", tmp_path / "data", tiny=True)
    errors = Twin(MODULE, product.export(), "eager").errors
    assert {"gradients/first", "gradients/second"} <= errors.keys()
    assert agrees(errors, "float32"), errors
