"""A run's Orbax checkpoints: the latest, the one before, and the best on validation data."""

import json
import math
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jaxtyping import Array, Bool, Float, Int32
from orbax.checkpoint import v1 as orbax

from jaxsocial.errors import UserError
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.metrics import merit_of
from jaxsocial.runs.metric_log import read_entries
from jaxsocial.runs.run import (
    CHECKPOINTS,
    KEPT,
    METRICS,
    RESULT,
    Run,
    checkpoint_folders,
    damaged,
    forget_checkpoints,
    read_json,
)
from jaxsocial.runtime import distributed, paths
from jaxsocial.runtime.progress import log


class TrainState(NamedTuple):
    """The state that a training step changes."""

    step: Int32[Array, ""]
    params: Any
    optimizer: list[list[optax.OptState]]  # for each stage, and each update within its step
    loss_sum: Float[Array, ""]  # since the last multiple of `log_every`
    diverged: Bool[Array, ""]  # it met a loss that was not finite, and froze before that update
    examples: Float[Array, "records width"] | None = None  # what each example owns


class Snapshot(NamedTuple):
    """One run's state on the host. It has no shardings, so any number of devices can resume it."""

    state: TrainState
    stats: dict[str, FeatureStats]
    buffers: dict[str, np.ndarray]


class StoredWeights(NamedTuple):
    """The part of a checkpoint that prediction needs."""

    params: Any
    stats: dict[str, FeatureStats]
    buffers: dict[str, np.ndarray]


class CheckpointInfo(NamedTuple):
    """An entry of kept.json, written once its checkpoint is whole. Other folders are leftovers."""

    merit: float | None  # on validation data; higher is better
    checksums: dict[str, int | None]  # of each file; Orbax keeps none of its arrays


class Checkpoints:
    """A run's checkpoints. Load only a step that `best` or `resume` gave: they verify its files."""

    def __init__(self, run: Run) -> None:
        self._run, self._folder = run.path, run.path / CHECKPOINTS
        self._every = run.plain_config.train.checkpoint_every
        self._kept: dict[int, CheckpointInfo] = {}
        self.examples_per_second = 0.0  # up to the latest
        if not (run.path / KEPT).exists():
            self._kept = _list_from_disk(run)
        else:
            stored = read_json(run.path / KEPT)
            try:
                self.examples_per_second = stored["examples_per_second"]
                # Version 1 kept the merit of the best alone.
                merits = (
                    stored["merits"]
                    if "merits" in stored
                    else {str(stored["best"]): stored["merit"]}
                )
                for step, checksums in stored["checksums"].items():
                    self._kept[int(step)] = CheckpointInfo(merits.get(step), checksums)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise damaged(run.path / KEPT, repr(error)) from error

    @property
    def best(self) -> int:
        """The step of the best checkpoint. In a tie, as without validation, the latest wins."""
        if not self._kept:
            raise self._none_left() or UserError(
                f"{self._run} has no checkpoint yet. Let 'jaxsocial train' run on."
            )
        return self._first_intact(_best_first(self._kept))

    def resume(self) -> int:
        """Returns the step at which training resumes, and removes later, damaged checkpoints."""
        steps = sorted(self._kept, reverse=True)
        if not steps and (error := self._none_left()):
            raise error
        # The start comes before the first checkpoint. A longer run is not given up unasked.
        may_restart = max(steps, default=0) <= self._every and not (self._run / RESULT).exists()
        step = self._first_intact([*steps, 0] if may_restart else steps)
        if step < max(steps, default=0) or not (self._run / KEPT).exists():
            self._list({earlier: kept for earlier, kept in self._kept.items() if earlier <= step})
        self._prune()
        return step

    def _none_left(self) -> UserError | None:
        if not (self._run / RESULT).exists():
            return None
        return UserError(
            f"{self._run} has a result, but no checkpoint in {self._folder}. Put them back, or "
            "train it again with --overwrite."
        )

    def save(self, snapshot: Snapshot, merit: float | None, examples_per_second: float) -> None:
        """Writes a checkpoint, and removes all others but the one before and the best.

        `merit` is its validation metric, with a sign that makes higher better.
        """
        state, step = snapshot.state, int(snapshot.state.step)
        tree = {
            "params": state.params,
            "moments": {name: np.stack(pair) for name, pair in snapshot.stats.items()},
            "resume": _packed(state._replace(params=None)),
            **({"fitted": snapshot.buffers} if snapshot.buffers else {}),
        }
        self._prune()
        try:
            with paths.staged(self._folder / str(step)) as folder:
                _save_alone(folder, tree)
                checksums = _checksums(folder)
            self._check_readable(step, tree)
            # The best so far stays even if this one beats it, for this one may yet be damaged.
            earlier = {*sorted(self._kept)[-1:], *_best_first(self._kept)[:1]}
            new = CheckpointInfo(
                merit if merit is not None and math.isfinite(merit) else None, checksums
            )
            self.examples_per_second = examples_per_second
            self._list({old: self._kept[old] for old in sorted(earlier)} | {step: new})
        finally:
            self._prune()

    def load(self, step: int, state_shapes: TrainState) -> Snapshot:
        """Returns a checkpoint's whole state. `state_shapes` have a leading axis of runs."""
        tree = self._read(step)
        params, stats, buffers = _weights(tree)
        self.check_fit(params, state_shapes)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), state_shapes)
        state = _unpacked(tree["resume"], shapes._replace(params=None))
        return Snapshot(state._replace(params=params), stats, buffers)

    def load_weights(self, step: int) -> StoredWeights:
        """Returns the part of a checkpoint that prediction needs."""
        return _weights(self._read(step))

    def check_fit(self, params: Any, state_shapes: TrainState) -> None:
        """Refuses weights whose shapes are not those of `state_shapes`, less the axis of runs."""
        if jax.tree.map(np.shape, params) != jax.tree.map(
            lambda x: x.shape[1:], state_shapes.params
        ):
            raise UserError(
                f"The weights in {self._folder} do not fit this jaxsocial's model. Train again."
            )

    def _read(self, step: int) -> Any:
        with paths.fetched(self._folder / str(step)) as folder:
            try:
                return _load_alone(folder)
            except (OSError, ValueError, KeyError) as error:
                cause = str(error).partition("\n")[0][:200]
                raise damaged(self._folder / str(step), cause) from error

    def _check_readable(self, step: int, tree: Any) -> None:
        def contents(tree: Any) -> list[bytes]:
            return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]

        try:
            if contents(self._read(step)) == contents(tree):
                return
            cause: object = "it holds other values"
        except UserError as error:
            cause = error.__cause__
        raise UserError(
            f"The checkpoint {self._folder / str(step)} cannot be read back ({cause}). Earlier "
            "ones are intact. Check the disk, or choose another --out."
        )

    def _first_intact(self, steps: list[int]) -> int:
        """Returns the first of `steps` whose files match their checksums."""
        faults: dict[Path, str] = {}
        for step in steps:
            folder, checksums = self._folder / str(step), self._kept[step].checksums if step else {}
            changed = [name for name in checksums if _checksum(folder / name) != checksums[name]]
            if not changed:
                for path, fault in faults.items():
                    log.warning(f"{path} is damaged ({fault}). Falling back to step {step}.")
                return step
            faults[folder] = f"{changed[0]} is missing or has changed"
        path, fault = next(iter(faults.items()))
        raise damaged(path, f"{fault}, and no other checkpoint is intact")

    def _list(self, kept: dict[int, CheckpointInfo]) -> None:
        """Replaces the list of checkpoints, in kept.json too."""
        if kept:
            listing = {
                "latest": max(kept),
                "best": _best_first(kept)[0],
                "examples_per_second": self.examples_per_second,
                "merits": {step: info.merit for step, info in kept.items()},
                "checksums": {step: info.checksums for step, info in kept.items()},
            }
            paths.write_whole(self._run / KEPT, json.dumps(listing, indent=2))
        else:
            self._folder.mkdir(exist_ok=True)
            forget_checkpoints(self._run)
        self._kept = kept

    def _prune(self) -> None:
        for folder in checkpoint_folders(self._run):
            if folder.name not in map(str, self._kept):
                paths.remove(folder)


def _best_first(kept: dict[int, CheckpointInfo]) -> list[int]:
    """Returns the steps, from the best on validation data to the worst."""
    merits = {step: -math.inf if info.merit is None else info.merit for step, info in kept.items()}
    return sorted(kept, key=lambda step: (merits[step], step), reverse=True)


def _list_from_disk(run: Run) -> dict[int, CheckpointInfo]:
    """Lists the checkpoints of a run that has lost its list, with the merits in its metrics."""
    steps = [int(folder.name) for folder in checkpoint_folders(run.path) if folder.name.isdigit()]
    lines = read_entries(run.path / METRICS)
    validated = {line["step"]: line for line in lines if line["split"] == "validation"}
    return {
        step: CheckpointInfo(
            merit_of(validated.get(step, {}), run.plain_config.train.best_by),
            _checksums(run.path / CHECKPOINTS / str(step)),
        )
        for step in steps
    }


def _save_alone(folder: Path, tree: Any) -> None:
    """Saves from this host without waiting for any other: a snapshot is whole on each.

    Orbax's v1 `save` always compares its path across all hosts, so this takes its `Checkpointer`.
    """
    alone = ocp.options.MultiprocessingOptions(
        primary_host=distributed.index(),
        active_processes={distributed.index()},
        barrier_sync_key_prefix=f"host{distributed.index()}",
    )
    # Weights barely shrink.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    # It renames no folder, which a mounted bucket refuses. `kept.json` says when a save is whole.
    no_rename = ocp.path.atomicity.CommitFileTemporaryPath
    with ocp.Checkpointer(
        handler, multiprocessing_options=alone, temporary_path_class=no_rename
    ) as checkpointer:
        checkpointer.save(folder, tree)


def _load_alone(folder: Path) -> Any:
    context = orbax.Context()
    context.multiprocessing.primary_host = distributed.index()
    context.multiprocessing.active_processes = {distributed.index()}
    context.multiprocessing.barrier_sync_key_prefix = f"host{distributed.index()}"
    unmerged = folder / "state" / "ocdbt.process_0"
    with context:
        if (folder / "state" / "manifest.ocdbt").exists() or not unmerged.exists():
            return orbax.load(folder)
        # Under a path with brackets, releases up to 0.2 left the arrays one folder too deep.
        with tempfile.TemporaryDirectory(prefix="jaxsocial-") as scratch:
            paths.copy_files(folder, Path(scratch))
            paths.copy_files(unmerged, Path(scratch, "state"))
            return orbax.load(Path(scratch))


def _weights(tree: Any) -> StoredWeights:
    stats = {name: FeatureStats(*pair) for name, pair in tree["moments"].items()}
    return StoredWeights(tree["params"], stats, tree.get("fitted", {}))


def _checksums(folder: Path) -> dict[str, int | None]:
    return {
        file.relative_to(folder).as_posix(): _checksum(file) for file in paths.files_under(folder)
    }


def _checksum(file: Path) -> int | None:
    return zlib.crc32(file.read_bytes()) if file.is_file() else None


def _packed(tree: Any) -> np.ndarray:
    """Returns all leaves' bytes end to end, since Orbax has a fixed cost for each array."""
    return np.concatenate([leaf.reshape(-1).view(np.uint8) for leaf in jax.tree.leaves(tree)])


def _size(shapes: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _unpacked(packed: np.ndarray, shapes: TrainState) -> TrainState:
    leaves, structure = jax.tree.flatten(shapes)
    if _size(shapes) != len(packed):
        # Parameters have changed their group, and with it their optimiser.
        log.warning("The checkpoint is of other optimisers, whose averages begin again at zero.")
        before, after = _size(shapes.step), _size(shapes) - _size((shapes.step, shapes.optimizer))
        zeros = np.zeros(_size(shapes.optimizer), np.uint8)
        packed = np.concatenate([packed[:before], zeros, packed[-after:]])
    parts = np.split(packed, np.cumsum([_size(leaf) for leaf in leaves])[:-1])
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(structure, [part.view(x.dtype).reshape(x.shape) for part, x in pairs])
