import pytest

from tests.training.tiny import program_of


@pytest.fixture(scope="session")
def program(clips):
    """The program of `tiny_run`: one member on four devices."""
    return program_of(clips)
