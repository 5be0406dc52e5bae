"""A run's Orbax checkpoints: the latest, and the best on validation data."""

import json
import math
import shutil
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from orbax.checkpoint import v1 as orbax

from jaxsocial.errors import UserError
from jaxsocial.layers.standardized import Moments
from jaxsocial.training.run import CHECKPOINTS, KEPT, Run, damaged, read_json, write_whole
from jaxsocial.training.step import State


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


@dataclass(frozen=True)
class Kept:
    """Written once a checkpoint is whole. A folder that it does not name is a leftover."""

    latest: int
    best: int  # without validation data, the latest
    merit: float | None  # of `best`; higher is better
    examples_per_second: float  # up to `latest`
    checksums: dict[str, dict[str, int]]  # for each step and file; Orbax keeps none of its arrays


class Checkpoints:
    def __init__(self, run: Run) -> None:
        self._run, self._folder = run.path, run.path / CHECKPOINTS
        try:
            self.kept = Kept(**read_json(run.path / KEPT)) if run.has_trained else None
        except TypeError as error:
            raise damaged(run.path / KEPT, error) from error

    @property
    def best(self) -> int:
        if self.kept is None:
            raise UserError(f"{self._run} has no checkpoint yet. Let 'jaxsocial train' run on.")
        return self.kept.best

    def save(self, snapshot: Snapshot, merit: float | None, examples_per_second: float) -> None:
        """Of two checkpoints of equal merit, the later is the better."""
        state, step = snapshot.state, int(snapshot.state.step)
        tree = {
            "params": state.params,
            "moments": {name: np.stack(pair) for name, pair in snapshot.moments.items()},
            "resume": _packed(state._replace(params=None)),
            **({"fitted": snapshot.fitted} if snapshot.fitted else {}),
        }
        self._prune()
        context = orbax.Context()
        context.array.saving.use_compression = False  # weights barely shrink
        folder = self._folder / str(step)
        with context:
            orbax.save(folder, tree)
        files = [file for file in folder.rglob("*") if file.is_file()]
        checksums = {
            str(step): {file.relative_to(folder).as_posix(): _checksum(file) for file in files}
        }

        best, merit = step, merit if merit is not None and math.isfinite(merit) else None
        if self.kept and self.kept.merit is not None and (merit is None or merit < self.kept.merit):
            best, merit = self.kept.best, self.kept.merit
            checksums[str(best)] = self.kept.checksums[str(best)]
        self.kept = Kept(step, best, merit, examples_per_second, checksums)
        write_whole(self._run / KEPT, json.dumps(asdict(self.kept), indent=2))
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
        folder = self._folder / str(step)
        for name, checksum in self.kept.checksums[str(step)].items() if self.kept else ():
            if not (folder / name).is_file() or _checksum(folder / name) != checksum:
                raise damaged(folder, f"{name} is missing or has changed")
        return orbax.load(folder)

    def _prune(self) -> None:
        kept = self.kept.checksums if self.kept else {}
        for folder in self._folder.glob("[0-9]*"):
            if folder.name.partition(".")[0].isdigit() and folder.name not in kept:
                shutil.rmtree(folder)


def _weights(tree: Any) -> Weights:
    moments = {name: Moments(*pair) for name, pair in tree["moments"].items()}
    return Weights(tree["params"], moments, tree.get("fitted", {}))


def _checksum(file: Path) -> int:
    return zlib.crc32(file.read_bytes())


def _packed(tree: Any) -> np.ndarray:
    """All leaves' bytes end to end. Orbax spends Python's time on each array, whatever its size."""
    return np.concatenate([leaf.reshape(-1).view(np.uint8) for leaf in jax.tree.leaves(tree)])


def _unpacked(packed: np.ndarray, shapes: Any) -> Any:
    leaves, structure = jax.tree.flatten(shapes)
    parts = np.split(packed, np.cumsum([x.size * x.dtype.itemsize for x in leaves])[:-1])
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(structure, [part.view(x.dtype).reshape(x.shape) for part, x in pairs])
