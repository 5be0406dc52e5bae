"""A sweep's directory: a manifest of its rows, and an ordinary run for each member."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from jaxsocial.errors import UserError, refuse_newer_format
from jaxsocial.training.run import RESULT, write_whole

FORMAT_VERSION = 1
MANIFEST, RUNS = "jaxsocial_sweep.json", "runs"


@dataclass(frozen=True)
class Repeat:
    run: str  # relative to the sweep, so that it can be moved
    seed: int
    fold: str | None


@dataclass(frozen=True)
class Row:
    settings: dict[str, Any]  # the variant's name, and a value of each axis
    overrides: dict[str, Any]  # what the variant sets
    repeats: list[Repeat]


@dataclass(frozen=True)
class Sweep:
    path: Path
    rows: list[Row]
    baseline: str | None
    best_by: str

    def describe(self) -> dict[str, Any]:
        runs = {repeat.run for row in self.rows for repeat in row.repeats}
        finished = sum((self.path / run / RESULT).exists() for run in runs)
        return {
            "path": str(self.path),
            "rows": len(self.rows),
            "runs": len(runs),
            "finished": finished,
        }

    def write(self) -> None:
        stored = {key: value for key, value in asdict(self).items() if key != "path"}
        self.path.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"format_version": FORMAT_VERSION, **stored}, indent=2)
        write_whole(self.path / MANIFEST, text)


def is_sweep(path: str | Path) -> bool:
    return (Path(path).expanduser() / MANIFEST).is_file()


def check_destination(path: Path) -> None:
    if path.exists() and not is_sweep(path) and (path.is_file() or os.listdir(path)):
        raise UserError(f"{path} exists and is not a jaxsocial sweep. Choose another path.")


def read_sweep(path: str | Path) -> Sweep:
    path = Path(path).expanduser()
    file = path / MANIFEST
    try:
        stored = json.loads(file.read_bytes())
        refuse_newer_format(path, stored["format_version"], FORMAT_VERSION)
        rows = [
            Row(row["settings"], row["overrides"], [Repeat(**r) for r in row["repeats"]])
            for row in stored["rows"]
        ]
        return Sweep(path, rows, stored["baseline"], stored["best_by"])
    except UserError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged ({error!r}). Run the sweep again.") from error
