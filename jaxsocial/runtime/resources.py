"""The cores and memory that this job may use, and threads that keep those cores busy.

On a cluster, a job has less than the whole machine.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import TypeVar

_PROC = Path("/proc/self")
_MIB = 2**20

Item = TypeVar("Item")
Result = TypeVar("Result")


def available_cores() -> int:
    """Returns the cores that the affinity mask, the cgroup's quota and Slurm all allow."""
    if hasattr(os, "sched_getaffinity"):
        limits = [len(os.sched_getaffinity(0))]
    else:  # macOS
        limits = [os.cpu_count() or 1]
    for folder in _cgroup_folders("cpu"):
        quota_and_period = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota_and_period) == 2:
            quota, period = quota_and_period
            limits.append(math.ceil(quota / period))
    if granted := _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE"):
        limits.append(granted)
    return min(limits)


def available_memory() -> int:
    """Returns the bytes of memory that the machine, the cgroup and Slurm all allow."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders("memory"):
        limits += _numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
    # Not every cluster enforces its grants with cgroups. Some kill a job that they see exceed them.
    if granted := _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE"):
        limits.append(granted * _MIB)
    return min(limits)


def _slurm(name: str) -> int:
    """Returns a number that Slurm has set for this job, or 0."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _numbers(folder: Path, *names: str) -> list[int]:
    """Returns the positive numbers in a cgroup's files. "No limit" is written as `max` or -1."""
    words = [word for name in names for word in _read(folder / name).split()]
    return [int(word) for word in words if word.isdecimal() and int(word) > 0]


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of its parents, whose limits also bind it."""
    groups = {}  # by controller; version 2 has one group for all, under the name ""
    for line in _read(_PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    for line in _read(_PROC / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        root, mount_point = mount.split()[3:5]
        kind, *_, options = filesystem.split()
        if kind == "cgroup2":
            group = groups.get("")
        elif kind == "cgroup" and controller in options.split(","):
            group = groups.get(controller)
        else:
            continue
        # A container mounts only its own part of the hierarchy, from `root` down.
        if group is not None and group.is_relative_to(root):
            inside = group.relative_to(root)
            for folder in (inside, *inside.parents):
                yield Path(mount_point, folder)


def _read(file: Path) -> str:
    """Returns a file's text, or none where this system or version of cgroups lacks the file."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def prefetch_map(
    function: Callable[[Item], Result], items: Iterable[Item], *, threads: int, buffer_size: int
) -> Iterator[Result]:
    """Yields `function(item)` for each item, in order.

    Up to `buffer_size` later items are in flight while the consumer holds a result. In contrast,
    `Executor.map` submits all items at once, and grain needs their number in advance.
    """
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > buffer_size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
