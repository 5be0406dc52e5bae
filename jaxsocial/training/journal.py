"""A run's metrics, as JSON lines and as TensorBoard events."""

import json
import math
from typing import Any

import numpy as np

from jaxsocial.training import events
from jaxsocial.training.run import EVENTS, METRICS, Run, damaged, write_whole

_LARGEST = float(np.finfo(np.float32).max)


class Journal:
    def __init__(self, run: Run, step: int) -> None:
        """Keeps the lines up to `step`, where training takes up: later ones will come again."""
        self._lines, self._events = run.path / METRICS, run.path / EVENTS / events.FILE_NAME
        text = self._lines.read_text(encoding="utf-8") if self._lines.exists() else ""
        # What follows the last line's end was cut off by a kill.
        whole = filter(str.strip, text.split("\n")[:-1])
        try:
            entries = [entry for entry in map(json.loads, whole) if entry["step"] <= step]
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(self._lines, repr(error)) from error
        write_whole(self._lines, "".join(map(_line, entries)))
        self._events.parent.mkdir(exist_ok=True)
        self._events.write_bytes(events.first_record() + b"".join(map(_event, entries)))

    def write(self, step: int, split: str, metrics: dict[str, float]) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        entry = {"step": step, "split": split, **finite}
        with self._lines.open("a", encoding="utf-8") as lines, self._events.open("ab") as file:
            lines.write(_line(entry))
            file.write(_event(entry))


def _line(entry: dict[str, Any]) -> str:
    return json.dumps(entry) + "\n"


def _event(entry: dict[str, Any]) -> bytes:
    names = [name for name in entry if name not in ("step", "split")]
    scalars = {f"{entry['split']}/{name}": min(entry[name], _LARGEST) for name in names}
    return events.scalar_record(entry["step"], scalars)
