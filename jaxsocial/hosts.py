"""Several processes as one job, on JAX's distributed runtime. With one, all of this is idle.

Inside `together`, all hosts must call `gather`, `on_first` and `same` in the same order, from one
thread. Values travel as JSON.
"""

import hashlib
import json
import logging
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TypeVar

from jaxsocial import cluster, signals
from jaxsocial.caches import cache_compilations
from jaxsocial.errors import CRASHED, LOST, MISTAKE, UserError
from jaxsocial.progress import log
from jaxsocial.watchdog import CONTINUES, Failure, Watchdog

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
def together() -> Iterator[None]:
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


def on_first(function: Callable[[], Value]) -> Value:
    """What `function` returns on the first host. The others wait for it."""
    values: list[Any] = gather(function() if not _team or is_first() else None)
    return values[0]


def same(value: Any, what: str) -> None:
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
            kind = UserError if status == MISTAKE else RuntimeError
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
            if failure.status != LOST:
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
        return Failure(MISTAKE, f"Error: {where}{error}")
    if _LOST_CONTACT.search(str(error)):
        cause = str(error).splitlines()[0]
        return Failure(LOST, f"Error: Lost contact with another host. {CONTINUES}\n({cause})")
    return Failure(CRASHED, where + "".join(traceback.format_exception(error)))
