"""A run's metrics, as JSON lines and as TensorBoard events."""

import json
import math
import time

from jaxsocial.training.run import EVENTS, METRICS, Run, write_whole


class Journal:
    def __init__(self, run: Run, step: int) -> None:
        """Keeps the lines up to `step`, where training takes up: later ones will come again."""
        from tensorboardX import SummaryWriter

        self._path = run.path / METRICS
        lines = (
            self._path.read_text(encoding="utf-8").splitlines(True) if self._path.exists() else []
        )
        kept = [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= step]
        write_whole(self._path, "".join(kept))
        self._events = SummaryWriter(str(run.path / EVENTS), purge_step=step + 1 if step else None)

    def write(self, step: int, split: str, metrics: dict[str, float]) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "split": split, **finite}) + "\n")
        for name, value in finite.items():
            self._events.add_scalar(f"{split}/{name}", value, step, time.time())

    def close(self) -> None:
        self._events.close()
