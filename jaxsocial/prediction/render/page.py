"""The page of `predict --render`. It needs no network and runs no script."""

from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import numpy as np

from jaxsocial.data.records import Level
from jaxsocial.prediction.answers import Json, prefixes
from jaxsocial.prediction.model import BoundModel
from jaxsocial.prediction.render.cards import Card
from jaxsocial.prediction.render.marks import color_of
from jaxsocial.prediction.text import clock, ranked
from jaxsocial.prediction.user_files import free_name, replacing
from jaxsocial.text.templates import page_templates

MAX_DETAILED, MAX_LABELS, MAX_ROWS, MAX_COLUMNS = 200, 8, 500, 300
_LEVELS: tuple[Level, ...] = ("clip", "pair", "person")
_ANSWERS = {"input", "scores", "people", "pairs", "groups", "timeline", "key_segment", "nobody"}


class Page:
    """An HTML page with a row for each input, and a section for each of the first."""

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
        """Adds an input. `cards` is called only if the input gets a section."""
        schema, media = self._model.spec.schema, {file.suffix: file.name for file in files}
        level = next(level for level in _LEVELS if schema.groups(level))
        scores = self._by_group(prediction["scores"], level)
        is_detailed = len(self._sections) < MAX_DETAILED
        if is_detailed:
            link = f"#input{len(self._sections)}"
        else:
            link = quote(files[0].name) if files else ""
        best = [ranking[0] for ranking in scores.values() if ranking]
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
                max_labels=MAX_LABELS,
                max_rows=MAX_ROWS,
            )
            self._sections.append(section)

    def write(self, failures: list[dict[str, str]]) -> Path:
        """Writes index.html, or index-2.html if the user has made or edited that file."""
        file = free_name(self._folder / "index.html")
        text = self._templates.get_template("index.html").render(
            run=self._model.path.name if self._model.path else "a model",
            model=self._model.config.model.name,
            rows=self._rows,
            sections=self._sections,
            failures=failures,
        )
        with replacing(file) as partial:
            partial.write_bytes(text.encode(errors="backslashreplace"))
        return file

    def _by_group(
        self, scores: dict[str, float], level: Level
    ) -> dict[str, list[tuple[str, float]]]:
        """Returns each label group's labels and scores, the best first."""
        return {
            name: [(k.removeprefix(prefix), v) for k, v in ranked(scores) if k.startswith(prefix)]
            for name, prefix in prefixes(self._model.spec.schema, level).items()
        }


def _timeline(segments: list[Json]) -> Json | None:
    """Returns a row of bars for each of the labels that peak highest. Segments may share a bar."""
    if not any(segment["scores"] for segment in segments):
        return None
    peaks: dict[str, float] = {}
    for segment in segments:
        for label, score in segment["scores"].items():
            peaks[label] = max(score, peaks.get(label, 0))
    labels, end = [label for label, _ in ranked(peaks)[:MAX_LABELS]], segments[-1]["end"] or 1
    scores = np.array([[s["scores"].get(label, 0) for label in labels] for s in segments])
    starts, ends = np.array([(segment["start"], segment["end"]) for segment in segments]).T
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
            "nobody": all("nobody" in segments[index] for index in part),
        }
        for part in np.array_split(np.arange(len(segments)), min(len(segments), MAX_COLUMNS))
    ]
    return {"labels": labels, "columns": columns, "ticks": np.linspace(0, end, 5).tolist()}
