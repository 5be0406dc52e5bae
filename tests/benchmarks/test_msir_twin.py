"""MSIR's PyTorch twin against the product's own step, in float32."""

import pytest

pytest.importorskip("torch")

from benchmarks.cases import Product
from benchmarks.models import agrees
from benchmarks.twins.harness import Twin

pytestmark = pytest.mark.usefixtures("quick_compilation")

MODULE = "benchmarks.twins.msir"


@pytest.mark.parametrize("workload", ["paper", "boxes"])
def test_the_twin_agrees_and_would_not_with_other_positions(workload, tmp_path):
    exported = Product(MODULE, workload, tmp_path / "data", tiny=True).export()
    errors = Twin(MODULE, exported, "eager").errors
    assert {"loss", "scores/action", "gradients/sub_groups"} <= errors.keys()
    assert max(errors.values()) < 1e-4

    exported["arrays"]["stats"]["centre"]["std"] *= 2
    assert not agrees(Twin(MODULE, exported, "eager").errors, "float32")
