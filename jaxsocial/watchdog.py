"""Ends a host's process when another is lost or has failed.

A host that waits for another inside a compiled program can be neither interrupted nor timed out.
"""

import itertools
import json
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from jaxsocial.errors import LOST, abandon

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
                self._end(self.failure or Failure(LOST, lost))

    def _end(self, failure: Failure) -> None:
        time.sleep(2 * self._lingers)
        abandon(failure.message, failure.status)
