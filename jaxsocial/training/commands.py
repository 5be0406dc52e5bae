"""`jaxsocial train`, and the checks and the locking that it shares with `jaxsocial sweep`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxsocial.config.schema import Config, steps_of
from jaxsocial.data.copies import Digests
from jaxsocial.data.folds import Splits, split_rows
from jaxsocial.data.store import Dataset
from jaxsocial.data.store.reader import clip_frames
from jaxsocial.errors import UserError, unknown
from jaxsocial.metrics import find_metric
from jaxsocial.models import is_plugin, model_class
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
from jaxsocial.runtime.paths import locked, resolved, to_path
from jaxsocial.runtime.progress import log
from jaxsocial.training.compile import compile_training, memory_hint, placements
from jaxsocial.training.constants import batch_spec, fit_class_weights
from jaxsocial.training.evaluation import metric_names
from jaxsocial.training.loop import Result, RunSpec, fit
from jaxsocial.training.optimizer import check_optimizers
from jaxsocial.training.step import StepFns
from jaxsocial.training.stopping import can_stop_early, checkpoint_interval
from jaxsocial.training.warm_start import SourceRun
from jaxsocial.training.writer import Callback, check_callbacks

# JAX and Orbax report both as errors of general types, so only the text tells them.
_FULL_DISK = re.compile("No space left on device|Disk quota exceeded|File too large")
_FULL_MEMORY = re.compile("out of memory|RESOURCE_EXHAUSTED.*(allocat|memory|hbm)", re.IGNORECASE)


class PlannedRun(NamedTuple):
    """A run that has passed all checks. If it exists already, it keeps the splits that it has."""

    path: Path
    config: Config
    splits: Splits
    inherited: Digests | None = None  # the clips that the run of `train.init_from` has seen


def train_run(
    config: Config,
    dataset: Dataset,
    out: str | Path,
    overwrite: bool,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Trains or resumes the run in `out`, tests it, and returns its result.

    Args:
        config: the run's settings.
        dataset: what it trains, validates and tests on.
        out: the run's directory.
        overwrite: whether to start again, where there is a run to resume.
        callbacks: functions that get an `Event` for each loss, validation and the result.
    """
    check_callbacks(callbacks)
    out = to_path(out)
    fns = make_step_fns(config, dataset, [] if overwrite else [out])
    splits = split_rows(dataset, config.data)
    planned = RunPlanner(dataset, overwrite).plan(out, config, fns, splits)
    examples = len(splits["train"])
    to_lock = distributed.run_on_host0(lambda: str(_folder_to_lock(out, config, examples)))
    with lock_run_dir(to_path(to_lock)), explain_full_memory(config):
        [run] = begin_runs(fns, dataset, [planned], overwrite)
        if result := distributed.run_on_host0(lambda: _finished_result(run)):
            log.info(f"{out} is already trained.")
        else:
            spec = RunSpec(run, run.splits(dataset))
            _log_extension(run, len(spec.splits["train"]))
            [result] = fit(compile_training(fns, dataset), [spec], callbacks)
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


def make_step_fns(config: Config, dataset: Dataset, stored: Iterable[Path] = ()) -> StepFns:
    """Returns a config's functions, and refuses compiled-in settings that do not fit the data.

    `stored` are the folders of the runs that these functions may continue or be compared with.
    """
    spec = batch_spec(
        config, dataset, ("clip",) if _began_on_clips(config, dataset, stored) else None
    )
    names = metric_names(spec.schema.labels, model_class(config.model))
    if find_metric(config.train.best_by, names) is None:
        raise unknown("metric", config.train.best_by, names, "train.best_by")
    check_optimizers(config.train)
    backend = devices.local_backend(config.train.precision, config.train.kernels)
    fns = StepFns(config, spec, backend, code.current_sources(config))
    if fns.network().keeps_batch_stats and config.train.accumulate > 1:
        raise UserError(
            "train.accumulate would change the result: the operator's batch norm needs the whole "
            "batch. Use more devices, a smaller train.batch_size, or nn.LayerNorm."
        )
    # Each of these is called for its refusals.
    placements(fns, 1)
    fit_class_weights(config, spec, dataset, np.arange(0))
    return fns


def _began_on_clips(config: Config, dataset: Dataset, stored: Iterable[Path]) -> bool:
    """Returns whether a stored run learned only the clips' labels, as MSGRM did up to 0.2."""
    has_others = any(group.level != "clip" for group in dataset.schema.labels.values())
    if not has_others or config.data.labels or is_plugin(config.model.name):
        return False
    for path in filter(has_trained, stored):
        with suppress(UserError):  # no run, or a damaged one
            run = Run(path)
            began = run.plain_config.model.name, run.plain_config.data.labels, run.fingerprint
            if began == (config.model.name, None, dataset.fingerprint):
                return not run.spec.labels_people
    return False


class RunPlanner:
    """Checks the settings that may differ between the runs of a group. It writes nothing."""

    def __init__(self, dataset: Dataset, overwrite: bool) -> None:
        self._dataset, self._overwrite = dataset, overwrite
        # A sweep opens each source, and logs each note, only once.
        self._sources: dict[tuple[str, int], SourceRun] = {}
        self._notes: set[str] = set()

    def plan(self, path: Path, config: Config, fns: StepFns, splits: Splits) -> PlannedRun:
        """Returns the run to begin at `path`, without the held-out clips that its source saw."""
        steps_of(config.train, len(splits["train"]))  # refuses too many
        if is_run(path) and has_trained(path) and not self._overwrite:
            return PlannedRun(path, config, splits)  # it passed these checks when it began
        inherited = None
        if config.train.init_from:
            source = self._source(config.train.init_from, fns)
            if source.run.path == resolved(path):
                raise UserError("train.init_from names the run itself. Choose another --out.")
            splits = source.without_seen(splits)
            inherited = source.inherited_digests(splits)
        if config.train.patience:
            self._check_patience(config, fns, splits)
        return PlannedRun(path, config, splits, inherited)

    def _source(self, path: str, fns: StepFns) -> SourceRun:
        if (key := (path, id(fns))) not in self._sources:
            self._sources[key] = SourceRun(path, fns.config, fns.spec, self._dataset)
        return self._sources[key]

    def _check_patience(self, config: Config, fns: StepFns, splits: Splits) -> None:
        train, counts = config.train, self._dataset.label_counts
        if not any(counts[name][splits["validation"]].nnz for name in fns.spec.schema.labels):
            unseen = f" that {train.init_from} has not trained on" if train.init_from else ""
            raise UserError(
                f"train.patience needs labelled validation clips{unseen}, and this run has none. "
                "Check data.validation and data.train_on_validation, or set train.patience=null."
            )
        examples = len(splits["train"])
        interval = checkpoint_interval(config, examples)
        if not can_stop_early(config, examples, interval):
            self._note(
                f"train.patience={train.patience} cannot stop a run this short, which validates "
                f"every {interval} steps. Lower it or train.checkpoint_every, or train for longer."
            )
        elif interval != train.checkpoint_every:
            self._note(f"Validating every epoch ({interval} steps), for train.patience.")

    def _note(self, message: str) -> None:
        if message not in self._notes:
            self._notes.add(message)
            log.warning(message)


def begin_runs(
    fns: StepFns, dataset: Dataset, planned: Sequence[PlannedRun], overwrite: bool
) -> list[Run]:
    """Creates or reopens, on the first host, the directories of runs that share `fns`."""
    settings = [fixed_settings(run.config) for run in planned]
    distributed.assert_equal([settings, code.entries(fns.sources)], "their settings or plug-ins")
    distributed.assert_equal(dataset.fingerprint, "their dataset")
    runs: list[Run] = []

    def begin() -> None:
        shared = (dataset, fns.spec, overwrite, fns.sources, clip_frames(dataset))
        for path, config, splits, inherited in planned:
            runs.append(Run.begin(path, config, *shared, splits, inherited))

    distributed.run_on_host0(begin)
    code.trust(fns.sources)
    return runs or [_open_on_other_host(run.path) for run in planned]


@contextmanager
def lock_run_dir(folder: Path) -> Iterator[None]:
    """Keeps other processes out of a run or a sweep, and explains a full disk while it does."""
    try:
        with ExitStack() as stack:
            distributed.run_on_host0(lambda: stack.enter_context(locked(folder)))
            yield
    except Exception as error:
        if not (cause := _FULL_DISK.search(str(error))):
            raise
        raise UserError(
            f"Cannot write to {folder}: {cause[0]}. Earlier checkpoints are intact. Make room, "
            "and the same command continues from the last."
        ) from error


@contextmanager
def explain_full_memory(config: Config) -> Iterator[None]:
    """Turns a failed allocation into a `UserError` that says what to change."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if not isinstance(error, MemoryError) and not _FULL_MEMORY.search(str(error)):
            raise
        hint = memory_hint(config)
        if config.data.placement != "stream":
            hint += " data.placement=stream leaves the dataset on the disk."
        raise UserError(
            f"A batch of {config.train.batch_size} does not fit in memory. {hint}"
        ) from error


def _open_on_other_host(path: Path) -> Run:
    if not is_run(path):
        raise UserError(f"{path} is not there. Choose an --out that all hosts share, or a bucket.")
    return Run(path)


def _folder_to_lock(out: Path, config: Config, examples: int) -> Path:
    """Returns `out`, or the sweep that it belongs to."""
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


def _finished_result(run: Run) -> Result | None:
    """Returns a finished run's result, unless a damaged checkpoint has to be trained again."""
    result = run.result
    if result and not result["diverged"]:
        checkpoints = Checkpoints(run)
        if checkpoints.resume() < result["step"] or checkpoints.best != result["checkpoint"]:
            return None  # the stored one stays until the new one replaces it
    return result


def _log_extension(run: Run, examples: int) -> None:
    steps, planned = (steps_of(config.train, examples) for config in (run.config, run.planned))
    if steps != planned:
        is_cosine = run.config.train.schedule == "cosine"
        schedule = (
            "a cosine that ends there" if is_cosine else f"the schedule of its first {planned}"
        )
        log.info(f"Extending the run to {steps} steps, on {schedule}.")
