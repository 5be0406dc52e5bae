"""The package's log and progress bars. Both write to stderr, which leaves stdout to results."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich import progress as bars
from rich.console import Console

SECONDS_BETWEEN_LINES = 10.0

_console = Console(stderr=True, markup=False, highlight=False, emoji=False)


class _ConsoleHandler(logging.Handler):
    """Prints through the bars' console, so that a line appears above a bar and not inside it."""

    def emit(self, record: logging.LogRecord) -> None:
        _console.print(self.format(record), soft_wrap=True)


log = logging.getLogger("jaxsocial")
log.setLevel(logging.INFO)
log.addHandler(_ConsoleHandler())
log.propagate = False  # absl gives the root logger a handler, which would print each line again


class Advance(Protocol):
    """A function that adds `count` to a progress bar, and shows `note` beside it."""

    def __call__(self, count: int = 1, note: str = "") -> None: ...


@contextmanager
def progress(description: str, total: int) -> Iterator[Advance]:
    """Shows a bar on a terminal, and a log line every few seconds elsewhere.

    Yields `advance(count=1, note="")`. A note stays in view until the next one.
    """
    if not _console.is_terminal or not log.isEnabledFor(logging.INFO):
        yield _log_lines(description, total)
        return
    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TextColumn("{task.fields[note]}", markup=False),
        console=_console,
        redirect_stdout=False,
    )
    task = bar.add_task(description, total=total, note="")

    def advance(count: int = 1, note: str = "") -> None:
        bar.update(task, advance=count, note=note or bar.tasks[0].fields["note"])

    with bar:
        yield advance


def _log_lines(description: str, total: int) -> Advance:
    done, shown_note, shown_at = 0, "", time.monotonic()

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal done, shown_note, shown_at
        done, shown_note = done + count, note or shown_note
        if done - count < total <= done or time.monotonic() - shown_at >= SECONDS_BETWEEN_LINES:
            log.info(f"{description}: {done}/{total} {shown_note}".rstrip())
            shown_at = time.monotonic()

    return advance
