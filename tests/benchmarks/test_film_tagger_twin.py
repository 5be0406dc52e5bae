"""The PyTorch twin gives the loss and gradients of the product's own steps."""

import pytest

pytest.importorskip("torch")

from benchmarks.cases import Product
from benchmarks.models import agrees
from benchmarks.twins.harness import Twin

MODULE = "benchmarks.twins.film_tagger"


@pytest.mark.parametrize("name", ["default_tagger", "paper_corrector"])
def test_the_twin_agrees(tmp_path, name):
    exported = Product(MODULE, name, tmp_path / "data", tiny=True).export()
    errors = Twin(MODULE, exported, "eager").errors
    assert f"gradients/{name.partition('_')[2]}" in errors
    assert agrees(errors, "float32"), errors
