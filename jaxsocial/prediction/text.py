"""Predictions in a few lines each, for the terminal."""

import itertools
from typing import Any

from jaxsocial.text.escape import one_line

Json = dict[str, Any]
MAX_LINES = 20  # of one kind


def ranked(scores: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(scores.items(), key=lambda item: -item[1])


def clock(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def lines_of(prediction: Json) -> list[str]:
    lines = _first([f"{score:.3f}  {label}" for label, score in ranked(prediction["scores"])])
    if timeline := prediction.get("timeline"):
        lines += _first(_stretches(timeline))
        if prediction.get("people") and prediction["scores"]:
            lines.append(f"From {_times([timeline[prediction['key_segment']]])}:")
    people = [own for own in prediction.get("people", ()) if "scores" in own]
    lines += _first([f"person {own['id']}: {_best(own)}" for own in people])
    pairs = prediction.get("pairs", ())
    lines += _first(["pair {}-{}: {}".format(*own["people"], _best(own)) for own in pairs])
    if "nobody" in prediction:
        lines.append("Nobody is in view.")
    elif prediction.get("pairs") == []:
        lines.append("There is no pair of people.")
    for name, groups in prediction.get("groups", {}).items():
        listed = ", ".join("-".join(map(str, group)) for group in groups)
        lines += [f"groups {name}: {listed}"] if groups else []
    return [one_line(prediction["input"]), *(f"  {one_line(line)}" for line in lines)]


def _stretches(timeline: list[Json]) -> list[str]:
    """Segments in a row that have the same best label share a line."""
    return [f"{_times([*own])}  {best}" for best, own in itertools.groupby(timeline, _verdict)]


def _verdict(segment: Json) -> str:
    if "nobody" in segment:
        return "(nobody in view)"
    return ranked(segment["scores"])[0][0] if segment["scores"] else "(no pair)"


def _times(segments: list[Json]) -> str:
    return f"{clock(segments[0]['start'])} to {clock(segments[-1]['end'])}"


def _best(scored: Json) -> str:
    return "{} {:.3f}".format(*ranked(scored["scores"])[0])


def _first(lines: list[str]) -> list[str]:
    more = len(lines) - MAX_LINES
    return lines[:MAX_LINES] + ([f"... and {more} more, which --json gives"] if more > 0 else [])
