"""The page of `predict --render`. It needs no network and runs no script."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from jaxsocial.data.records import Level
from jaxsocial.prediction.answers import prefixes
from jaxsocial.prediction.model import BoundModel
from jaxsocial.prediction.outputs import free_name, replacing
from jaxsocial.prediction.render.cards import Card
from jaxsocial.prediction.render.marks import color_of
from jaxsocial.prediction.text import clock, ranked
from jaxsocial.text.templates import page_templates

Json = dict[str, Any]
MAX_DETAILED, MAX_LABELS, MAX_ROWS, MAX_COLUMNS = 200, 8, 500, 300
_LEVELS: tuple[Level, ...] = ("clip", "pair", "person")
_ANSWERS = {"input", "scores", "people", "pairs", "groups", "timeline", "key_segment", "nobody"}


class Page:
    def __init__(self, folder: Path, model: BoundModel) -> None:
        self._folder, self._model = folder, model
        self._rows: list[Json] = []
        self._sections: list[str] = []
        self._templates = page_templates("jaxsocial.prediction.render")
        self._templates.filters |= {
            "address": quote,
            "clock": clock,
            "color": color_of,
            "by_group": self._by_group,
            "percent": lambda fraction: f"{100 * fraction:.2f}%",
            "points": lambda points: " ".join(f"{100 * x:.2f},{100 * y:.2f}" for x, y in points),
        }

    def add(self, prediction: Json, files: list[Path], cards: Callable[[], list[Card]]) -> None:
        """Only the first inputs get a section. All get a row, which links to their files."""
        schema, media = self._model.spec.schema, {file.suffix: file.name for file in files}
        level = next(level for level in _LEVELS if schema.groups(level))
        scores = self._by_group(prediction["scores"], level)
        is_detailed = len(self._sections) < MAX_DETAILED
        link = (
            f"#input{len(self._sections)}" if is_detailed else quote(files[0].name) if files else ""
        )
        best = [own[0] for own in scores.values() if own]
        self._rows.append({"input": prediction["input"], "link": link, "best": best})
        if is_detailed:
            section = self._templates.get_template("input.html").render(
                number=len(self._sections),
                prediction=prediction,
                level=level,
                scores=scores,
                facts={k: v for k, v in prediction.items() if k not in _ANSWERS and v},
                video=media.get(".mp4"),
                picture=media.get(".jpg"),
                cards=cards(),
                timeline=_timeline(prediction.get("timeline", [])),
                most_labels=MAX_LABELS,
                most_rows=MAX_ROWS,
            )
            self._sections.append(section)

    def write(self, failures: list[dict[str, str]]) -> Path:
        """Writes index.html, or index-2.html if the user has made or edited that file."""
        file = free_name(self._folder / "index.html")
        text = self._templates.get_template("index.html").render(
            run=self._model.path.name if self._model.path else "no run",
            model=self._model.config.model.name,
            rows=self._rows,
            sections=self._sections,
            failures=failures,
        )
        with replacing(file) as partial:
            partial.write_bytes(text.encode(errors="backslashreplace"))
        return file

    def _by_group(self, scores: dict[str, float], level: Level) -> dict[str, list[Any]]:
        """Each label group's labels and scores, the best first."""
        return {
            name: [(k.removeprefix(prefix), v) for k, v in ranked(scores) if k.startswith(prefix)]
            for name, prefix in prefixes(self._model.spec.schema, level).items()
        }


def _timeline(segments: list[Json]) -> Json | None:
    """A row of bars for each of the labels that peak highest. Many segments share a bar."""
    if not any(own["scores"] for own in segments):
        return None
    peaks: dict[str, float] = {}
    for label, score in (item for own in segments for item in own["scores"].items()):
        peaks[label] = max(score, peaks.get(label, 0))
    labels, end = [label for label, _ in ranked(peaks)[:MAX_LABELS]], segments[-1]["end"] or 1
    scores = np.array([[own["scores"].get(label, 0) for label in labels] for own in segments])
    starts, ends = np.array([(own["start"], own["end"]) for own in segments]).T
    # Where segments overlap, each is drawn over the part that is nearest to it.
    between = (ends[:-1] + starts[1:]) / 2
    lefts = np.maximum(starts, np.append(0, between))
    rights = np.minimum(ends, np.append(between, end))
    columns = [
        {
            "start": starts[part[0]],
            "end": ends[part[-1]],
            "left": lefts[part[0]] / end,
            "width": (rights[part[-1]] - lefts[part[0]]) / end,
            "scores": scores[part].max(0).tolist(),
            "nobody": all("nobody" in segments[place] for place in part),
        }
        for part in np.array_split(np.arange(len(segments)), min(len(segments), MAX_COLUMNS))
    ]
    return {"labels": labels, "columns": columns, "ticks": np.linspace(0, end, 5).tolist()}
