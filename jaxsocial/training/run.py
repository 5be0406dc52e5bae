"""A run's directory: all that is needed to resume it or to predict with it."""

import dataclasses
import io
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from jaxsocial import settings
from jaxsocial.config import LENGTHS, Config, load_config, to_yaml
from jaxsocial.data.layout import Layout
from jaxsocial.data.spans import clip_seconds
from jaxsocial.data.store import Dataset, read_tables, write_tables
from jaxsocial.errors import UserError, refuse_newer_format
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.paths import is_vacant, remove, resolved, to_path, write_whole
from jaxsocial.plugins.source import Sources, is_plugin
from jaxsocial.training import code
from jaxsocial.training.changes import changes, extends, fixed_settings, length_of

FORMAT_VERSION = 2
MANIFEST, CONFIG, RESULT = "jaxsocial_run.json", "config.yaml", "result.json"
METRICS, EVENTS, CHECKPOINTS = "metrics.jsonl", "tensorboard", "checkpoints"
KEPT, SCORES = f"{CHECKPOINTS}/kept.json", "scores.npz"
SWEEP_MANIFEST = "jaxsocial_sweep.json"  # two folders above a run that belongs to a sweep
JOB = "JAXSOCIAL_JOB"  # names a job across its requeues, so that it overwrites only once


def is_run(path: str | Path) -> bool:
    return (to_path(path) / MANIFEST).is_file()


def check_destination(path: Path) -> None:
    if not is_run(path) and not is_vacant(path, MANIFEST):
        raise UserError(f"{path} exists and is not a jaxsocial run. Choose another path.")


class Run:
    def __init__(self, path: str | Path) -> None:
        self.path = resolved(path)
        if not is_run(self.path):
            fault = "is not a jaxsocial run" if self.path.exists() else "does not exist"
            raise UserError(f"{path} {fault}. Make a run with 'jaxsocial train'.")
        self._manifest = manifest = read_json(self.path / MANIFEST)
        try:
            if manifest["format_version"] <= FORMAT_VERSION:
                self.layout = Layout.from_json(manifest["layout"], read_tables(self.path))
                self.dataset_path = to_path(manifest["dataset"])
                self.fingerprint: str = manifest["fingerprint"]
                self.clip_frames: list[int] | None = manifest.get("clip_frames")
                self.clip_seconds = manifest.get("clip_seconds")
                self._code: code.Entries = manifest.get("sources", {})
                self.digests = {key: entry["digest"] for key, entry in self._code.items()}
        except (KeyError, TypeError) as error:
            raise damaged(self.path / MANIFEST, repr(error)) from error
        refuse_newer_format(path, manifest["format_version"], FORMAT_VERSION)
        if not (self.path / CONFIG).is_file():
            raise UserError(f"{self.path / CONFIG} is missing. Copy the whole run.")
        self.config = load_config(self.path / CONFIG)
        first, length = manifest.get("settings", {}), length_of(self.config)
        if edits := changes(first | length if length in self._extended else first, self.config):
            raise UserError(
                f"{self.path / CONFIG} was edited, and no longer describes the run: "
                f"{'; '.join(edits)}. Undo that, or train it again with --overwrite."
            )
        # With the length that it began with, which its stages and schedules span.
        self.planned: Config = settings.replace(
            self.config, {key: first[key] for key in LENGTHS if key in first}
        )

    @classmethod
    def begin(
        cls,
        path: str | Path,
        config: Config,
        dataset: Dataset,
        layout: Layout,
        overwrite: bool,
        sources: Sources | None = None,
        clip_frames: Sequence[int] | None = None,
    ) -> "Run":
        """A new run, or the one at `path` if it is the same run, to be resumed or extended.

        The order of writing is such that the same call goes on after a kill between any two.
        """
        path = to_path(path)
        check_destination(path)
        sources = code.current_sources(config) if sources is None else sources
        code.vouch_for(sources)
        manifest = {
            "format_version": FORMAT_VERSION,
            "dataset": str(dataset.path),
            "fingerprint": dataset.fingerprint,
            "layout": layout.to_json(),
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
            if (path / KEPT).exists():
                return cls(path)._continued(config, dataset, sources, manifest)
        for name in (RESULT, KEPT, SCORES, METRICS, CHECKPOINTS, EVENTS):
            remove(path / name)
        path.mkdir(parents=True, exist_ok=True)
        write_whole(path / MANIFEST, json.dumps(manifest, indent=2))
        write_whole(path / CONFIG, to_yaml(config))
        write_tables(path, layout.schema)
        code.store(path, sources)
        return cls(path)

    @property
    def has_trained(self) -> bool:
        """Whether there is a checkpoint to lose."""
        return (self.path / KEPT).exists()

    @property
    def result(self) -> dict[str, Any] | None:
        """What `train` returned, once the run is finished."""
        file = self.path / RESULT
        return read_json(file) if file.exists() else None

    def sources(self) -> Sources:
        """The plug-ins that it was trained with, if its user has vouched for them."""
        keys = [key for key, name in code.plugin_names(self.config).items() if is_plugin(name)]
        return code.stored_sources(self.path, self._code, keys)

    def describe(self) -> dict[str, Any]:
        layout = self.layout
        return {
            "path": str(self.path),
            "dataset": str(self.dataset_path),
            "labels": {name: list(group.names) for name, group in layout.schema.labels.items()},
            **{"frames": layout.frames, "people": layout.people, "objects": layout.objects},
            "extraction": layout.schema.extraction,
            "sources": self.digests,
            "finished": self.result is not None,
            **(self.result or {}),
            "config": dataclasses.asdict(self.config),
        }

    def keep_scores(self, groups: Sequence[tuple[Any, np.ndarray]]) -> None:
        """`scores0`, `truth0`, ... of all that each label group labels in the result's split."""
        arrays: dict[str, Any] = {}
        for place, (scores, truth) in enumerate(groups):
            if isinstance(scores, Ranked):
                arrays[f"classes{place}"], scores = scores
            arrays |= {f"scores{place}": scores.astype(np.float32), f"truth{place}": truth}
        np.savez(content := io.BytesIO(), **arrays)
        write_whole(self.path / SCORES, content.getvalue())

    def finish(self, result: dict[str, Any]) -> None:
        write_whole(self.path / RESULT, json.dumps(result, indent=2))

    def reopen(self) -> None:
        for name in (RESULT, SCORES):
            remove(self.path / name)

    @property
    def _extended(self) -> list[dict[str, int | None]]:
        """Each length that it was extended to."""
        return self._manifest.get("extended", [])

    def _continued(
        self, config: Config, dataset: Dataset, sources: Sources, manifest: dict[str, Any]
    ) -> "Run":
        is_longer = extends(self.config, config, dataset)
        longer = [length_of(config)] if is_longer else []
        faults = changes(fixed_settings(self.config) | dict(*longer), config)
        for key, source in sources.items():
            if self.digests.get(key, source.digest) != source.digest:
                faults.append(f"the source of {key} ({source.module}) has changed")
        if dataset.fingerprint != self.fingerprint:
            faults.append(f"{dataset.path} is not the dataset that it was trained on")
        if faults:
            raise UserError(
                f"Cannot resume {self.path}: {'; '.join(faults)}. A run can only be given more "
                "epochs or steps. Choose another --out, or pass --overwrite to start it again."
            )
        is_current = self._manifest["format_version"] == FORMAT_VERSION or self.result
        if is_current and (self.config, self.dataset_path) == (config, dataset.path):
            return self
        if is_longer:
            self.reopen()
        history = {
            "settings": fixed_settings(self.planned),
            "extended": self._extended + longer,
            "job": self._manifest.get("job"),
        }
        write_whole(self.path / MANIFEST, json.dumps(manifest | history, indent=2))
        write_whole(self.path / CONFIG, to_yaml(config))
        return Run(self.path)


def _stored_manifest(path: Path) -> dict[str, Any]:
    """Nothing of a damaged one, which may be overwritten."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(read_json(path / MANIFEST))
    return {}


def damaged(path: Path, cause: object) -> UserError:
    return UserError(f"{path} is damaged ({cause}). Copy the run again, or train it anew.")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise damaged(path, error) from error
