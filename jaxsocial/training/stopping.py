"""SIGTERM and Ctrl-C during training, put off until all hosts can save at one step."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jaxsocial.runtime import distributed, signals

SECONDS_BETWEEN_POLLS = 0.5  # on several hosts, where a poll is a round trip to the coordinator
SECONDS_TO_INSIST = 1.0  # a second Ctrl-C that comes sooner is a launcher's copy of the first


class Stop:
    def __init__(self, check: Callable[[], None]) -> None:
        """`check` raises this host's own troubles where the others are about to listen."""
        self.agreed = self.taken = 0  # a signal's number
        self._check, self._taken_at = check, 0.0
        self._steps = self._left = 1
        self._polled_at = time.monotonic()

    def take(self, number: int) -> None:
        if not self.taken:
            self.taken, self._taken_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._taken_at + SECONDS_TO_INSIST:
            raise KeyboardInterrupt

    def before_step(self) -> bool:
        """Whether to stop here."""
        self._left -= 1
        if self._left <= 0:
            pace = self._steps / max(time.monotonic() - self._polled_at, 1e-9)
            self.poll(min(int(pace * SECONDS_BETWEEN_POLLS), 2 * self._steps))
        return bool(self.agreed)

    def poll(self, steps: int = 1) -> None:
        """Hosts also agree on the `steps` until the next poll, as their clocks would not."""
        self._check()
        taken, wishes = zip(*distributed.gather((self.taken, steps)), strict=True)
        self.agreed, self._polled_at = max(taken), time.monotonic()
        self._steps = self._left = max(min(wishes), 1) if len(wishes) > 1 else 1


@contextmanager
def stoppable(check: Callable[[], None]) -> Iterator[Stop]:
    """After the block, a signal takes its course: the caller's own handler, and then the end."""
    stop = Stop(check)
    with signals.handled(stop.take):
        yield stop
    if stop.agreed:
        if stop.taken and callable(handler := signal.getsignal(stop.taken)):
            handler(stop.taken, None)
        raise signals.ending(stop.agreed)
    if stop.taken:  # since the last poll
        signal.raise_signal(stop.taken)
