"""Several processes as one job, on JAX's distributed runtime. With one, all of this is idle.

Inside `together`, all hosts must call `gather`, `run_on_host0` and `same` in the same order, from one
thread. Values travel as JSON.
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
from jaxsocial.runtime import cluster, signals
from jaxsocial.runtime.caches import cache_compilations
from jaxsocial.runtime.progress import log

BEATS = "jaxsocial/beats"
GRACE_SECONDS = 10  # for all hosts to hear of a failure by themselves, and raise it
CONTINUES = "The same command continues from the last checkpoint."


class Failure(NamedTuple):
    status: int
    message: str


class Watchdog:
    """Counts seconds by its own ticks, so that a job that was suspended as a whole goes on."""

    def __init__(self, client: Any, host: int, hosts: int, patience: int, lingers: bool) -> None:
        """`client` reaches the coordinator, whose own host `lingers` to let the others speak."""
        self.failure: Failure | None = None  # the first that this host met or heard of
        self._client, self._host, self._patience, self._lingers = client, host, patience, lingers
        self._silence = Counter(dict.fromkeys(range(hosts), 0))
        self._closed = threading.Event()
        # Two, as a call to a frozen coordinator never returns.
        self._threads = [
            threading.Thread(target=job, name="jaxsocial-watchdog", daemon=True)
            for job in (self._beat, self._judge)
        ]
        for thread in self._threads:
            thread.start()

    def fail(self, failure: Failure) -> None:
        self.failure = self.failure or failure

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(GRACE_SECONDS)

    def _beat(self) -> None:
        heard: dict[int, int] = {}
        for beat in itertools.count():
            with suppress(RuntimeError):  # which counts as silence
                own = json.dumps([self._host, beat, self.failure])
                self._client.key_value_set(f"{BEATS}/{self._host}", own, allow_overwrite=True)
                for _, text in self._client.key_value_dir_get(BEATS):
                    host, latest, failure = json.loads(text)
                    if heard.get(host) != latest:
                        heard[host], self._silence[host] = latest, 0
                    if failure:
                        self.fail(Failure(*failure))
            if self._closed.wait(0.5):
                with suppress(RuntimeError):
                    self._client.key_value_delete(f"{BEATS}/{self._host}")
                return

    def _judge(self) -> None:
        failed_for = 0
        while not self._closed.wait(1):
            self._silence.update(list(self._silence))
            failed_for += self.failure is not None
            if self.failure and failed_for >= min(GRACE_SECONDS, self._patience):
                self._end(self.failure)
            [(host, seconds)] = self._silence.most_common(1)
            if seconds > self._patience:
                # Without the coordinator, not even this host's own beats come back.
                who = "the coordinator" if self._silence[self._host] > 2 else f"host {host}"
                lost = f"Error: Lost {who}: no sign of life for {self._patience} s. {CONTINUES}"
                self._end(self.failure or Failure(EXIT_LOST, lost))

    def _end(self, failure: Failure) -> None:
        time.sleep(2 * self._lingers)
        hard_exit(failure.message, failure.status)


Value = TypeVar("Value")
_NEVER_MS = (1 << 31) - 1  # the watchdog sets the limit
_LOST_CONTACT = re.compile(r"Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED|CoordinationService")

_team: "_Team | None" = None
_rounds = 0


def count() -> int:
    """The hosts that have joined."""
    return sys.modules["jax"].process_count() if cluster.is_joined() else 1


def index() -> int:
    return sys.modules["jax"].process_index() if cluster.is_joined() else 0


def is_first() -> bool:
    """Whether this host is the one that logs, prints and writes."""
    return index() == 0


@contextmanager
def scope() -> Iterator[None]:
    """Runs a job on the hosts that the environment names, and ends on all as it ends on any."""
    cluster.join()
    with cache_compilations(), _as_team():  # which cache is safe depends on who has joined
        yield


@contextmanager
def _as_team() -> Iterator[None]:
    global _team
    if _team or count() == 1:
        yield
        return
    level, _team = log.level, _Team()
    log.setLevel(level if is_first() else logging.ERROR)
    try:
        with signals.handled(_team.take_signal), _clean_stdout():
            try:
                yield
                gather(None)
            except BaseException as error:
                _team.share(error)
                raise
    finally:
        _team.watchdog.close()
        _team = None
        log.setLevel(level)


def gather(value: Value) -> list[Value]:
    """Each host's value, once all have given theirs."""
    return _team.gather(value) if _team else [value]


def run_on_host0(function: Callable[[], Value]) -> Value:
    """What `function` returns on the first host. The others wait for it."""
    values: list[Any] = gather(function() if not _team or is_first() else None)
    return values[0]


def assert_equal(value: Any, what: str) -> None:
    values = gather(hashlib.sha256(json.dumps(value).encode()).hexdigest())
    if other := next((host for host, own in enumerate(values) if own != values[0]), 0):
        raise UserError(
            f"Hosts 0 and {other} differ in {what}. Give all hosts the same command and version "
            "of jaxsocial, and files that they all share."
        )


class _Team:
    def __init__(self) -> None:
        self._client, is_coordinator = cluster.connection()
        self._knows = False  # all hosts know of a failure
        self._exchange(None, None)  # a host that is still busy elsewhere is not lost
        self.watchdog = Watchdog(self._client, index(), count(), cluster.patience(), is_coordinator)

    def gather(self, value: Any) -> list[Any]:
        values, failures = zip(*self._exchange(value, self.watchdog.failure), strict=True)
        for status, message in filter(None, failures):
            self._knows = True
            if status in signals.STATUSES:
                raise signals.ending(signals.STATUSES[status])
            kind = UserError if status == EXIT_USAGE else RuntimeError
            raise kind(message.removeprefix("Error: "))
        return list(values)

    def take_signal(self, number: int) -> None:
        self.watchdog.fail(_failure(signals.ending(number)))

    def share(self, error: BaseException) -> None:
        """Returns once all hosts know. If one cannot hear, the watchdog ends them all."""
        if self._knows:
            return
        self.watchdog.fail(failure := _failure(error))
        try:
            if failure.status != EXIT_LOST:
                self._exchange(None, failure)
                return
        except RuntimeError:
            pass
        threading.Event().wait()

    def _exchange(self, value: Any, failure: Failure | None) -> list[list[Any]]:
        global _rounds
        # Two folders take turns: no host gets two rounds ahead of one that is still reading.
        folder, _rounds = f"jaxsocial/round{_rounds % 2}", _rounds + 1
        own = json.dumps([value, failure])
        self._client.key_value_set(f"{folder}/{index():06}", own, allow_overwrite=True)
        self._client.wait_at_barrier(folder, _NEVER_MS)
        return [json.loads(text) for _, text in sorted(self._client.key_value_dir_get(folder))]


@contextmanager
def _clean_stdout() -> Iterator[None]:
    """Gloo announces each connection on the process's stdout, which is for results alone."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "wb") as stdout, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            with redirect_stdout(sys.stderr):
                yield
        finally:
            os.dup2(stdout.fileno(), 1)


def _failure(error: BaseException) -> Failure:
    where = f"On host {index()}: " if index() else ""
    status = 130 if isinstance(error, KeyboardInterrupt) else getattr(error, "code", None)
    if status in signals.STATUSES:
        return Failure(status, f"Stopped by a signal. {CONTINUES}")
    if isinstance(error, UserError | OSError):
        return Failure(EXIT_USAGE, f"Error: {where}{error}")
    if _LOST_CONTACT.search(str(error)):
        cause = str(error).splitlines()[0]
        return Failure(EXIT_LOST, f"Error: Lost contact with another host. {CONTINUES}\n({cause})")
    return Failure(EXIT_CRASHED, where + "".join(traceback.format_exception(error)))
