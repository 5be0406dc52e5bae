"""A contender in a process of its own, so that it compiles beside the others and fails alone."""

import argparse
import importlib
import math
import multiprocessing
import os
import resource
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from jaxsocial.runtime.resources import available_cores


class Failure(Exception):
    """A contender raised, died or ran out of time. Its process is gone."""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, default=available_cores(), help="compiling at a time")
    parser.add_argument("--limit", type=float, default=1800, help="seconds to wait for a worker")
    parser.add_argument("--tiny", action="store_true", help="sizes that only show that it runs")
    parser.add_argument("--cache", type=Path, help="keep compilations here; by default all is cold")
    parser.add_argument("--out", type=Path, required=True)


@contextmanager
def workspace(cache: Path | None) -> Iterator[Path]:
    """A folder for datasets, and the environment in which workers share one device."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        cache = (cache or Path(folder)).resolve()
        os.environ.update(
            # The product has glibc keep freed memory on a CPU, and so the twins get the same.
            MALLOC_MMAP_MAX_="0",
            MALLOC_TRIM_THRESHOLD_=str(1 << 30),
            XLA_PYTHON_CLIENT_PREALLOCATE="false",
            JAX_COMPILATION_CACHE_DIR=str(cache / "jax"),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            TORCHINDUCTOR_CACHE_DIR=str(cache / "inductor"),
            TORCHINDUCTOR_COMPILE_THREADS="4",
        )
        yield Path(folder)


def milliseconds(contender: Any, seconds: float) -> float:
    """A step's mean time over about `seconds`, after two steps that wake the device."""
    contender.run(1)
    start = time.perf_counter()
    contender.run(1)
    count = math.ceil(seconds / (time.perf_counter() - start))
    start = time.perf_counter()
    contender.run(count)
    elapsed = time.perf_counter() - start
    contender.rest()
    return 1e3 * elapsed / count


def host_peak_mib(_: Any = None) -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


class Worker:
    """Imports `module` at once. `build` makes the object there that `call` then works on."""

    def __init__(self, module: str, limit: float) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process, self._limit = context.Process(target=_serve, args=(module, theirs)), limit
        self._process.start()
        theirs.close()

    def build(self, name: str, *args: Any) -> None:
        self._ask("build", name, args)

    def function(self, function: Any, *args: Any) -> Any:
        """Calls the module's function of that name, or any function that can be pickled."""
        return self._ask("function", function, args)

    def call(self, method: Any, *args: Any) -> Any:
        """Calls the object's method of that name, or a function that takes the object."""
        return self._ask("call", method, args)

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _ask(self, *request: Any) -> Any:
        try:
            self._pipe.send(request)
            answered = self._pipe.poll(self._limit)
            result = self._pipe.recv() if answered else Failure(f"Over {self._limit:.0f} s.")
        except (EOFError, OSError):
            self._process.join(5)
            result = Failure(f"The process ended with status {self._process.exitcode}.")
        if isinstance(result, Failure):
            self.close()
            raise result
        return result


def _serve(module: str, pipe: Connection) -> None:
    try:
        names, built = vars(importlib.import_module(module)), None
        while True:
            kind, name, args = pipe.recv()
            if kind == "build":
                built, result = names[name](*args), None
            elif kind == "function":
                result = (name if callable(name) else names[name])(*args)
            else:
                result = name(built, *args) if callable(name) else getattr(built, name)(*args)
            pipe.send(result)
    except Exception:
        pipe.send(Failure(traceback.format_exc()))
