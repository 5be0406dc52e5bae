"""A run's metrics, as JSON lines and as TensorBoard events."""

import json
import math
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxsocial.runs.run import EVENT_FILES, EVENTS, METRICS, Run, damaged
from jaxsocial.runtime import paths


class MetricWriter:
    """Appends to a run's metrics.jsonl and TensorBoard events."""

    def __init__(self, run: Run, step: int) -> None:
        """Keeps the lines up to `step`, where training resumes. Later ones will come again."""
        # Not its SummaryWriter, which starts two threads for each run of a grid.
        from tensorboardX.event_file_writer import EventsWriter

        entries = read_entries(run.path / METRICS, step)
        for stale in paths.children(run.path / EVENTS):
            if stale.name.startswith(EVENT_FILES):
                stale.unlink()
        # Nothing can be appended in a bucket, which gets a copy at each checkpoint instead.
        self._run = run.path
        self._scratch = tempfile.TemporaryDirectory() if paths.is_bucket(run.path) else None
        folder = Path(self._scratch.name) if self._scratch else run.path
        self._lines = folder / METRICS
        paths.write_whole(self._lines, "".join(map(_line, entries)))
        (folder / EVENTS).mkdir(exist_ok=True)
        self._events = EventsWriter(str(folder / EVENTS / "events"))
        for entry in entries:
            self._add_events(**entry)
        self._events.flush()

    def write(self, step: int, split: str, metrics: Mapping[str, float | None]) -> None:
        """Appends a line, with null for an undefined metric and without any that overflowed."""
        kept = {name: v for name, v in metrics.items() if v is None or math.isfinite(v)}
        entry: dict[str, Any] = {"step": step, "split": split, **kept}
        with self._lines.open("a", encoding="utf-8") as lines:
            lines.write(_line(entry))
        self._add_events(**entry)
        self._events.flush()

    def secure(self) -> None:
        """Returns once the lines so far would outlast this machine."""
        if self._scratch:
            paths.copy_files(self._lines.parent, self._run)
        else:
            paths.sync(self._lines)

    def close(self) -> None:
        """Closes the files, and copies them if the run is in a bucket."""
        self._events.close()
        if self._scratch:
            with self._scratch:
                self.secure()

    def _add_events(self, step: int, split: str, **metrics: float | None) -> None:
        from tensorboardX.proto.event_pb2 import Event

        values = [
            {"tag": f"{split}/{name}", "simple_value": v}
            for name, v in metrics.items()
            if v is not None
        ]
        self._events.write_event(Event(wall_time=time.time(), step=step, summary={"value": values}))


def read_entries(file: Path, step: float = math.inf) -> list[dict[str, Any]]:
    """Returns the lines of a run's metrics.jsonl up to `step`."""
    content = file.read_bytes() if file.exists() else b""
    # A kill cuts the last line off, and a loss of power may leave zeros in place of the last few.
    whole = filter(bytes.strip, content.partition(b"\0")[0].split(b"\n")[:-1])
    try:
        return [entry for entry in map(json.loads, whole) if entry["step"] <= step]
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(file, repr(error)) from error


def _line(entry: dict[str, Any]) -> str:
    return json.dumps(entry) + "\n"
