"""Formats predictions for the terminal, in a few lines each."""

import itertools

from jaxsocial.prediction.answers import Json
from jaxsocial.text.escape import one_line

MAX_LINES = 20  # of one kind


def ranked(scores: dict[str, float]) -> list[tuple[str, float]]:
    """Returns the labels with their scores, the best first."""
    return sorted(scores.items(), key=lambda item: -item[1])


def clock(seconds: float) -> str:
    """Returns a time as minutes and seconds, such as `1:05.0`."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def lines_of(prediction: Json) -> list[str]:
    """Returns the lines that the terminal shows for one prediction."""
    lines = _first([f"{score:.3f}  {label}" for label, score in ranked(prediction["scores"])])
    if timeline := prediction.get("timeline"):
        lines += _first(_stretches(timeline))
        if prediction.get("people") and prediction["scores"]:
            lines.append(f"From {_times([timeline[prediction['key_segment']]])}:")
    people = [person for person in prediction.get("people", ()) if "scores" in person]
    lines += _first([f"person {person['id']}: {_best(person)}" for person in people])
    pairs = prediction.get("pairs", ())
    lines += _first(["pair {}-{}: {}".format(*pair["people"], _best(pair)) for pair in pairs])
    if "nobody" in prediction:
        lines.append("Nobody is in view.")
    elif prediction.get("pairs") == []:
        lines.append("There is no pair of people.")
    for name, groups in prediction.get("groups", {}).items():
        listed = ", ".join("-".join(map(str, group)) for group in groups)
        lines += [f"groups {name}: {listed}"] if groups else []
    return [one_line(prediction["input"]), *(f"  {one_line(line)}" for line in lines)]


def _stretches(timeline: list[Json]) -> list[str]:
    """Returns a line for each stretch of segments that have the same best label."""
    stretches = itertools.groupby(timeline, _verdict)
    return [f"{_times(list(segments))}  {best}" for best, segments in stretches]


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
