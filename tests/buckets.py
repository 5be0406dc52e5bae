"""A bucket in this process's memory, in place of Google's. Nothing reaches the network."""

import errno

import pytest
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem

from jaxsocial.runtime import paths
from jaxsocial.runtime.paths import to_path


class Objects(MemoryFileSystem):
    """As in a real bucket, folders are only prefixes, and nothing is appended to or renamed."""

    cachable = False

    def __init__(self):
        super().__init__()
        self.store, self.pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))

    def mkdir(self, path, create_parents=True, **options):
        pass

    def makedirs(self, path, exist_ok=False):
        pass

    def rmdir(self, path):
        pass

    def exists(self, path, **options):
        path = self._strip_protocol(path)
        return any(key == path or key.startswith(f"{path}/") for key in list(self.store))

    def mv(self, *paths, **options):
        raise OSError(errno.ENOTSUP, "A bucket cannot rename")

    def _open(self, path, mode="rb", **options):
        if mode not in ("rb", "wb"):
            raise OSError(errno.ENOTSUP, f"A bucket has no mode {mode}")
        return super()._open(path, mode, **options)


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """`gs://mock`. The working directory must stay empty, as a mangled path would land there."""
    objects, working = Objects(), tmp_path / "working"
    working.mkdir()
    monkeypatch.chdir(working)
    real = backend.fsspec_backend._get_filesystem
    monkeypatch.setattr(
        backend.fsspec_backend, "_get_filesystem", lambda n: real(n) if n == "file" else objects
    )
    monkeypatch.setattr(paths, "RENEW_SECONDS", 0.05)
    yield to_path("gs://mock")
    assert not list(working.iterdir())
