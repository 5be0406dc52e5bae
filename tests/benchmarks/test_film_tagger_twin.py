"""The PyTorch twin gives the loss and gradients of the product's own steps."""

import pytest

pytest.importorskip("torch")

from benchmarks.cases import Product
from benchmarks.models import agrees
from benchmarks.twins.harness import Twin

MODULE = "benchmarks.twins.film_tagger"


def test_the_correctors_twin_agrees(tmp_path):
    """The benchmark itself checks every workload before it times one."""
    exported = Product(MODULE, "paper_corrector", tmp_path / "data", tiny=True).export()
    errors = Twin(MODULE, exported, "eager").errors
    assert "gradients/corrector" in errors
    assert agrees(errors, "float32"), errors
