import pytest

pytest.importorskip("torch")

from benchmarks.cases import Product
from benchmarks.models import agrees
from benchmarks.twins.harness import Twin

MODULE = "benchmarks.twins.dual_glance"


@pytest.mark.parametrize(("workload", "group"), [("boxes", "first"), ("second", "regions")])
def test_the_twin_has_the_same_loss_and_gradients(tmp_path, workload, group):
    product = Product(MODULE, workload, tmp_path / "data", tiny=True)
    errors = Twin(MODULE, product.export(), "eager").errors
    assert f"gradients/{group}" in errors and agrees(errors, "float32"), errors
