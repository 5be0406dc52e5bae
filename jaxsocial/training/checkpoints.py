"""A run's Orbax checkpoints: the latest, the one before, and the best on validation data."""

import json
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from orbax.checkpoint import v1 as orbax

from jaxsocial import hosts, paths
from jaxsocial.errors import UserError
from jaxsocial.layers.standardized import Moments
from jaxsocial.progress import log
from jaxsocial.training.run import CHECKPOINTS, KEPT, Run, damaged, read_json
from jaxsocial.training.step import State

_STEP = re.compile(r"\d+(\.orbax.*)?")  # with the suffix of one that Orbax is still writing
# It compares a save's path across all hosts, in spite of `active_processes`, and has no option.
_PATH_CHECK = "orbax.checkpoint.experimental.v1._src.saving.execution._check_directory_consistency"


class Snapshot(NamedTuple):
    """One member, on the host: it knows nothing of devices, so any number can take it up."""

    state: State
    moments: dict[str, Moments]
    fitted: dict[str, np.ndarray]


class Weights(NamedTuple):
    """The part of a snapshot that predicts."""

    params: Any
    moments: dict[str, Moments]
    fitted: dict[str, np.ndarray]


class Kept(NamedTuple):
    """Listed once a checkpoint is whole. A folder that is not listed is a leftover."""

    merit: float | None  # on validation data; higher is better
    checksums: dict[str, int | None]  # of each file; Orbax keeps none of its arrays


class Checkpoints:
    """Load a step that `best` or `resume` gave: they verify its files."""

    def __init__(self, run: Run) -> None:
        self._run, self._folder = run.path, run.path / CHECKPOINTS
        self._every = run.config.train.checkpoint_every
        self._kept: dict[int, Kept] = {}
        self.examples_per_second = 0.0  # up to the latest
        if run.has_trained:
            stored = read_json(run.path / KEPT)
            try:
                self.examples_per_second = stored["examples_per_second"]
                # Version 1 kept the merit of the best alone.
                merits = stored.get("merits") or {str(stored["best"]): stored["merit"]}
                for step, checksums in stored["checksums"].items():
                    self._kept[int(step)] = Kept(merits.get(step), checksums)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise damaged(run.path / KEPT, repr(error)) from error

    @property
    def best(self) -> int:
        """Of equal ones the later, and so the latest without validation data."""
        if not self._kept:
            raise UserError(f"{self._run} has no checkpoint yet. Let 'jaxsocial train' run on.")
        return self._first_intact(_by_merit(self._kept))

    def resume(self) -> int:
        """The step at which training takes up. Later, damaged ones go, as do leftovers."""
        steps = sorted(self._kept, reverse=True)
        # The start comes before the first checkpoint. A longer run is not given up unasked.
        step = self._first_intact(steps + [0] * (max(steps, default=0) <= self._every))
        if step < max(steps, default=0):
            self._list({own: kept for own, kept in self._kept.items() if own <= step})
        self._prune()
        return step

    def save(self, snapshot: Snapshot, merit: float | None, examples_per_second: float) -> None:
        state, step = snapshot.state, int(snapshot.state.step)
        tree = {
            "params": state.params,
            "moments": {name: np.stack(pair) for name, pair in snapshot.moments.items()},
            "resume": _packed(state._replace(params=None)),
            **({"fitted": snapshot.fitted} if snapshot.fitted else {}),
        }
        self._prune()
        try:
            with paths.staged(self._folder / str(step)) as folder, _orbax_alone():
                orbax.save(folder, tree)
                files = paths.files_under(folder)
                checksums = {file.relative_to(folder).as_posix(): _checksum(file) for file in files}
            # The best so far stays even if this one beats it, for this one may yet be damaged.
            earlier = {*sorted(self._kept)[-1:], *_by_merit(self._kept)[:1]}
            new = Kept(merit if merit is not None and math.isfinite(merit) else None, checksums)
            self.examples_per_second = examples_per_second
            self._list({own: self._kept[own] for own in sorted(earlier)} | {step: new})
        finally:
            self._prune()

    def load(self, step: int, state_shapes: State) -> Snapshot:
        """`state_shapes` are a grid's, with their leading axis of members."""
        tree = self._read(step)
        params, moments, fitted = _weights(tree)
        self.check_fit(params, state_shapes)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), state_shapes)
        state = _unpacked(tree["resume"], shapes._replace(params=None))
        return Snapshot(state._replace(params=params), moments, fitted)

    def load_weights(self, step: int) -> Weights:
        return _weights(self._read(step))

    def check_fit(self, params: Any, state_shapes: State) -> None:
        if jax.tree.map(np.shape, params) != jax.tree.map(
            lambda x: x.shape[1:], state_shapes.params
        ):
            raise UserError(
                f"The weights in {self._folder} do not fit this jaxsocial's model. Train again."
            )

    def _read(self, step: int) -> Any:
        with paths.fetched(self._folder / str(step)) as folder, _orbax_alone():
            return orbax.load(folder)

    def _first_intact(self, steps: list[int]) -> int:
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

    def _list(self, kept: dict[int, Kept]) -> None:
        if kept:
            listing = {
                "latest": max(kept),
                "best": _by_merit(kept)[0],
                "examples_per_second": self.examples_per_second,
                "merits": {step: own.merit for step, own in kept.items()},
                "checksums": {step: own.checksums for step, own in kept.items()},
            }
            paths.write_whole(self._run / KEPT, json.dumps(listing, indent=2))
        else:
            paths.remove(self._run / KEPT)
        self._kept = kept

    def _prune(self) -> None:
        for folder in paths.children(self._folder):
            if _STEP.fullmatch(folder.name) and folder.name not in map(str, self._kept):
                paths.remove(folder)


def _by_merit(kept: dict[int, Kept]) -> list[int]:
    """The best first."""
    merits = {step: -math.inf if own.merit is None else own.merit for step, own in kept.items()}
    return sorted(kept, key=lambda step: (merits[step], step), reverse=True)


@contextmanager
def _orbax_alone() -> Iterator[None]:
    """Snapshots are whole on each host, so Orbax is to wait for no other."""
    context = orbax.Context()
    context.array.saving.use_compression = False  # weights barely shrink
    with ExitStack() as stack:
        if hosts.count() > 1:
            from unittest.mock import patch

            context.multiprocessing.primary_host = hosts.index()
            context.multiprocessing.active_processes = {hosts.index()}
            context.multiprocessing.barrier_sync_key_prefix = f"host{hosts.index()}"
            stack.enter_context(patch(_PATH_CHECK, create=True))
        stack.enter_context(context)
        yield


def _weights(tree: Any) -> Weights:
    moments = {name: Moments(*pair) for name, pair in tree["moments"].items()}
    return Weights(tree["params"], moments, tree.get("fitted", {}))


def _checksum(file: Path) -> int | None:
    return zlib.crc32(file.read_bytes()) if file.is_file() else None


def _packed(tree: Any) -> np.ndarray:
    """All leaves' bytes end to end. Orbax spends Python's time on each array, whatever its size."""
    return np.concatenate([leaf.reshape(-1).view(np.uint8) for leaf in jax.tree.leaves(tree)])


def _unpacked(packed: np.ndarray, shapes: Any) -> Any:
    leaves, structure = jax.tree.flatten(shapes)
    parts = np.split(packed, np.cumsum([x.size * x.dtype.itemsize for x in leaves])[:-1])
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(structure, [part.view(x.dtype).reshape(x.shape) for part, x in pairs])
