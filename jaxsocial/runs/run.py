"""A run's directory: all that is needed to resume it or to predict with it."""

import dataclasses
import io
import json
import os
import re
import zipfile
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxsocial.config import fields
from jaxsocial.config.files import read_stored_config, to_yaml
from jaxsocial.config.schema import LENGTHS, Config, steps_of
from jaxsocial.data.copies import Digests
from jaxsocial.data.folds import Splits, split_rows
from jaxsocial.data.spec import BatchSpec
from jaxsocial.data.store import Dataset, is_dataset, read_tables, write_tables
from jaxsocial.data.store.reader import TABLES, clip_seconds, read_arrays
from jaxsocial.errors import UserError, refuse_newer_format
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.models import MODEL_KEY
from jaxsocial.plugins.source import Sources, digests, is_plugin
from jaxsocial.runs import code, migrations
from jaxsocial.runtime.paths import (
    children,
    is_vacant,
    remove,
    remove_if_empty,
    resolved,
    to_path,
    write_whole,
)

FREE_KEYS = {"data.placement", "train.kernels", "train.accumulate"}  # they leave results alone


def fixed_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that affect results, by dotted key and in JSON's types."""
    values = {key: value for key, _, value in fields.leaves(config) if key not in FREE_KEYS}
    return json.loads(json.dumps(values))


def length_of(config: Config) -> dict[str, int | None]:
    """Returns `train.epochs` and `train.steps`."""
    return {key: value for key, _, value in fields.leaves(config) if key in LENGTHS}


def changes(old: dict[str, Any], config: Config) -> list[str]:
    """Describes each of the `old` settings that has another value in `config`."""
    new = fixed_settings(config)
    return [
        f"{key} was {json.dumps(value)} and is now {json.dumps(new.get(key))}"
        for key, value in old.items()
        if new.get(key) != value
    ]


def extends(old: Config, new: Config, examples: int) -> bool:
    """Returns whether `new` has another length, of no fewer steps over so many `examples`."""
    if length_of(old) == length_of(new):
        return False
    return steps_of(new.train, examples) >= steps_of(old.train, examples)


FORMAT_VERSION = 3
MANIFEST, CONFIG, RESULT = "jaxsocial_run.json", "config.yaml", "result.json"
METRICS, EVENTS, CHECKPOINTS = "metrics.jsonl", "tensorboard", "checkpoints"
KEPT, SCORES, SPLITS = f"{CHECKPOINTS}/kept.json", "scores.npz", "splits.npz"
REPORT = "report"
REPORT_FILES = (
    "index.html",
    "results.md",
    "results.tex",
    "results.csv",
    "runs.csv",
    "classes.csv",
)
EVENT_FILES = "events.out.tfevents."  # how their names begin
_CHECKPOINT = re.compile(r"\d+(\.orbax.*)?")  # with the suffix of one that Orbax left unfinished
_NO_CHECKPOINTS = b'{"examples_per_second": 0.0, "merits": {}, "checksums": {}}'
_EARLIER_RESULT = re.compile(r"result_at_step_\d+\.json")
SWEEP_MANIFEST = "jaxsocial_sweep.json"  # two folders above a run that belongs to a sweep
JOB = "JAXSOCIAL_JOB"  # names a job across its requeues, so that it overwrites only once


def is_run(path: str | Path) -> bool:
    """Returns whether a folder has a run's manifest."""
    return (to_path(path) / MANIFEST).is_file()


def check_destination(path: Path) -> None:
    """Refuses a path that holds anything but a run."""
    if not is_run(path) and not is_vacant(path, MANIFEST):
        raise UserError(f"{path} exists and is not a jaxsocial run. Choose another path.")


def checkpoint_folders(path: Path) -> list[Path]:
    """Returns the folders of a run's checkpoints, whole or not."""
    return [child for child in children(path / CHECKPOINTS) if _CHECKPOINT.fullmatch(child.name)]


def has_trained(path: Path) -> bool:
    """Returns whether a run has a checkpoint or a result to lose."""
    if (path / RESULT).exists():
        return True
    if not (path / KEPT).exists():
        return bool(checkpoint_folders(path))
    return (path / KEPT).read_bytes() != _NO_CHECKPOINTS


def read_result(path: Path) -> dict[str, Any] | None:
    """Returns what `train` returned for the run at `path`, or None if it is not finished."""
    if not (path / RESULT).exists():
        return None
    result = read_json(path / RESULT)
    try:
        if "left_out" in result:  # new in version 3, to which a finished run may have been raised
            return result
        scores = _read_npz(path / SCORES) if (path / SCORES).exists() else {}
        groups = Run(path).spec.schema.labels if is_run(path) else {}
        return migrations.upgrade_result(result, groups, scores)
    except (KeyError, TypeError) as error:
        raise damaged(path / RESULT, repr(error)) from error


def clear_report(path: Path) -> None:
    """Removes the files that `jaxsocial report` wrote for a run or a sweep."""
    for name in REPORT_FILES:
        remove(path / REPORT / name)
    remove_if_empty(path / REPORT)


def _clear_training(path: Path) -> None:
    """Removes what training and reporting wrote, and leaves the user's own files."""
    remove(path / RESULT)
    (path / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
    forget_checkpoints(path)
    written = [path / name for name in (SCORES, METRICS, SPLITS, TABLES)] + checkpoint_folders(path)
    written += [file for file in children(path) if _EARLIER_RESULT.fullmatch(file.name)]
    written += [file for file in children(path / EVENTS) if file.name.startswith(EVENT_FILES)]
    for file in written:
        remove(file)
    remove_if_empty(path / EVENTS)
    clear_report(path)
    code.clear(path, _stored_manifest(path).get("sources", {}))


def forget_checkpoints(path: Path) -> None:
    """Writes an empty list of checkpoints. Unlike a missing list, it marks any folder as scrap."""
    write_whole(path / KEPT, _NO_CHECKPOINTS)


class Run:
    """A run's folder. Opening it reads its manifest and config, and runs none of its code.

    Attributes:
        path: the folder.
        plain_config: the config as far as it can be read without the run's code. For a user's
            model, its `model` section has only the name. Otherwise it equals `config`.
        spec: the shape of its batches, and its label groups.
        dataset_path: where its dataset was.
        fingerprint: that dataset's fingerprint.
        clip_frames: the lengths of a usual and of a long training clip in frames, if known.
        clip_seconds: the same in seconds.
        digests: the digest of each plug-in's source, by config key.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = resolved(path)
        if not is_run(self.path):
            fault = "is not a jaxsocial run" if self.path.exists() else "does not exist"
            raise UserError(f"{path} {fault}. Make a run with 'jaxsocial train'.")
        self._manifest = manifest = read_json(self.path / MANIFEST)
        try:
            self._version: int = manifest["format_version"]
            refuse_newer_format(path, self._version, FORMAT_VERSION)
            self.spec = BatchSpec.from_json(manifest["layout"], read_tables(self.path))
            self.dataset_path = to_path(manifest["dataset"])
            self.fingerprint: str = manifest["fingerprint"]
            self.clip_frames: list[int] | None = manifest.get("clip_frames")
            self.clip_seconds: list[float] | None = manifest.get("clip_seconds")
            self._code: code.Entries = manifest.get("sources", {})
            self.digests = {key: entry["digest"] for key, entry in self._code.items()}
        except (KeyError, TypeError) as error:
            raise damaged(self.path / MANIFEST, repr(error)) from error
        if not (self.path / CONFIG).is_file():
            raise UserError(f"{self.path / CONFIG} is missing. Copy the whole run.")
        self._first_settings: dict[str, Any] = manifest.get("settings", {})
        self.plain_config = read_stored_config(self.path / CONFIG)
        self._has_outside_model = is_plugin(self.plain_config.model.name)
        unread = self._model_settings() if self._has_outside_model else {}
        self._refuse_edits(self.plain_config, unread)

    @property
    def layout(self) -> BatchSpec:
        """Another name for `spec`, which the docs of earlier releases show."""
        return self.spec

    @cached_property
    def config(self) -> Config:
        """The whole config. For a user's model this runs the run's code, if that is trusted."""
        if not self._has_outside_model:
            return self.plain_config
        # All at once, so that one refusal names every digest.
        sources = code.stored_sources(self.path, self._code, {MODEL_KEY: {}} | self._code)
        config = read_stored_config(self.path / CONFIG, sources[MODEL_KEY])
        self._refuse_edits(config)
        return config

    @property
    def planned(self) -> Config:
        """The config with the length that the run began with, which its stages span."""
        first = self._first_settings
        return fields.replace(self.config, {key: first[key] for key in LENGTHS if key in first})

    @classmethod
    def begin(
        cls,
        path: str | Path,
        config: Config,
        dataset: Dataset,
        spec: BatchSpec,
        overwrite: bool,
        sources: Sources | None = None,
        clip_frames: Sequence[int] | None = None,
        splits: Splits | None = None,
        inherited: Digests | None = None,
    ) -> "Run":
        """Returns a new run, or the one at `path` if it is the same, to resume or extend.

        `splits` are those of `split_rows`, if the caller has them already. `inherited` are the
        digests of clips that the run it starts from has seen: they count as its training clips.
        The order of writing is such that the same call goes on after a kill between any two.
        """
        path = to_path(path)
        check_destination(path)
        sources = code.current_sources(config) if sources is None else sources
        code.trust(sources)
        manifest = {
            "format_version": FORMAT_VERSION,
            "dataset": str(dataset.path),
            "fingerprint": dataset.fingerprint,
            "layout": spec.to_json(),
            "clip_frames": clip_frames,
            "clip_seconds": clip_seconds(dataset),
            "settings": fixed_settings(config),
            "sources": code.entries(sources),
            "job": os.environ.get(JOB) if overwrite else None,
        }
        stored = _stored_manifest(path)
        is_requeued = manifest["job"] and all(
            stored.get(key) == manifest[key]
            for key in ("job", "settings", "fingerprint", "sources")
        )
        if is_requeued or not overwrite:
            refuse_newer_format(path, stored.get("format_version", 0), FORMAT_VERSION)
            if has_trained(path):
                return cls(path)._continued(config, dataset, sources, manifest)
        path.mkdir(parents=True, exist_ok=True)
        if is_run(path):
            _clear_training(path)
        write_whole(path / MANIFEST, json.dumps(manifest, indent=2))
        write_whole(path / CONFIG, to_yaml(config))
        (path / CHECKPOINTS).mkdir(exist_ok=True)
        forget_checkpoints(path)
        _write_splits(path, dataset, splits or split_rows(dataset, config.data), inherited)
        write_tables(path, spec.schema)
        code.store(path, sources)
        return cls(path)

    @property
    def has_trained(self) -> bool:
        """Whether there is a checkpoint or a result to lose."""
        return has_trained(self.path)

    @property
    def result(self) -> dict[str, Any] | None:
        """What `train` returned, once the run is finished."""
        return read_result(self.path)

    def splits(self, dataset: Dataset) -> Splits:
        """Returns the rows of its own `dataset` that it trains, validates and tests on."""
        if self._version < 3:
            return migrations.version2_splits(dataset, self.plain_config.data)
        stored = _read_npz(self.path / SPLITS)
        return {name: stored[name] for name in ("train", "validation", "test")}

    def seen_digests(self) -> tuple[Digests, Digests] | None:
        """Returns the digests of its training clips, and those of its validation clips.

        A run before version 3 knows them only while its dataset is there.
        """
        if self._version >= 3:
            stored = _read_npz(self.path / SPLITS)
            return stored["train_digests"], stored["validation_digests"]
        if not is_dataset(self.dataset_path):
            return None
        if (dataset := Dataset(self.dataset_path)).fingerprint != self.fingerprint:
            return None
        splits = self.splits(dataset)
        return dataset.digests[splits["train"]], dataset.digests[splits["validation"]]

    def sources(self) -> Sources:
        """Returns the run's copy of its plug-ins and model, or refuses if that is not trusted."""
        names = {MODEL_KEY: self.config.model.name} | code.plugin_names(self.config)
        keys = [key for key, name in names.items() if is_plugin(name)]
        return code.stored_sources(self.path, self._code, keys)

    def describe(self) -> dict[str, Any]:
        """Returns what `jaxsocial inspect` shows."""
        spec, config = self.spec, dataclasses.asdict(self.plain_config)
        if self._has_outside_model:
            config["model"] |= fields.unflatten(self._model_settings()).get("model", {})
        return {
            "path": str(self.path),
            "dataset": str(self.dataset_path),
            "labels": {name: list(group.names) for name, group in spec.schema.labels.items()},
            "frames": spec.frames,
            "people": spec.people,
            "objects": spec.objects,
            "extraction": spec.schema.extraction,
            "sources": self.digests,
            "finished": self.result is not None,
            **(self.result or {}),
            "config": config,
        }

    def keep_scores(self, groups: Sequence[tuple[np.ndarray | Ranked, np.ndarray]]) -> None:
        """Stores each label group's scores and truth on the result's split, for the report."""
        arrays: dict[str, Any] = {}
        for index, (scores, truth) in enumerate(groups):
            if isinstance(scores, Ranked):
                arrays[f"classes{index}"], scores = scores
            arrays |= {f"scores{index}": scores.astype(np.float32), f"truth{index}": truth}
        np.savez(content := io.BytesIO(), **arrays)
        write_whole(self.path / SCORES, content.getvalue())

    def finish(self, result: dict[str, Any]) -> None:
        """Stores the result, which marks the run as finished."""
        write_whole(self.path / RESULT, json.dumps(result, indent=2))

    def _reopen(self, step: int) -> None:
        """Sets the result aside, for the run is to train on."""
        write_whole(self.path / f"result_at_step_{step}.json", (self.path / RESULT).read_bytes())
        for name in (RESULT, SCORES):
            remove(self.path / name)
        clear_report(self.path)

    @property
    def _extended(self) -> list[dict[str, int | None]]:
        """Each length that the run was extended to."""
        return self._manifest.get("extended", [])

    def _model_settings(self) -> dict[str, Any]:
        """Returns the manifest's record of the `model` section, less the name, by dotted key."""
        settings = self._first_settings.items()
        return {key: v for key, v in settings if key.startswith("model.") and key != MODEL_KEY}

    def _refuse_edits(self, config: Config, unread: Container[str] = ()) -> None:
        """Compares a config from config.yaml with the manifest, in all keys but the `unread`."""
        expected = {key: v for key, v in self._first_settings.items() if key not in unread}
        if length_of(config) in self._extended:
            expected |= length_of(config)
        if edits := changes(expected, config):
            raise UserError(
                f"{self.path / CONFIG} was edited, and no longer describes the run: "
                f"{'; '.join(edits)}. Undo that, or train it again with --overwrite."
            )

    def _continued(
        self, config: Config, dataset: Dataset, sources: Sources, manifest: dict[str, Any]
    ) -> "Run":
        """Returns the run, ready to train on with `config`, or refuses what would change it."""
        # The run's copy of a model runs only if it is the code that the user has just named.
        is_same_model = self.digests.get(MODEL_KEY) == digests(sources).get(MODEL_KEY)
        stored = self.config if is_same_model else self.plain_config
        splits = self.splits(dataset) if dataset.fingerprint == self.fingerprint else None
        is_longer = splits is not None and extends(stored, config, len(splits["train"]))
        expected = fixed_settings(stored) | (length_of(config) if is_longer else {})
        faults = changes(expected, config)
        for key, source in sources.items():
            if self.digests.get(key, source.digest) != source.digest:
                faults.append(f"the source of {key} ({source.module}) has changed")
        if splits is None:
            faults.append(f"{dataset.path} is not the dataset that it was trained on")
        if faults or splits is None:
            raise UserError(
                f"Cannot resume {self.path}: {'; '.join(faults)}. A run can only be given more "
                "epochs or steps. Choose another --out, or pass --overwrite to start it again."
            )
        result = self.result
        is_current = self._version == FORMAT_VERSION or result
        if is_current and (stored, self.dataset_path) == (config, dataset.path):
            return self
        if is_longer and result:
            if not checkpoint_folders(self.path):
                raise UserError(
                    f"{self.path} has a result, but no checkpoint to train on from. Choose another "
                    "--out, or pass --overwrite to start it again."
                )
            self._reopen(result["step"])
        if self._version < 3:
            _write_splits(self.path, dataset, splits)
        history = {
            "settings": fixed_settings(self.planned),
            "extended": [*self._extended, length_of(config)] if is_longer else self._extended,
            "job": self._manifest.get("job"),
        }
        write_whole(self.path / MANIFEST, json.dumps(manifest | history, indent=2))
        write_whole(self.path / CONFIG, to_yaml(config))
        return Run(self.path)


def _read_npz(file: Path) -> dict[str, np.ndarray]:
    try:
        return read_arrays(file)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise damaged(file, error) from error


def _write_splits(
    path: Path, dataset: Dataset, splits: Splits, inherited: Digests | None = None
) -> None:
    seen = {f"{name}_digests": dataset.digests[splits[name]] for name in ("train", "validation")}
    if inherited is not None:
        seen["train_digests"] = np.concatenate([seen["train_digests"], inherited])
    np.savez(content := io.BytesIO(), allow_pickle=False, **splits, **seen)
    write_whole(path / SPLITS, content.getvalue())


def _stored_manifest(path: Path) -> dict[str, Any]:
    """Returns the manifest at `path`, or nothing of a damaged one, which may be overwritten."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(read_json(path / MANIFEST))
    return {}


def damaged(path: Path, cause: object) -> UserError:
    """Returns the error for a file of a run that cannot be read."""
    return UserError(f"{path} is damaged ({cause}). Copy the run again, or train it anew.")


def read_json(path: Path) -> Any:
    """Returns the content of one of a run's JSON files."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise damaged(path, error) from error
