"""Turns a full disk and a full device into messages with a mend.

JAX and Orbax report both as errors of general types, so only the text tells them.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxsocial.errors import UserError
from jaxsocial.training.placement import memory_mend
from jaxsocial.training.step import Task

_DISK = re.compile("No space left on device|Disk quota exceeded|File too large")
_MEMORY = re.compile("out of memory|RESOURCE_EXHAUSTED.*(allocat|memory|hbm)", re.IGNORECASE)


@contextmanager
def full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (cause := _DISK.search(str(error))):
            raise
        raise UserError(
            f"Cannot write to {folder}: {cause[0]}. Earlier checkpoints are intact. Make room, "
            "and the same command continues from the last."
        ) from error


@contextmanager
def full_memory(task: Task) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if not isinstance(error, MemoryError) and not _MEMORY.search(str(error)):
            raise
        stream = " data.placement=stream leaves the dataset on the disk."
        raise UserError(
            f"A batch of {task.config.train.batch_size} does not fit in memory. {memory_mend(task)}"
            f"{stream * (task.config.data.placement != 'stream')}"
        ) from error
