"""Joining from the environment, and the loss of a host. Real processes, on loopback."""

import signal
from pathlib import Path

import jax
import pytest

from benchmarks.hosts import start
from jaxsocial import UserError
from jaxsocial.runtime import distributed

# Host 1 meets its fate, while host 0 waits for it inside a compiled program.
SCRIPT = """
import os, sys, jax, numpy
from jax.experimental.multihost_utils import process_allgather
from jaxsocial import UserError
from jaxsocial.runtime import distributed

if sys.argv[1] == "fails":  # the user's own way to join
    address, host = os.environ.pop("JAXSOCIAL_COORDINATOR"), int(os.environ["JAXSOCIAL_PROCESS"])
    jax.distributed.initialize(
        address, 2, host, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
with distributed.scope():
    process_allgather(numpy.ones(1))
    if distributed.index() == 1 and sys.argv[1] == "fails":
        raise UserError("A record is corrupt.")
    if distributed.index() == 1:
        os.kill(os.getpid(), int(sys.argv[1]))
    process_allgather(numpy.ones(1))
"""


@pytest.mark.parametrize(
    ("fate", "status", "message"),
    [
        (signal.SIGKILL.value, 75, "Error: Lost "),
        (signal.SIGSTOP.value, 75, "Error: Lost host 1: no sign of life for 5 s."),
        ("fails", 2, "Error: On host 1: A record is corrupt."),
    ],
)
def test_a_host_that_waits_for_a_lost_one_ends_with_a_message(fate, status, message):
    root = str(Path(__file__).parents[2])
    processes = start(["-c", SCRIPT, fate], 2, 1, JAXSOCIAL_TIMEOUT="5", PYTHONPATH=root)
    try:
        printed, log = processes[0].communicate(timeout=200)
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert (processes[0].returncode, printed) == (status, ""), log
    assert message in log and "Traceback" not in log


@pytest.fixture
def join(monkeypatch):
    """Gives the arguments with which JAX would have been joined. No socket is opened."""
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))

    def join(**environment):
        for name, value in ({"PROCESSES": "2", "PROCESS": "1"} | environment).items():
            monkeypatch.setenv(f"JAXSOCIAL_{name}", value)
        distributed.join()
        return calls.pop() if calls else None

    return join


def test_the_environment_says_how_to_join(join):
    assert join(COORDINATOR="") is None
    assert "coordinator_address" not in join(COORDINATOR="auto")
    local = join(COORDINATOR="127.0.0.1:7000", LOCAL_DEVICES="2, 3")
    assert local["coordinator_bind_address"] == "127.0.0.1:7000"
    assert (local["num_processes"], local["process_id"], local["local_device_ids"]) == (
        2,
        1,
        [2, 3],
    )
    assert local["cluster_detection_method"] == "deactivate"
    assert join(COORDINATOR="node.invalid:7000")["coordinator_bind_address"] is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("COORDINATOR", "127.0.0.1"),
        ("COORDINATOR", "127.0.0.1:70000"),
        ("PROCESSES", ""),
        ("PROCESS", "2"),
        ("LOCAL_DEVICES", "gpu0"),
        ("TIMEOUT", "1m"),
    ],
)
def test_a_mistake_in_the_environment_is_named(join, name, value):
    with pytest.raises(UserError, match=f"JAXSOCIAL_{name} must"):
        join(**{"COORDINATOR": "127.0.0.1:7000", name: value})
