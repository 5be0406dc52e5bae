"""Every form of the PyTorch twin against the product's own training step, in float32."""

import jax
import pytest
from flax.traverse_util import flatten_dict

torch = pytest.importorskip("torch")

from benchmarks.product import Product  # noqa: E402
from benchmarks.step import agrees  # noqa: E402
from benchmarks.twins.msgrm_step import Twin, relative_error  # noqa: E402
from benchmarks.workloads import FORMS, Workload  # noqa: E402

STEPS = 3
TINY = Workload(
    batch=3, frames=11, fill=0.5, box_features=10, frame_features=6, width=8, members=2, clips=12
)
# Overlapping with a stride that does not divide the window, apart, and overlapping by half.
# At 11 frames, each ends in a short window.
WINDOWS = {"model.windows": [7, 6, 4], "model.strides": [3, 6, 2]}
# The other forms differ from these in options of a GPU, or in precision.
CHECKED = ["eager", "pyg", "compiled", "streams", "vmap", "vmap-uncompiled"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The product's case, and its weights after a few steps."""
    folder = tmp_path_factory.mktemp("twin")
    product = Product(TINY, folder / "data", WINDOWS)
    product.export(folder / "case", steps=STEPS)
    product.run(STEPS - 1)
    return folder / "case", flatten_dict(jax.device_get(product.state.params), sep="/")


@pytest.mark.parametrize("form", CHECKED)
def test_the_twin_trains_as_the_product_does(exported, form):
    if FORMS[form].edges:
        pytest.importorskip("torch_geometric")
    case, trained = exported
    # Traced, but without Inductor's minutes of C++. The benchmark checks that code itself.
    twin = Twin(case, form, backend="eager")

    errors = twin.check()["errors"]
    assert {"logits", "gradients/graph", "gradients/lstm"} <= errors.keys()
    assert max(errors.values()) < 1e-5

    twin.run(STEPS - 1)
    assert twin.params.keys() == trained.keys()
    for name, initial in twin.stored("params/").items():
        expected = torch.tensor(trained[name].swapaxes(1, -1))[: twin.runs]
        moved = twin.params[name] - initial
        assert relative_error([moved], [expected - initial]) < 1e-3, name


def test_a_twin_with_other_links_does_not_agree(exported):
    twin = Twin(exported[0], "eager")
    twin.model.tau = 0.0
    assert not agrees(twin.check()["errors"], "float32")
