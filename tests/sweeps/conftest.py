import pytest

import jaxsocial
from jaxsocial.runtime.progress import log


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweeps") / "data"
    jaxsocial.prepare("synthetic", out=path, clips=42, frames=4, groups=4, box_features=8)
    return path


@pytest.fixture
def logged(caplog):
    log.addHandler(caplog.handler)
    yield caplog
    log.removeHandler(caplog.handler)
