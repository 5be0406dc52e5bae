"""Both forms of each operator's PyTorch twin against the product's own training step."""

import pytest

pytest.importorskip("torch_geometric")

from benchmarks.product import Product
from benchmarks.twins.operators import OPERATORS, OperatorTwin
from benchmarks.workloads import Workload

pytestmark = pytest.mark.usefixtures("quick_compilation")
TINY = Workload(batch=3, frames=7, fill=0.7, box_features=10, frame_features=6, width=8, clips=12)


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_twins_give_the_products_logits_and_gradients(tmp_path, operator):
    settings = {"model.operator": operator, "model.layers": 1, "model.scales": [1, 2]}
    Product(TINY, tmp_path / "data", settings).export(tmp_path / "case")
    for form in ("pyg", "eager"):
        errors = OperatorTwin(tmp_path / "case", form).check()["errors"]
        assert "gradients/graph" in errors and max(errors.values()) < 1e-4, form
