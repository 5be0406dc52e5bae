"""Several processes as one job, on JAX's distributed runtime. With one, all of this is idle.

`scope` joins the hosts that the environment names, which the scripts in launch/ set. Inside it, all
hosts must call `gather`, `run_on_host0` and `assert_equal` in the same order, from one thread.
Values travel as JSON.
"""

import hashlib
import itertools
import json
import logging
import os
import re
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, NamedTuple, TypeVar

from jaxsocial.errors import EXIT_CRASHED, EXIT_LOST, EXIT_USAGE, UserError, hard_exit
from jaxsocial.runtime import COORDINATOR, LOCAL_DEVICES, PROCESS, PROCESSES, TIMEOUT, signals
from jaxsocial.runtime.caches import cache_compilations
from jaxsocial.runtime.progress import log

DEFAULT_TIMEOUT_SECONDS = 60
JOIN_TIMEOUT_FACTOR = 5  # joining may take longer, as hosts start at different times
_PREEMPTION_SERVICE = "jax_enable_preemption_service"
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):\d+", re.IGNORECASE)

HEARTBEATS = "jaxsocial/beats"
GRACE_SECONDS = 10  # for all hosts to learn of a failure by themselves, and raise it
CONTINUES = "The same command continues from the last checkpoint."


def is_joined() -> bool:
    """Returns whether JAX's distributed runtime is up, without importing JAX."""
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def timeout_seconds() -> int:
    """Returns the seconds of silence after which a host is lost."""
    return _number(TIMEOUT, 3, 86_400) if os.environ.get(TIMEOUT) else DEFAULT_TIMEOUT_SECONDS


def _connection() -> tuple[Any, bool]:
    """Returns the coordinator's client, and whether the coordinator runs in this process."""
    from jax._src.distributed import global_state  # as Orbax does: JAX has no public name for it

    return global_state.client, global_state.service is not None


def join() -> None:
    """Joins the hosts, unless there is no coordinator or the user has joined them already."""
    address = os.environ.get(COORDINATOR, "").strip()
    if not address or is_joined():
        return
    options, seconds = _options(address), JOIN_TIMEOUT_FACTOR * timeout_seconds()
    import jax

    preemption_service = getattr(jax.config, _PREEMPTION_SERVICE)
    jax.config.update(_PREEMPTION_SERVICE, False)  # it would swallow SIGTERM
    late = f"Error: Not all hosts joined {address} in {seconds} s. Check {COORDINATOR} on each."
    timer = threading.Timer(seconds, hard_exit, (late, EXIT_LOST))
    timer.start()
    try:
        # JAX's own limits abort the process with a stack dump, so they come after ours.
        jax.distributed.initialize(
            **options, initialization_timeout=2 * seconds, heartbeat_timeout_seconds=seconds
        )
        jax.devices()  # hosts tell each other of theirs
    except (RuntimeError, ValueError) as error:
        message = f"Cannot join the hosts at {COORDINATOR}={address}: {error}"
        if is_joined():  # by half: an ordinary exit would wait for the others
            hard_exit(f"Error: {message}", EXIT_USAGE)
        raise UserError(message) from error
    finally:
        timer.cancel()
        jax.config.update(_PREEMPTION_SERVICE, preemption_service)


def _options(address: str) -> dict[str, Any]:
    """Returns the arguments of `jax.distributed.initialize`, from the environment."""
    options: dict[str, Any] = {}
    if devices := os.environ.get(LOCAL_DEVICES, "").strip():
        if not re.fullmatch(r"\d+(\s*,\s*\d+)*", devices):
            raise UserError(f"{LOCAL_DEVICES} must list GPUs, such as 0,1; got '{devices}'.")
        options["local_device_ids"] = [int(device) for device in devices.split(",")]
    if address.lower() == "auto":
        return options
    port = re.fullmatch(r"[^/\s]+:(\d+)", address)
    if not port or not 0 < int(port[1]) < 1 << 16:
        raise UserError(f"{COORDINATOR} must be HOST:PORT, or auto on a TPU pod; got '{address}'.")
    processes = _number(PROCESSES, 1, 999_999)
    return options | {
        "coordinator_address": address,
        # JAX listens on all interfaces otherwise.
        "coordinator_bind_address": address if _LOOPBACK.fullmatch(address) else None,
        "num_processes": processes,
        "process_id": _number(PROCESS, 0, processes - 1),
        "cluster_detection_method": "deactivate",
    }


def _number(name: str, low: int, high: int) -> int:
    text = os.environ.get(name, "").strip()
    if not text.isdecimal() or not low <= int(text) <= high:
        raise UserError(f"{name} must be a whole number from {low} to {high}; got '{text}'.")
    return int(text)


class HostFailure(NamedTuple):
    """Why a host stops: its exit status, and the message for the user."""

    status: int
    message: str


class Watchdog:
    """Sends this host's heartbeats, and ends the process if another host fails or falls silent.

    It counts seconds by its own ticks, so that a job that was suspended as a whole goes on.
    """

    def __init__(self, client: Any, host: int, hosts: int, timeout: int, lingers: bool) -> None:
        """Starts watching. The coordinator's host `lingers` at the end, so others can report."""
        self.failure: HostFailure | None = None  # the first that this host met or learned of
        self._client, self._host, self._timeout, self._lingers = client, host, timeout, lingers
        self._silence = Counter(dict.fromkeys(range(hosts), 0))
        self._closed = threading.Event()
        # Two, as a call to a frozen coordinator never returns.
        self._threads = [
            threading.Thread(target=job, name="jaxsocial-watchdog", daemon=True)
            for job in (self._send_heartbeats, self._check_heartbeats)
        ]
        for thread in self._threads:
            thread.start()

    def fail(self, failure: HostFailure) -> None:
        """Records a failure, unless an earlier one is known."""
        self.failure = self.failure or failure

    def close(self) -> None:
        """Stops watching."""
        self._closed.set()
        for thread in self._threads:
            thread.join(GRACE_SECONDS)

    def _send_heartbeats(self) -> None:
        last_beats: dict[int, int] = {}
        for beat in itertools.count():
            with suppress(RuntimeError):  # which counts as silence
                message = json.dumps([self._host, beat, self.failure])
                self._client.key_value_set(
                    f"{HEARTBEATS}/{self._host}", message, allow_overwrite=True
                )
                for _, text in self._client.key_value_dir_get(HEARTBEATS):
                    host, latest, failure = json.loads(text)
                    if last_beats.get(host) != latest:
                        last_beats[host], self._silence[host] = latest, 0
                    if failure:
                        self.fail(HostFailure(*failure))
            if self._closed.wait(0.5):
                with suppress(RuntimeError):
                    self._client.key_value_delete(f"{HEARTBEATS}/{self._host}")
                return

    def _check_heartbeats(self) -> None:
        failed_for = 0
        while not self._closed.wait(1):
            self._silence.update(list(self._silence))
            failed_for += self.failure is not None
            if self.failure and failed_for >= min(GRACE_SECONDS, self._timeout):
                self._end(self.failure)
            [(host, seconds)] = self._silence.most_common(1)
            if seconds > self._timeout:
                # Without the coordinator, not even this host's own beats come back.
                who = "the coordinator" if self._silence[self._host] > 2 else f"host {host}"
                lost = f"Error: Lost {who}: no sign of life for {self._timeout} s. {CONTINUES}"
                self._end(self.failure or HostFailure(EXIT_LOST, lost))

    def _end(self, failure: HostFailure) -> None:
        time.sleep(2 * self._lingers)
        hard_exit(failure.message, failure.status)


Value = TypeVar("Value")
_NEVER_MS = (1 << 31) - 1  # the watchdog sets the limit
_LOST_CONTACT = re.compile(r"Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED|CoordinationService")

_group: "_HostGroup | None" = None
_rounds = 0


def count() -> int:
    """Returns the number of hosts that have joined."""
    return sys.modules["jax"].process_count() if is_joined() else 1


def index() -> int:
    """Returns this host's number, from 0."""
    return sys.modules["jax"].process_index() if is_joined() else 0


def is_first() -> bool:
    """Returns whether this host is the one that logs, prints and writes."""
    return index() == 0


@contextmanager
def scope() -> Iterator[None]:
    """Runs a job on the hosts that the environment names, and ends on all as it ends on any."""
    join()
    with cache_compilations(), _as_group():  # which cache is safe depends on who has joined
        yield


@contextmanager
def _as_group() -> Iterator[None]:
    global _group
    if _group or count() == 1:
        yield
        return
    level, _group = log.level, _HostGroup()
    log.setLevel(level if is_first() else logging.ERROR)
    try:
        with signals.handled(_group.take_signal), _clean_stdout():
            try:
                yield
                gather(None)
            except BaseException as error:
                _group.broadcast(error)
                raise
    finally:
        _group.watchdog.close()
        _group = None
        log.setLevel(level)


def gather(value: Value) -> list[Value]:
    """Returns each host's value, once all have given theirs."""
    return _group.gather(value) if _group else [value]


def run_on_host0(function: Callable[[], Value]) -> Value:
    """Calls `function` on the first host, and returns its result on all."""
    values: list[Any] = gather(function() if not _group or is_first() else None)
    return values[0]


def assert_equal(value: Any, what: str) -> None:
    """Refuses to go on unless all hosts have the same value. `what` names it in the message."""
    values = gather(hashlib.sha256(json.dumps(value).encode()).hexdigest())
    if other := next((host for host, digest in enumerate(values) if digest != values[0]), 0):
        raise UserError(
            f"Hosts 0 and {other} differ in {what}. Give all hosts the same command and version "
            "of jaxsocial, and files that they all share."
        )


class _HostGroup:
    """The hosts of one `scope`, which exchange values through the coordinator's store."""

    def __init__(self) -> None:
        self._client, is_coordinator = _connection()
        self._failure_is_known = False
        self._exchange(None, None)  # a host that is still busy elsewhere is not lost
        self.watchdog = Watchdog(self._client, index(), count(), timeout_seconds(), is_coordinator)

    def gather(self, value: Any) -> list[Any]:
        values, failures = zip(*self._exchange(value, self.watchdog.failure), strict=True)
        for status, message in filter(None, failures):
            self._failure_is_known = True
            if status in signals.STATUSES:
                raise signals.ending(signals.STATUSES[status])
            kind = UserError if status == EXIT_USAGE else RuntimeError
            raise kind(message.removeprefix("Error: "))
        return list(values)

    def take_signal(self, number: int) -> None:
        self.watchdog.fail(_failure(signals.ending(number)))

    def broadcast(self, error: BaseException) -> None:
        """Tells all hosts of an error. If one cannot be reached, the watchdog ends them all."""
        if self._failure_is_known:
            return
        self.watchdog.fail(failure := _failure(error))
        try:
            if failure.status != EXIT_LOST:
                self._exchange(None, failure)
                return
        except RuntimeError:
            pass
        threading.Event().wait()

    def _exchange(self, value: Any, failure: HostFailure | None) -> list[list[Any]]:
        global _rounds
        # Two folders take turns: no host gets two rounds ahead of one that is still reading.
        folder, _rounds = f"jaxsocial/round{_rounds % 2}", _rounds + 1
        message = json.dumps([value, failure])
        self._client.key_value_set(f"{folder}/{index():06}", message, allow_overwrite=True)
        self._client.wait_at_barrier(folder, _NEVER_MS)
        return [json.loads(text) for _, text in sorted(self._client.key_value_dir_get(folder))]


@contextmanager
def _clean_stdout() -> Iterator[None]:
    """Keeps stdout for results: Gloo would announce each connection there."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "wb") as stdout, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            with redirect_stdout(sys.stderr):
                yield
        finally:
            os.dup2(stdout.fileno(), 1)


def _failure(error: BaseException) -> HostFailure:
    """Returns the exit status and message with which an error ends the job."""
    where = f"On host {index()}: " if index() else ""
    status = 130 if isinstance(error, KeyboardInterrupt) else getattr(error, "code", None)
    if status in signals.STATUSES:
        return HostFailure(status, f"Stopped by a signal. {CONTINUES}")
    if isinstance(error, UserError | OSError):
        return HostFailure(EXIT_USAGE, f"Error: {where}{error}")
    if _LOST_CONTACT.search(str(error)):
        cause = str(error).splitlines()[0]
        return HostFailure(
            EXIT_LOST, f"Error: Lost contact with another host. {CONTINUES}\n({cause})"
        )
    return HostFailure(EXIT_CRASHED, where + "".join(traceback.format_exception(error)))
