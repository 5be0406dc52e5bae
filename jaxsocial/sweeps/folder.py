"""A sweep's directory: a manifest of its rows, and an ordinary run for each member."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from jaxsocial.errors import UserError, refuse_newer_format
from jaxsocial.runs.run import RESULT, SWEEP_MANIFEST
from jaxsocial.runtime.paths import is_vacant, to_path, write_whole

FORMAT_VERSION = 1
MANIFEST, RUNS = SWEEP_MANIFEST, "runs"


@dataclass(frozen=True)
class Repeat:
    """One run of a row, with its seed and fold."""

    run: str  # relative to the sweep, so that it can be moved
    seed: int
    fold: str | None


@dataclass(frozen=True)
class Row:
    """One line of the table: a setting of the grid, and its runs."""

    settings: dict[str, Any]  # the variant's name, and a value of each axis
    overrides: dict[str, Any]  # what the variant sets
    repeats: list[Repeat]


@dataclass(frozen=True)
class Sweep:
    """The manifest of a sweep: the rows of the grid that it last ran."""

    path: Path
    rows: list[Row]
    baseline: str | None
    best_by: str

    def describe(self) -> dict[str, Any]:
        """Returns what `jaxsocial inspect` prints."""
        runs = {repeat.run for row in self.rows for repeat in row.repeats}
        finished = sum((self.path / run / RESULT).exists() for run in runs)
        return {
            "path": str(self.path),
            "rows": len(self.rows),
            "runs": len(runs),
            "finished": finished,
        }

    def write(self) -> None:
        """Writes the manifest, and creates the directory if need be."""
        rows = [asdict(row) for row in self.rows]
        stored = {"rows": rows, "baseline": self.baseline, "best_by": self.best_by}
        self.path.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"format_version": FORMAT_VERSION, **stored}, indent=2)
        write_whole(self.path / MANIFEST, text)


def is_sweep(path: str | Path) -> bool:
    """Returns whether `path` is a sweep's directory."""
    return (to_path(path) / MANIFEST).is_file()


def check_destination(path: Path) -> None:
    """Refuses a path that holds something else, or a sweep of a newer format."""
    if is_sweep(path):
        version = 0
        with suppress(ValueError, KeyError, TypeError):  # a damaged manifest is written again
            version = int(json.loads((path / MANIFEST).read_bytes())["format_version"])
        refuse_newer_format(path, version, FORMAT_VERSION)
    elif not is_vacant(path, MANIFEST):
        raise UserError(f"{path} exists and is not a jaxsocial sweep. Choose another path.")


def read_sweep(path: str | Path) -> Sweep:
    """Returns the manifest of the sweep at `path`."""
    path = to_path(path)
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
