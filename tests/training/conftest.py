import pytest

from tests.training.tiny import compile_tiny


@pytest.fixture(scope="session")
def compiled(clips):
    """The compiled steps of `tiny_run`: one run on four devices."""
    return compile_tiny(clips)
