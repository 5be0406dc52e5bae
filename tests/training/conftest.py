from functools import partial
from types import SimpleNamespace

import pytest

import jaxsocial
from jaxsocial.models import MODELS
from jaxsocial.runtime.progress import log
from tests.training import toy
from tests.training.tiny import compile_tiny

# Each step takes all 25 training records, so a reference needs no sampler.
PLAIN = """
model.name: plain
data.validation: 0
train: {batch_size: 25, steps: 6, learning_rate: 0.05, log_every: 2}
"""


@pytest.fixture(scope="session")
def compiled(clips):
    """The compiled steps of `tiny_run`: one run on four devices."""
    return compile_tiny(clips)


@pytest.fixture(scope="session")
def views(tmp_path_factory):
    return toy.write(tmp_path_factory.mktemp("views") / "data")


@pytest.fixture
def plain(views, tmp_path, monkeypatch):
    """jaxsocial's `train`, `sweep` and `build`, for `toy.Plain` on the `views`."""
    monkeypatch.setitem(MODELS, "plain", toy.Plain)
    (config := tmp_path / "plain.yaml").write_text(PLAIN)
    functions = jaxsocial.train, jaxsocial.sweep, jaxsocial.build
    return SimpleNamespace(**{f.__name__: partial(f, config, data=views) for f in functions})


@pytest.fixture
def logged(caplog):
    log.addHandler(caplog.handler)
    yield caplog
    log.removeHandler(caplog.handler)
