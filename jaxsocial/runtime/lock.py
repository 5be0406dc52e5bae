"""One writer at a time for a dataset, a run or a sweep."""

import errno
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from jaxsocial.errors import EXIT_LOST, UserError, hard_exit
from jaxsocial.runtime.paths import LOCK, is_bucket, write_whole
from jaxsocial.runtime.progress import log

RENEW_SECONDS = 5.0
RENEWALS_MISSED = 6  # after which a lease is free
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre without its flock option


class InUse(UserError):
    """Another process holds the lock."""


@contextmanager
def locked(folder: Path, name: str = LOCK) -> Iterator[None]:
    """Holds the file `name` in `folder`, which it creates, or refuses. A killed holder frees it."""
    folder.mkdir(parents=True, exist_ok=True)
    with _lock(folder / name):
        yield


def _lock(file: Path) -> AbstractContextManager[object]:
    """Takes the system's file lock or, where there is none, a lease."""
    from filelock import FileLock, Timeout

    if is_bucket(file):
        return _lease(file)
    if not os.access(file.parent, os.W_OK):  # a finished run may be read-only, and is only read
        return nullcontext()
    stack = ExitStack()
    try:
        # filelock's own fallback would not notice that a holder on another host was killed.
        stack.enter_context(FileLock(file, timeout=0, fallback_to_soft=False))
    except Timeout:
        raise _in_use(file) from None
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return _lease(file)
    stack.callback(file.unlink, missing_ok=True)  # while it is still held
    return stack


@contextmanager
def _lease(file: Path) -> Iterator[None]:
    """Holds a file by rewriting it. Others watch it change, so no clocks are compared."""
    if previous := _read(file):
        seconds = RENEWALS_MISSED * RENEW_SECONDS
        log.info(f"Waiting up to {seconds:.0f} s to see whether {file.parent} is still in use.")
        for _ in range(RENEWALS_MISSED):
            time.sleep(RENEW_SECONDS)
            if _read(file) not in (previous, ""):
                raise _in_use(file)
    token, released = uuid.uuid4().hex, threading.Event()
    write_whole(file, token)
    time.sleep(RENEW_SECONDS / 2)  # of two that came together, the later write stands
    if _read(file) != token:
        raise _in_use(file)

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(Exception):  # a bucket's client has its own errors; the next try may work
                if not (_read(file) or token).startswith(token):
                    hard_exit(f"Error: Another process has taken over {file.parent}.", EXIT_LOST)
                write_whole(file, f"{token} {uuid.uuid4().hex}")

    thread = threading.Thread(target=renew, name="jaxsocial-lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        if _read(file).startswith(token):
            file.unlink(missing_ok=True)


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except FileNotFoundError:
        return ""


def _in_use(file: Path) -> InUse:
    return InUse(
        f"{file.parent} is in use by another jaxsocial process. Let that one end, or choose "
        "another --out."
    )
