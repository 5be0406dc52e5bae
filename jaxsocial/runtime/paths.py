"""Safe access to the folders of datasets and runs, on a disk or in a bucket.

Writing survives a crash, and `locked` admits one writer at a time.
"""

import errno
import os
import re
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from jaxsocial.errors import EXIT_LOST, UserError, hard_exit

if TYPE_CHECKING:
    from jaxsocial.runtime.buckets import BucketPath

LOCK, PARTIAL = "jaxsocial.lock", ".partial"
# With one slash too: pathlib makes `gs:/a` of `gs://a`, which must not become a local folder.
_BUCKET = re.compile(r"(gs|s3|az):/+(.*)", re.IGNORECASE | re.DOTALL)

RENEW_SECONDS = 5.0
RENEWALS_MISSED = 6  # after which a lease is free
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as on Lustre without its flock option


def to_path(path: str | os.PathLike[str]) -> Path:
    """Returns an `etils.epath` path for a bucket, and otherwise pathlib's, with `~` expanded.

    Use only what both have. epath lacks `rglob`, `stat().st_size` and appending, its `glob` reads
    the folder's own name as a pattern, and its `resolve` spoils a bucket: see `resolved`.
    """
    text = os.fspath(path)
    if bucket := _BUCKET.fullmatch(text):
        from jaxsocial.runtime.buckets import BucketPath

        # It is no `Path`, but has the part of that interface which callers may use.
        return cast(Path, BucketPath(f"{bucket[1].lower()}://{bucket[2]}"))
    if re.match(r"\w+://", text):
        raise UserError(f"{text} is neither a local path nor a bucket (gs://, s3:// or az://).")
    return Path(text).expanduser()


def is_bucket(path: Path) -> bool:
    """Returns whether a path from `to_path` lies in a bucket."""
    return not isinstance(path, Path)


def resolved(path: str | os.PathLike[str]) -> Path:
    """Returns what `to_path` does, as an absolute path."""
    path = to_path(path)
    return path if is_bucket(path) else path.resolve()


def children(folder: Path) -> list[Path]:
    """Returns a folder's entries in order of name, or none if there is no such folder."""
    return sorted(folder.iterdir()) if folder.is_dir() else []


def files_under(folder: Path) -> list[Path]:
    """Returns the files in a folder at any depth, in order of name."""
    nested = (files_under(child) if child.is_dir() else [child] for child in children(folder))
    return [file for files in nested for file in files]


def is_vacant(folder: Path, manifest: str) -> bool:
    """Returns whether a folder is empty, but for what a kill before `manifest` is whole leaves."""
    names = {child.name for child in children(folder)}
    return not folder.is_file() and names <= {LOCK, manifest + PARTIAL}


def remove(path: Path) -> None:
    """Removes a file or a whole folder, if it is there."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif is_bucket(path):
        cast("BucketPath", path).rmtree(missing_ok=True)
    else:
        shutil.rmtree(path)


def remove_if_empty(folder: Path) -> None:
    """Removes a folder in which there are only other folders, if any."""
    if folder.is_dir() and not os.path.islink(folder) and not files_under(folder):
        remove(folder)


def write_whole(path: Path, content: str | bytes) -> None:
    """Writes atomically: a reader sees the old content or the new, also after a loss of power."""
    content = content.encode() if isinstance(content, str) else content
    if is_bucket(path):
        path.write_bytes(content)  # an object appears only once all of it is there
        return
    partial = path.with_name(path.name + PARTIAL)
    try:
        partial.write_bytes(content)
        sync(partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """Returns once a local file's bytes, or a local folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network disks sync no folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a local folder to create and fill. Afterwards its files are safe in `folder`."""
    # Orbax finds its own files by a pattern, of which the folder's path is a part.
    if is_bucket(folder) or re.search(r"[*?[]", str(folder)):
        with tempfile.TemporaryDirectory(prefix="jaxsocial-") as scratch:
            yield Path(scratch, folder.name)
            copy_files(Path(scratch, folder.name), folder)
    else:
        yield folder
    if not is_bucket(folder):
        for path in [*folder.rglob("*"), folder, folder.parent]:
            sync(path)


@contextmanager
def fetched(folder: Path) -> Iterator[Path]:
    """Yields a local folder to read, with the files of `folder`."""
    if not is_bucket(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="jaxsocial-") as scratch:
        copy_files(folder, Path(scratch, folder.name))
        yield Path(scratch, folder.name)


def copy_files(source: Path, target: Path) -> None:
    """Copies all files under `source`. Either folder may lie in a bucket."""
    from etils import epath

    for file in files_under(source):
        copy = target.joinpath(*file.parts[len(source.parts) :])
        copy.parent.mkdir(parents=True, exist_ok=True)
        epath.Path(file).copy(copy, overwrite=True)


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
    from jaxsocial.runtime.progress import log  # with rich, which would slow down --help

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
