"""Whole runs of `jaxsocial.train`, watched for compilations, memory and reads from disk."""

import math
import os
import statistics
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

EVICT_EVERY = 0.1  # seconds; any sooner drops pages that a read is still waiting for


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


def disk_rates(data: Path, total: float) -> list[float]:
    """Bytes a second in each pass over the training files, from start to end, for `total` bytes."""
    os.sync()  # pages not yet written cannot be dropped
    paths, buffer, rates = sorted(data.glob("*-train.array_record*")), bytearray(16 << 20), []
    size = sum(path.stat().st_size for path in paths)
    for _ in range(math.ceil(total / size)):
        _evict(data)
        start = time.perf_counter()
        for path in paths:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
        rates.append(size / (time.perf_counter() - start))
    return rates


def stream(workload: Workload, data: Path, steps: int) -> dict[str, Any]:
    """`read_from_disk_mib` well under `batches_mib` would mean that a cache served the run."""
    described = Dataset(data).describe()
    batch = described["bytes"] / workload.clips * workload.batch
    rates = disk_rates(data, steps * batch)  # as much as the run reads: a disk may allow bursts
    with _uncached(data) as seen:
        result = train(workload, data, {"data.placement": "stream", "train.steps": steps})
    return {
        **result,
        **seen,
        "dataset_mib": described["bytes"] / 2**20,
        "batches_mib": steps * batch / 2**20,
        "disk_mib_per_second": [rate / 2**20 for rate in rates],
        "disk_ms": 1e3 * batch / statistics.harmonic_mean(rates),
    }
