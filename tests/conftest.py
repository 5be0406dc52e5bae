"""Sets the environment before any test imports JAX. Commands run by tests inherit it."""

import gc
import os
import tempfile
import textwrap
from pathlib import Path

import pytest

from tests import shapes

_compilation_cache = tempfile.TemporaryDirectory(prefix="jaxsocial-tests-")

os.environ.update(
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    JAX_NUM_CPU_DEVICES="4",
)
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _compilation_cache.name)
os.environ.setdefault("JAX_PLATFORMS", "cpu")
if not os.environ.get("JAXSOCIAL_DATA"):
    os.environ["HF_HUB_OFFLINE"] = "1"

shapes.install()
pytest_plugins = ["tests.buckets"]

QUICKLY_COMPILED = ("models", "operators", "plugins")  # folders of tests


# What `make test` leaves to `make test-all`: files, folders or single tests that compile much.
SLOW = (
    "backbones/test_parity.py",
    "benchmarks/",
    "graph/test_kernels.py",
    "models/test_backbone.py",
    "models/test_dual_glance_pixels.py",
    "models/test_levels.py",
    "models/test_properties.py",
    "operators/test_flax.py::test_a_run_on_four_devices",
    "operators/test_guide.py",
    "operators/test_in_the_model.py",
    "operators/test_layers.py",
    "operators/test_properties.py",
    "released/test_models.py",
    "runtime/test_distributed.py",
    "sweeps/test_train.py",
    "test_api.py::test_srivs_label_groups",
    "test_cli.py::test_the_demo_beats",
    "test_docs.py::test_the_commands_run",
    "test_docs.py::test_the_tutorial",
    "test_every_model.py",
    "test_predictor.py",
    "test_testing.py",
    "training/test_compile.py",
    "training/test_hosts.py",
    "training/test_kernels.py",
    "training/test_optimizer.py",
    "training/test_warm_start.py",
)

# JAX's caches grow to millions of objects, which Python would search for cycles far too often.
gc.set_threshold(100_000, 20, 100)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(SLOW):
            item.add_marker(pytest.mark.slow)


def pytest_unconfigure():
    gc.freeze()  # nor need it do so before it exits
    _compilation_cache.cleanup()


@pytest.fixture(scope="module")
def quick_compilation():
    """For tiny programs that run once, where optimising them would be most of the tests' time."""
    import jax

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True, scope="module")
def _quick_compilation_by_folder(request):
    if request.path.parent.name in QUICKLY_COMPILED:
        request.getfixturevalue("quick_compilation")


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a user's file into an empty working directory, on a machine with an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("JAXSOCIAL_TRUST", raising=False)

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(textwrap.dedent(text))

    return write


@pytest.fixture(scope="session")
def real_data() -> Path:
    """The folder of real datasets. Asking for it also marks a test that downloads weights."""
    folder = os.environ.get("JAXSOCIAL_DATA")
    if not folder:
        pytest.skip("needs real data or hub weights: set JAXSOCIAL_DATA to the data folder")
    assert Path(folder).is_dir(), f"JAXSOCIAL_DATA={folder} is not a folder"
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """A dataset of 60 ragged synthetic clips with two label groups."""
    from tests.data import ragged

    return ragged.write(tmp_path_factory.mktemp("clips") / "dataset", ragged.entries())


@pytest.fixture(scope="session")
def tiny_run(clips, tmp_path_factory) -> Path:
    """The preset msgrm/demo with the settings `TINY`, trained on `clips`. Copy it to change it."""
    import jaxsocial
    from tests.training.tiny import TINY

    out = tmp_path_factory.mktemp("tiny") / "run"
    jaxsocial.train("msgrm/demo", TINY, data=clips.path, out=out)
    return out
