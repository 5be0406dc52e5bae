"""Takes a run's or a sweep's folder for one job, whose first host does all the writing."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from jaxsocial import hosts
from jaxsocial.config import Config
from jaxsocial.data.folds import Splits
from jaxsocial.data.spans import clip_frames
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.lock import locked
from jaxsocial.training import code
from jaxsocial.training.changes import fixed_settings
from jaxsocial.training.faults import full_disk
from jaxsocial.training.run import Run, is_run
from jaxsocial.training.step import Task


class NewRun(NamedTuple):
    """A run to begin. One that is there already keeps the splits that it has."""

    path: Path
    config: Config
    splits: Splits


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    with full_disk(folder), ExitStack() as stack:
        hosts.on_first(lambda: stack.enter_context(locked(folder)))
        yield


def begin_runs(
    task: Task, dataset: Dataset, wanted: Sequence[NewRun], overwrite: bool
) -> list[Run]:
    """`Run.begin` for runs that share a task."""
    settings = [fixed_settings(config) for _, config, _ in wanted]
    hosts.same([settings, code.entries(task.sources)], "their settings or plug-ins")
    hosts.same(dataset.fingerprint, "their dataset")
    runs: list[Run] = []

    def begin() -> None:
        shared = (dataset, task.layout, overwrite, task.sources, clip_frames(dataset))
        runs.extend(Run.begin(path, config, *shared, splits) for path, config, splits in wanted)

    hosts.on_first(begin)
    code.vouch_for(task.sources)
    return runs or [_begun_elsewhere(path) for path, _, _ in wanted]


def _begun_elsewhere(path: Path) -> Run:
    if not is_run(path):
        raise UserError(f"{path} is not there. Choose an --out that all hosts share, or a bucket.")
    return Run(path)
