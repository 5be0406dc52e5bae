import errno
import fcntl
import subprocess
import sys
import threading

import pytest

from jaxsocial.runtime import paths
from jaxsocial.runtime.paths import LOCK, InUse, children, locked

HOLDER = """
import pathlib, sys
from jaxsocial.runtime.paths import locked
with locked(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def take(folder):
    with locked(folder):
        assert (folder / LOCK).exists()


def test_a_second_process_is_refused_until_the_first_is_killed(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(InUse, match="in use by another"):
            take(tmp_path)
        holder.kill()
    take(tmp_path)
    assert not children(tmp_path)


@pytest.fixture(params=["bucket", "disk without flock"])
def leased(request, bucket, monkeypatch, tmp_path):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    return bucket / "run" if request.param == "bucket" else tmp_path / "run"


def test_a_lease_holds_while_it_is_renewed_and_no_longer(leased, monkeypatch):
    with locked(leased), monkeypatch.context() as patch, pytest.raises(InUse):
        patch.setattr(paths, "RENEWALS_MISSED", 1000)  # however busy this machine is
        take(leased)
    (leased / LOCK).write_text("of a killed process")
    take(leased)
    assert not children(leased)


def test_a_holder_that_was_taken_over_ends_and_spares_the_new_lease(leased, monkeypatch):
    ended = threading.Event()

    def hard_exit(message, status):
        ended.set()
        raise RuntimeError(message)

    monkeypatch.setattr(paths, "hard_exit", hard_exit)
    with locked(leased):
        while not ended.wait(0.01):
            (leased / LOCK).write_text("another")
    assert (leased / LOCK).read_text() == "another"
