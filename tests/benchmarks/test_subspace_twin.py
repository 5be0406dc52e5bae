import pytest

pytest.importorskip("torch")

from benchmarks.cases import Product
from benchmarks.models import agrees
from benchmarks.twins.harness import Twin

MODULE = "benchmarks.twins.subspace"


def test_the_twin_has_the_same_loss_and_gradients(tmp_path):
    product = Product(MODULE, "paper", tmp_path / "data", tiny=True)
    errors = Twin(MODULE, product.export(), "eager").errors
    assert {"gradients/examples", "scores/label"} <= errors.keys()
    assert agrees(errors, "float32"), errors
