"""Weights that replace random ones at the start: a hub's pretrained ones, or another run's."""

import zlib
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxsocial.config.schema import Config
from jaxsocial.data.copies import Digests
from jaxsocial.data.folds import Splits, are_among
from jaxsocial.data.records import Schema
from jaxsocial.data.spec import BatchSpec
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.layers.dense import FeatureStats
from jaxsocial.models import model_class
from jaxsocial.models.base import Params
from jaxsocial.runs.checkpoints import Checkpoints
from jaxsocial.runs.run import Run
from jaxsocial.runtime import distributed
from jaxsocial.runtime.progress import log
from jaxsocial.training.step import StepFns

ParamPath = tuple[str, ...]
Buffers = dict[str, np.ndarray]


def load_pretrained(fns: StepFns) -> Params:
    """Returns the weights of the parameter groups that the model takes from a hub or a folder."""
    loaded = {group: load() for group, load in fns.model.pretrained(fns.config.model).items()}
    if loaded and distributed.count() > 1:  # each has read its own cache of the hub
        checksums = [zlib.crc32(x.tobytes()) for x in jax.tree.leaves(loaded)]
        distributed.assert_equal(checksums, "their pretrained weights (name them as REPO@COMMIT)")
    return loaded


class SourceRun:
    """The run that `train.init_from` names, checked against the run that starts from it.

    Attributes:
        run: the source.
        step: the step of its best checkpoint.
    """

    def __init__(self, path: str, config: Config, spec: BatchSpec, dataset: Dataset) -> None:
        self._config, self._spec, self._dataset = config, spec, dataset
        try:
            self.run = Run(path)
            self.step = Checkpoints(self.run).best
            self._check_inputs()
            seen = self.run.seen_digests()
        except UserError as error:
            raise UserError(f"train.init_from: {error}") from error
        if seen is None:
            raise UserError(
                f"train.init_from: {path} does not record its training clips, so they might be "
                f"tested on. Put its dataset back at {self.run.dataset_path}, or train it again."
            )
        self._trained, self._validated = seen

    def without_seen(self, splits: Splits) -> Splits:
        """Leaves its training clips out of validation, and all that it saw out of testing."""
        digests, validation, test = self._dataset.digests, splits["validation"], splits["test"]
        seen = np.concatenate([self._trained, self._validated])
        return splits | {
            "validation": validation[~are_among(digests[validation], self._trained)],
            "test": test[~are_among(digests[test], seen)],
        }

    def inherited_digests(self, splits: Splits) -> Digests:
        """Returns the clips that it has seen, less those that the new run records as validation."""
        validated_again = are_among(self._validated, self._dataset.digests[splits["validation"]])
        return np.concatenate([self._trained, self._validated[~validated_again]])

    def load(self) -> "WarmStart":
        """Reads the best checkpoint."""
        distributed.assert_equal([self.step, self.run.fingerprint], "the run of train.init_from")
        return WarmStart(self.run, self.step, self._config, self._spec)

    def _check_inputs(self) -> None:
        """Refuses another model, and features of the same width but another meaning."""
        names = self.run.config.model.name, self._config.model.name
        # A model from outside may be a subclass of the other.
        if names[0] != names[1] and not any(":" in name for name in names):
            raise UserError(
                f"{self.run.path} is a run of {names[0]}, and this is one of {names[1]}."
            )
        old, new = self.run.spec.schema, self._spec.schema
        # At other widths, the layers that read the features are initialised anew anyway.
        if _feature_widths(old) == _feature_widths(new):
            features = replace(old, labels={}, image_size=None, sized=False)
            replace(self.run.spec, schema=features).check_dataset(self._dataset.path, new)


class WarmStart:
    """A source run's best checkpoint, and the rules for what a new run takes from it."""

    def __init__(self, run: Run, step: int, config: Config, spec: BatchSpec) -> None:
        self._run, self._step = run, step
        self._model, self._spec = model_class(config.model), spec
        self._params, self._stats, self._buffers = Checkpoints(run).load_weights(step)
        self._has_logged = False

    def stats(self, measured: dict[str, FeatureStats]) -> dict[str, FeatureStats]:
        """Returns the source's feature statistics, which its weights expect, wherever they fit."""
        return measured | {
            name: stats
            for name, stats in self._stats.items()
            if name in measured and stats.mean.shape == measured[name].mean.shape
        }

    def buffers(self, fitted: Buffers, from_labels: Buffers) -> Buffers:
        """Returns the source's buffers that scale the inputs, and the new run's other ones.

        Args:
            fitted: what `Model.fit` gives for the new run.
            from_labels: what it gives for the same labels and no records. Arrays that differ
                between the two are statistics of the inputs.
        """
        names = [name for name in fitted if not np.array_equal(fitted[name], from_labels[name])]
        if all(n in self._buffers and self._buffers[n].shape == fitted[n].shape for n in names):
            return fitted | {name: self._buffers[name] for name in names}
        return fitted

    def params(self, initial: Params) -> Params:
        """Puts the source's weights of the same name and shape in `initial`, and logs the rest.

        Heads stay as they are unless both runs have the same classes in the same order.
        """
        new, old = flatten_dict(initial), flatten_dict(self._params)
        same_labels = _labels(self._run.spec.schema) == _labels(self._spec.schema)
        heads = set() if same_labels else self._heads(new)
        shared = (new.keys() & old.keys()) - heads
        loaded = {path for path in shared if new[path].shape == old[path].shape}
        if not loaded:
            raise UserError(f"train.init_from: no weight of {self._run.path} fits this model.")
        skipped = {
            "new, since the labels differ": heads,
            "new, since their shapes differ": shared - loaded,
            "new, since that run lacks them": new.keys() - old.keys() - heads,
            "unused, since this model lacks them": old.keys() - new.keys(),
        }
        if not self._has_logged:  # once for all the runs of a group
            self._has_logged = True
            log.info(
                f"Starting from step {self._step} of {self._run.path}: loaded {len(loaded)} of "
                f"{len(new)} arrays of weights."
            )
            for reason, paths in skipped.items():
                if paths:
                    log.warning(f"Not loaded ({reason}): {_describe(paths, {*new, *old})}.")
        return unflatten_dict({path: (old if path in loaded else new)[path] for path in new})

    def _heads(self, params: dict[ParamPath, Any]) -> set[ParamPath]:
        """Returns the weights that depend on the labels.

        For a model that names none, they are all that have an axis as long as a list of classes.
        """
        if heads := set(filter(self._model.is_head, params)):
            return heads
        sizes = [len(group.names) for group in self._spec.schema.labels.values()]
        return {path for path, x in params.items() if {*sizes, sum(sizes)} & set(x.shape)}


def _labels(schema: Schema) -> list[tuple[Any, ...]]:
    return [(name, g.names, g.multi, g.level) for name, g in schema.labels.items()]


def _feature_widths(schema: Schema) -> tuple[Any, ...]:
    return schema.box_width, schema.frame_width, schema.pair_width, schema.views


def _describe(paths: set[ParamPath], all_paths: set[ParamPath]) -> str:
    """Lists `paths`, with a whole module's name in place of its weights where all are listed."""
    partly_listed = {path[:depth] for path in all_paths - paths for depth in range(len(path))}
    names = set()
    for path in paths:
        modules = (path[:depth] for depth in range(1, len(path)))
        names.add("/".join(next((m for m in modules if m not in partly_listed), path)))
    return ", ".join(sorted(names))
