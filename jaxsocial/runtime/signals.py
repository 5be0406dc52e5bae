"""SIGTERM and Ctrl-C, taken as requests to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STATUSES = {128 + number: number for number in (signal.SIGINT, signal.SIGTERM)}


@contextmanager
def handled(handler: Callable[[int], None]) -> Iterator[None]:
    """Calls `handler` with the number of each SIGINT or SIGTERM.

    Only the main thread can take signals. One that the process ignores stays ignored.
    """
    is_main = threading.current_thread() is threading.main_thread()
    taken = [n for n in STATUSES.values() if is_main and signal.getsignal(n) != signal.SIG_IGN]
    before = {n: signal.signal(n, lambda number, _: handler(number)) for n in taken}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)


def ending(number: int) -> BaseException:
    """Returns the exception to raise after a signal. `except Exception` does not catch it."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
