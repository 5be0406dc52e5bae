"""A run's directory: all that is needed to resume it or to predict with it."""

import dataclasses
import json
import os
import shutil
from pathlib import Path
from typing import Any

from jaxsocial import settings
from jaxsocial.config import Config, load_config, to_yaml
from jaxsocial.data.layout import Layout
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError

FORMAT_VERSION = 1
MANIFEST, CONFIG, RESULT = "jaxsocial_run.json", "config.yaml", "result.json"
METRICS, EVENTS, CHECKPOINTS = "metrics.jsonl", "tensorboard", "checkpoints"
FREE_KEYS = {"data.placement", "train.kernels"}  # they leave results alone


def is_run(path: str | Path) -> bool:
    return (Path(path) / MANIFEST).is_file()


class Run:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).resolve()
        if not is_run(self.path):
            fault = "is not a jaxsocial run" if self.path.exists() else "does not exist"
            raise UserError(f"{path} {fault}. Make a run with 'jaxsocial train'.")
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            if manifest["format_version"] <= FORMAT_VERSION:
                self.layout = Layout.from_json(manifest["layout"])
                self.dataset_path = Path(manifest["dataset"])
                self.fingerprint: str = manifest["fingerprint"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.path / MANIFEST} is damaged ({error!r}).") from error
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {manifest['format_version']}, and this jaxsocial "
                f"reads up to version {FORMAT_VERSION}. Upgrade jaxsocial."
            )
        self.config = load_config(self.path / CONFIG)

    @classmethod
    def begin(
        cls, path: str | Path, config: Config, dataset: Dataset, layout: Layout, overwrite: bool
    ) -> "Run":
        """A new run, or the one at `path` if it is the same run, to be resumed."""
        path = Path(path)
        if is_run(path) and not overwrite:
            run = cls(path)
            if run.has_trained:
                run._check_same(config, dataset)
                run.config = config
                return run
        if is_run(path):
            (path / RESULT).unlink(missing_ok=True)
            (path / METRICS).unlink(missing_ok=True)
            for folder in (path / CHECKPOINTS, path / EVENTS):
                if folder.exists():
                    shutil.rmtree(folder)
        elif path.exists() and (path.is_file() or any(path.iterdir())):
            raise UserError(f"{path} exists and is not a jaxsocial run. Choose another path.")
        path.mkdir(parents=True, exist_ok=True)
        (path / CONFIG).write_text(to_yaml(config), encoding="utf-8")
        manifest = {"format_version": FORMAT_VERSION, "layout": layout.to_json()}
        origin = {"dataset": str(dataset.path), "fingerprint": dataset.fingerprint}
        write_whole(path / MANIFEST, json.dumps(manifest | origin, indent=2))
        return cls(path)

    @property
    def has_trained(self) -> bool:
        """Whether there is a checkpoint to lose."""
        return any(step.name.isdigit() for step in (self.path / CHECKPOINTS).glob("*"))

    @property
    def result(self) -> dict[str, Any] | None:
        """What `train` returned, once the run is finished."""
        file = self.path / RESULT
        return json.loads(file.read_bytes()) if file.exists() else None

    def describe(self) -> dict[str, Any]:
        layout = self.layout
        return {
            "path": str(self.path),
            "dataset": str(self.dataset_path),
            "labels": {name: list(group.names) for name, group in layout.schema.labels.items()},
            **{"frames": layout.frames, "people": layout.people, "objects": layout.objects},
            "extraction": layout.schema.extraction,
            "finished": self.result is not None,
            **(self.result or {}),
            "config": dataclasses.asdict(self.config),
        }

    def finish(self, result: dict[str, Any]) -> None:
        write_whole(self.path / RESULT, json.dumps(result, indent=2))

    def _check_same(self, config: Config, dataset: Dataset) -> None:
        old, new = ({key: v for key, _, v in settings.leaves(c)} for c in (self.config, config))
        changes = [
            f"{key} was {old.get(key)} and is now {value}"
            for key, value in new.items()
            if old.get(key) != value and key not in FREE_KEYS
        ]
        if dataset.fingerprint != self.fingerprint:
            changes.append(f"{dataset.path} is not the dataset that it was trained on")
        if changes:
            raise UserError(
                f"Cannot resume {self.path}: {'; '.join(changes)}. Choose another --out, or pass "
                "--overwrite to start it again."
            )


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old text or the new, and never a part."""
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    os.replace(partial, path)
