"""What is kept between commands, in the user's cache folder."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from jaxsocial.runtime import COORDINATOR

MAX_COMPILED_BYTES = 2048 * 2**20

_FOLDER, _MIN_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
_JAX_DEFAULTS = {_FOLDER: None, _MIN_SECONDS: 1.0}

_lock = threading.Lock()
_open_scopes = 0
_changed: list[str] = []  # JAX's settings, to restore when the last scope closes


def cache_folder() -> Path:
    """Returns jaxsocial's folder in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxsocial"


@contextmanager
def cache_compilations() -> Iterator[None]:
    """Keeps the programs that are compiled inside on disk, and then restores JAX's settings.

    A setting that the user has made stays as it is. Scopes may nest, and overlap in threads.
    """
    global _open_scopes
    with _lock:
        if not _open_scopes:
            _change_settings()
        _open_scopes += 1
    try:
        yield
    finally:
        with _lock:
            _open_scopes -= 1
            if not _open_scopes:
                _restore_settings()


def cache_all_compilations() -> None:
    """Turns the cache on for the rest of a command's process, without importing JAX."""
    if "jax" not in sys.modules and not os.environ.get(COORDINATOR):
        os.environ.setdefault(_FOLDER.upper(), str(_compiled_folder()))
        os.environ.setdefault(_MIN_SECONDS.upper(), "0")


def _compiled_folder() -> Path:
    return cache_folder() / "compiled"


def _change_settings() -> None:
    import jax

    wanted: dict[str, object] = {_MIN_SECONDS: 0.0}
    # Only the first host writes the cache, and the hosts may not share a home folder. If it alone
    # finds a program there, the others wait for ever for its part of XLA's autotuning.
    if not jax.distributed.is_initialized() or jax.process_count() == 1:
        wanted[_FOLDER] = str(_compiled_folder())
    for name, value in wanted.items():
        if getattr(jax.config, name) == _JAX_DEFAULTS[name] and name.upper() not in os.environ:
            jax.config.update(name, value)
            _changed.append(name)
    if getattr(jax.config, _FOLDER) == str(_compiled_folder()):
        _trim(_compiled_folder())


def _restore_settings() -> None:
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    for name in _changed:
        jax.config.update(name, _JAX_DEFAULTS[name])
    if _FOLDER in _changed:
        compilation_cache.reset_cache()  # JAX would go on using the folder that it has opened
    _changed.clear()


@cache  # once in a process
def _trim(folder: Path) -> None:
    """Deletes the least recently used programs past the size limit.

    JAX's own limit reads the whole folder at each write, and needs file locks, which some
    clusters' file systems lack.
    """
    with suppress(OSError):  # the folder is read-only, or another process is trimming it
        files = [(file.stat(), file) for file in folder.rglob("*") if file.is_file()]
        files.sort(key=lambda entry: max(entry[0].st_atime, entry[0].st_mtime), reverse=True)
        total = 0
        for stat, file in files:
            total += stat.st_size
            if total > MAX_COMPILED_BYTES:
                file.unlink()
