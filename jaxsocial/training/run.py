"""A run's directory: all that is needed to resume it or to predict with it."""

import dataclasses
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxsocial import settings
from jaxsocial.config import Config, load_config, to_yaml
from jaxsocial.data.layout import Layout
from jaxsocial.data.store import Dataset, read_tables, write_tables
from jaxsocial.errors import UserError, refuse_newer_format
from jaxsocial.metrics.ranked import Ranked
from jaxsocial.plugins.source import Sources, is_plugin
from jaxsocial.training import code

FORMAT_VERSION = 2
MANIFEST, CONFIG, RESULT = "jaxsocial_run.json", "config.yaml", "result.json"
METRICS, EVENTS, CHECKPOINTS = "metrics.jsonl", "tensorboard", "checkpoints"
KEPT, SCORES = f"{CHECKPOINTS}/kept.json", "scores.npz"
FREE_KEYS = {"data.placement", "train.kernels", "train.accumulate"}  # they leave results alone


def is_run(path: str | Path) -> bool:
    return (Path(path).expanduser() / MANIFEST).is_file()


class Run:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        if not is_run(self.path):
            fault = "is not a jaxsocial run" if self.path.exists() else "does not exist"
            raise UserError(f"{path} {fault}. Make a run with 'jaxsocial train'.")
        manifest = read_json(self.path / MANIFEST)
        try:
            if manifest["format_version"] <= FORMAT_VERSION:
                self.layout = Layout.from_json(manifest["layout"], read_tables(self.path))
                self.dataset_path = Path(manifest["dataset"])
                self.fingerprint: str = manifest["fingerprint"]
                self._code: code.Entries = manifest.get("sources", {})
                self.digests = {key: entry["digest"] for key, entry in self._code.items()}
        except (KeyError, TypeError) as error:
            raise damaged(self.path / MANIFEST, repr(error)) from error
        refuse_newer_format(path, manifest["format_version"], FORMAT_VERSION)
        if not (self.path / CONFIG).is_file():
            raise UserError(f"{self.path / CONFIG} is missing. Copy the whole run.")
        self.config = load_config(self.path / CONFIG)
        if edits := _changes(manifest.get("settings", {}), self.config):
            raise UserError(
                f"{self.path / CONFIG} was edited, and no longer describes the run: "
                f"{'; '.join(edits)}. Undo that, or train it again with --overwrite."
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
    ) -> "Run":
        """A new run, or the one at `path` if it is the same run, to be resumed."""
        path = Path(path).expanduser()
        sources = code.current_sources(config) if sources is None else sources
        code.vouch_for(sources)
        if is_run(path) and not overwrite and (path / KEPT).exists():
            run = cls(path)
            run._check_same(config, dataset, sources)
            if (run.config, run.dataset_path) == (config, dataset.path):
                return run
        elif is_run(path):
            for file in (KEPT, RESULT, METRICS, SCORES):
                (path / file).unlink(missing_ok=True)
            for folder in (path / CHECKPOINTS, path / EVENTS):
                if folder.exists():
                    shutil.rmtree(folder)
        elif path.exists() and (path.is_file() or any(path.iterdir())):
            raise UserError(f"{path} exists and is not a jaxsocial run. Choose another path.")
        path.mkdir(parents=True, exist_ok=True)
        manifest = {
            "format_version": FORMAT_VERSION,
            "dataset": str(dataset.path),
            "fingerprint": dataset.fingerprint,
            "layout": layout.to_json(),
            "settings": _fixed_settings(config),
            "sources": code.store(path, sources),
        }
        write_tables(path, layout.schema)
        write_whole(path / MANIFEST, json.dumps(manifest, indent=2))
        write_whole(path / CONFIG, to_yaml(config))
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
        np.savez(self.path / SCORES, **arrays)

    def finish(self, result: dict[str, Any]) -> None:
        write_whole(self.path / RESULT, json.dumps(result, indent=2))

    def _check_same(self, config: Config, dataset: Dataset, sources: Sources) -> None:
        changes = _changes(_fixed_settings(self.config), config)
        for key, source in sources.items():
            if self.digests.get(key, source.digest) != source.digest:
                changes.append(f"the source of {key} ({source.module}) has changed")
        if dataset.fingerprint != self.fingerprint:
            changes.append(f"{dataset.path} is not the dataset that it was trained on")
        if changes:
            raise UserError(
                f"Cannot resume {self.path}: {'; '.join(changes)}. Choose another --out, or pass "
                "--overwrite to start it again."
            )


def _fixed_settings(config: Config) -> dict[str, Any]:
    """Those that affect results, in JSON's types."""
    values = {key: value for key, _, value in settings.leaves(config) if key not in FREE_KEYS}
    return json.loads(json.dumps(values))


def _changes(old: dict[str, Any], config: Config) -> list[str]:
    new = _fixed_settings(config)
    return [
        f"{key} was {json.dumps(value)} and is now {json.dumps(new.get(key))}"
        for key, value in old.items()
        if new.get(key) != value
    ]


def damaged(path: Path, cause: object) -> UserError:
    return UserError(f"{path} is damaged ({cause}). Copy the run again, or train it anew.")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise damaged(path, error) from error


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old text or the new, and never a part."""
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    os.replace(partial, path)
