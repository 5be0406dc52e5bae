"""Takes a run's or a sweep's folder for one job, whose first host does all the writing."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

from jaxsocial import hosts
from jaxsocial.config import Config
from jaxsocial.data.folds import split_rows
from jaxsocial.data.spans import clip_frames
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.lock import locked
from jaxsocial.training import code
from jaxsocial.training.changes import fixed_settings
from jaxsocial.training.faults import full_disk
from jaxsocial.training.run import Run, is_run
from jaxsocial.training.step import Task


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    with full_disk(folder), ExitStack() as stack:
        hosts.on_first(lambda: stack.enter_context(locked(folder)))
        yield


def begin_runs(
    task: Task, dataset: Dataset, wanted: Sequence[tuple[Path, Config]], overwrite: bool
) -> list[Run]:
    """`Run.begin` for runs that share a task."""
    settings = [fixed_settings(config) for _, config in wanted]
    hosts.same([settings, code.entries(task.sources)], "their settings or plug-ins")
    hosts.same(dataset.fingerprint, "their dataset")
    runs: list[Run] = []

    def begin() -> None:
        shared = (dataset, task.layout, overwrite, task.sources, clip_frames(dataset))
        splits = cache(partial(split_rows, dataset))
        runs.extend(Run.begin(path, c, *shared, splits(c.data)) for path, c in wanted)

    hosts.on_first(begin)
    code.vouch_for(task.sources)
    return runs or [_begun_elsewhere(path) for path, _ in wanted]


def _begun_elsewhere(path: Path) -> Run:
    if not is_run(path):
        raise UserError(f"{path} is not there. Choose an --out that all hosts share, or a bucket.")
    return Run(path)
