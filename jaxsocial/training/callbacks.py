"""What training tells the functions that are passed to `train` and `sweep` as `callbacks`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxsocial.config.schema import Config


class Event(NamedTuple):
    """A logged loss, a validation or the result of a run.

    Attributes:
        run: the run's directory.
        config: the run's config.
        step: how many steps the run has taken.
        split: "train" for a loss, and else "validation" or "test". It is None for the result of a
            run that diverged or held out no clips.
        metrics: by name. One that is undefined on the split is None.
        final: whether this is the result, which is the run's last event.
    """

    run: Path
    config: Config
    step: int
    split: str | None
    metrics: Mapping[str, float | None]
    final: bool = False


Callback = Callable[[Event], object]


def notify(callbacks: Sequence[Callback], events: Iterable[Event]) -> None:
    """Calls each callback with each event, in order."""
    for event in events:
        for callback in callbacks:
            callback(event)
