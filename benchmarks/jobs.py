"""Whole runs of `jaxsocial.train`, watched for compilations, memory and reads from disk."""

import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import psutil

import jaxsocial
from benchmarks.product import PRESET
from benchmarks.workloads import Workload
from jaxsocial.data.store import Dataset

EVICT_EVERY = 0.02  # seconds


def train(workload: Workload, data: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """`ms` is the run's own figure: it holds validation and checkpoints, but not the start."""
    events: Counter[str] = Counter()
    jax.monitoring.register_event_listener(lambda name, **_: events.update([name]))
    jax.monitoring.register_event_duration_secs_listener(lambda n, *_, **__: events.update([n]))
    with tempfile.TemporaryDirectory(dir=data.parent) as folder:
        start = time.perf_counter()
        result = jaxsocial.train(
            PRESET, workload.settings(), settings, data=data, out=Path(folder) / "run"
        )
        seconds = time.perf_counter() - start
    programs = events["/jax/core/compile/backend_compile_duration"]  # found in the cache or not
    return {
        "steps": result["step"],
        "ms": 1e3 * workload.batch / result["examples_per_second"],
        "wall_seconds": seconds,
        "programs": programs,
        "compilations": programs - events["/jax/compilation_cache/cache_hits"],
    }


def _evict(data: Path) -> None:
    for path in data.glob("*.array_record*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def _uncached(data: Path) -> Iterator[dict[str, float]]:
    """Keeps a dataset out of the page cache, as one larger than memory would be."""
    process, done, sizes, seen = psutil.Process(), threading.Event(), [], {}

    def watch() -> None:
        while not done.wait(EVICT_EVERY):
            _evict(data)
            sizes.append(process.memory_info().rss / 2**20)

    _evict(data)
    before, watcher = process.io_counters().read_bytes, threading.Thread(target=watch)
    watcher.start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()
    seen["read_from_disk_mib"] = (process.io_counters().read_bytes - before) / 2**20
    seen |= {"host_start_mib": sizes[0], "host_peak_mib": max(sizes)}


def disk_rate(data: Path) -> float:
    """Bytes a second, reading the training file from start to end."""
    os.sync()  # pages not yet written cannot be dropped
    _evict(data)
    [path], buffer = data.glob("*-train.array_record*"), bytearray(16 << 20)
    start = time.perf_counter()
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return path.stat().st_size / (time.perf_counter() - start)


def stream(workload: Workload, data: Path, steps: int) -> dict[str, Any]:
    """`read_from_disk_mib` well under `batches_mib` would mean that a cache served the run."""
    described, before = Dataset(data).describe(), disk_rate(data)
    with _uncached(data) as seen:
        result = train(workload, data, {"data.placement": "stream", "train.steps": steps})
    rates, batch = [before, disk_rate(data)], described["bytes"] / workload.clips * workload.batch
    return {
        **result,
        **seen,
        "dataset_mib": described["bytes"] / 2**20,
        "batches_mib": steps * batch / 2**20,
        "disk_mib_per_second": [rate / 2**20 for rate in rates],  # before and after the run
        "disk_ms": 1e3 * batch / max(rates),
    }
