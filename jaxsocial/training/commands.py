"""Trains one run, from a config and a dataset."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from jaxsocial.config.schema import Config, steps_of
from jaxsocial.data.folds import Splits, split_rows
from jaxsocial.data.spans import clip_frames
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError, unknown
from jaxsocial.metrics import find_metric
from jaxsocial.models import model_class
from jaxsocial.runs import code
from jaxsocial.runs.checkpoints import Checkpoints
from jaxsocial.runs.run import (
    SWEEP_MANIFEST,
    Run,
    check_destination,
    extends,
    fixed_settings,
    has_trained,
    is_run,
)
from jaxsocial.runtime import devices, distributed
from jaxsocial.runtime.lock import locked
from jaxsocial.runtime.paths import resolved, to_path
from jaxsocial.runtime.progress import log
from jaxsocial.training.callbacks import Callback
from jaxsocial.training.constants import batch_spec
from jaxsocial.training.evaluation import metric_names
from jaxsocial.training.faults import full_disk, full_memory
from jaxsocial.training.grid import Member
from jaxsocial.training.loop import fit
from jaxsocial.training.placement import placements, training_program
from jaxsocial.training.step import Task


class NewRun(NamedTuple):
    """A run to begin. One that is there already keeps the splits that it has."""

    path: Path
    config: Config
    splits: Splits


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    with full_disk(folder), ExitStack() as stack:
        distributed.run_on_host0(lambda: stack.enter_context(locked(folder)))
        yield


def begin_runs(
    task: Task, dataset: Dataset, wanted: Sequence[NewRun], overwrite: bool
) -> list[Run]:
    """`Run.begin` for runs that share a task."""
    settings = [fixed_settings(config) for _, config, _ in wanted]
    distributed.assert_equal([settings, code.entries(task.sources)], "their settings or plug-ins")
    distributed.assert_equal(dataset.fingerprint, "their dataset")
    runs: list[Run] = []

    def begin() -> None:
        shared = (dataset, task.spec, overwrite, task.sources, clip_frames(dataset))
        runs.extend(Run.begin(path, config, *shared, splits) for path, config, splits in wanted)

    distributed.run_on_host0(begin)
    code.trust(task.sources)
    return runs or [_begun_elsewhere(path) for path, _, _ in wanted]


def _begun_elsewhere(path: Path) -> Run:
    if not is_run(path):
        raise UserError(f"{path} is not there. Choose an --out that all hosts share, or a bucket.")
    return Run(path)


def task_for(config: Config, dataset: Dataset) -> Task:
    """Refuses a config that does not fit the dataset."""
    model = model_class(config.model)
    spec = batch_spec(config, dataset)
    names = metric_names(spec.schema.labels, model)
    if find_metric(config.train.best_by, names) is None:
        raise unknown("metric", config.train.best_by, names, "train.best_by")
    task = Task(config, spec, devices.local_backend(config.train.precision, config.train.kernels))
    task.network()
    placements(task, 1)
    return task


def train_run(
    config: Config,
    dataset: Dataset,
    out: str | Path,
    overwrite: bool,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Trains or resumes the run in `out`, and returns its result."""
    task, splits = task_for(config, dataset), split_rows(dataset, config.data)
    steps_of(config.train, len(splits["train"]))  # every refusal comes before anything is written
    out = to_path(out)
    owner = to_path(
        distributed.run_on_host0(lambda: str(_owner(out, config, len(splits["train"]))))
    )
    with claimed(owner), full_memory(task):
        [run] = begin_runs(task, dataset, [NewRun(out, config, splits)], overwrite)
        if result := distributed.run_on_host0(lambda: _standing_result(run)):
            log.info(f"{out} is already trained.")
        else:
            splits = run.splits(dataset)
            _tell_of_schedule(run, len(splits["train"]))
            [result] = fit(training_program(task, dataset, 1), [Member(run, splits)], callbacks)
    if result["diverged"]:
        raise UserError(
            f"{out} diverged: its loss was not finite after step {result['step']}. Lower "
            "train.learning_rate, and pass --overwrite."
        )
    if result["split"] is None:
        log.warning(
            "No labelled clips were held out, so there is no score. Prepare a test split, or score "
            "other clips with 'jaxsocial evaluate --data'."
        )
    return result


def _owner(out: Path, config: Config, examples: int) -> Path:
    """Returns the folder to lock, which for a member of a sweep is the sweep."""
    check_destination(out)
    sweep = resolved(out).parent.parent
    if not is_run(out) or not (sweep / SWEEP_MANIFEST).is_file():
        return out
    if has_trained(out) and extends(Run(out).config, config, examples):
        raise UserError(
            f"{out} belongs to the sweep {sweep}, whose table counts on its length. Copy it "
            "elsewhere, and extend the copy."
        )
    return sweep


def _standing_result(run: Run) -> dict[str, Any] | None:
    """Returns a finished run's result, unless a damaged checkpoint has to be trained again."""
    result = run.result
    if result and not result["diverged"]:
        checkpoints = Checkpoints(run)
        if checkpoints.resume() < result["step"] or checkpoints.best != result["checkpoint"]:
            return None  # the stored one stays until the new one replaces it
    return result


def _tell_of_schedule(run: Run, examples: int) -> None:
    steps, planned = (steps_of(config.train, examples) for config in (run.config, run.planned))
    if steps != planned:
        is_cosine = run.config.train.schedule == "cosine"
        schedule = (
            "a cosine that ends there" if is_cosine else f"the schedule of its first {planned}"
        )
        log.info(f"Extending the run to {steps} steps, on {schedule}.")
