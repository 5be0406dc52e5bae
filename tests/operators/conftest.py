import textwrap

import pytest

from tests.models.conftest import quick_compilation  # noqa: F401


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
