"""A run's metrics, as JSON lines and as TensorBoard events."""

import json
import math
import time
from typing import Any

from jaxsocial.training.run import EVENTS, METRICS, Run, damaged, write_whole


class Journal:
    def __init__(self, run: Run, step: int) -> None:
        """Keeps the lines up to `step`, where training takes up: later ones will come again."""
        # Not its SummaryWriter, which starts two threads for each run of a grid.
        from tensorboardX.event_file_writer import EventsWriter

        self._lines = run.path / METRICS
        text = self._lines.read_text(encoding="utf-8") if self._lines.exists() else ""
        # What follows the last line's end was cut off by a kill.
        whole = filter(str.strip, text.split("\n")[:-1])
        try:
            entries = [entry for entry in map(json.loads, whole) if entry["step"] <= step]
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(self._lines, repr(error)) from error
        write_whole(self._lines, "".join(map(_line, entries)))
        for stale in (run.path / EVENTS).glob("events.out.tfevents.*"):
            stale.unlink()
        (run.path / EVENTS).mkdir(exist_ok=True)
        self._events = EventsWriter(str(run.path / EVENTS / "events"))
        for entry in entries:
            self._add_events(**entry)

    def write(self, step: int, split: str, metrics: dict[str, float]) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        entry: dict[str, Any] = {"step": step, "split": split, **finite}
        with self._lines.open("a", encoding="utf-8") as lines:
            lines.write(_line(entry))
        self._add_events(**entry)

    def close(self) -> None:
        self._events.close()

    def _add_events(self, step: int, split: str, **metrics: float) -> None:
        from tensorboardX.proto.event_pb2 import Event

        values = [{"tag": f"{split}/{name}", "simple_value": v} for name, v in metrics.items()]
        self._events.write_event(Event(wall_time=time.time(), step=step, summary={"value": values}))
        self._events.flush()


def _line(entry: dict[str, Any]) -> str:
    return json.dumps(entry) + "\n"
