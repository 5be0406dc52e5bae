"""The two reasons to stop before the last step: a signal, and `train.patience`."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from jaxsocial.config.schema import Config, steps_of
from jaxsocial.metrics import Metrics, merit_of
from jaxsocial.runtime import distributed, signals
from jaxsocial.training.constants import stage_bounds

SECONDS_BETWEEN_POLLS = 0.5  # on several hosts, where a poll is a round trip to the coordinator
SECONDS_TO_INSIST = 1.0  # a second Ctrl-C that comes sooner is a launcher's copy of the first


class StopSignal:
    """A SIGTERM or Ctrl-C that is put off until all hosts can save at the same step.

    Attributes:
        received: the number of the signal that this host got, or 0.
        agreed: the number of the signal that all hosts know of, or 0.
    """

    def __init__(self, before_poll: Callable[[], None]) -> None:
        """`before_poll` may raise this host's errors, just when the others are about to listen."""
        self.agreed = self.received = 0
        self._before_poll, self._received_at = before_poll, 0.0
        self._interval = self._steps_left = 1
        self._polled_at = time.monotonic()

    def receive(self, number: int) -> None:
        """Notes a signal. A second Ctrl-C interrupts at once."""
        if not self.received:
            self.received, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._received_at + SECONDS_TO_INSIST:
            raise KeyboardInterrupt

    def before_step(self) -> bool:
        """Returns whether to stop here, and polls the other hosts if that is due."""
        self._steps_left -= 1
        if self._steps_left <= 0:
            steps_per_second = self._interval / max(time.monotonic() - self._polled_at, 1e-9)
            self.poll(min(int(steps_per_second * SECONDS_BETWEEN_POLLS), 2 * self._interval))
        return bool(self.agreed)

    def poll(self, interval: int = 1) -> None:
        """Exchanges signals with the other hosts, and proposes the steps until the next poll.

        Hosts must agree on that `interval`, since their clocks would not.
        """
        self._before_poll()
        received, proposals = zip(*distributed.gather((self.received, interval)), strict=True)
        self.agreed, self._polled_at = max(received), time.monotonic()
        self._interval = self._steps_left = max(min(proposals), 1) if len(proposals) > 1 else 1


@contextmanager
def deferred_signals(before_poll: Callable[[], None]) -> Iterator[StopSignal]:
    """Holds a signal back until the block ends. Then it calls the caller's handler, and raises."""
    stop = StopSignal(before_poll)
    with signals.handled(stop.receive):
        yield stop
    if stop.agreed:
        if stop.received and callable(handler := signal.getsignal(stop.received)):
            handler(stop.received, None)
        raise signals.ending(stop.agreed)
    if stop.received:  # since the last poll
        signal.raise_signal(stop.received)


@dataclass
class EarlyStopping:
    """Counts one run's validations since its best one.

    Only the last stage counts, and against its own best: it may begin with untrained layers.
    """

    patience: int
    best_by: str
    first_step: int  # of the last stage
    best: float = -math.inf
    waited: int = 0

    @property
    def should_stop(self) -> bool:
        """Whether the patience is used up."""
        return self.waited >= self.patience

    def update(self, step: int, metrics: Metrics) -> None:
        """Counts a validation. Where `best_by` is undefined on the split, the loss stands in."""
        if step <= self.first_step:
            return
        merit = merit_of(metrics, self.best_by)
        if merit is None:
            merit = merit_of(metrics, "loss")
        if merit is not None and merit > self.best:
            self.best, self.waited = merit, 0
        else:
            self.waited += 1


def checkpoint_interval(config: Config, examples: int) -> int:
    """Returns the steps between checkpoints, and so between validations.

    That is `train.checkpoint_every`, or one epoch if that is too rare for `train.patience`.
    """
    every = config.train.checkpoint_every
    if config.train.patience is None or can_stop_early(config, examples, every):
        return every
    return min(every, math.ceil(examples / config.train.batch_size))


def can_stop_early(config: Config, examples: int, interval: int) -> bool:
    """Returns whether validating every `interval` steps can use up the patience before the end."""
    first_step, steps = int(stage_bounds(config, examples)[-2]), steps_of(config.train, examples)
    validations = (steps - 1) // interval - first_step // interval
    return validations > (config.train.patience or 0)
