"""Finds and reads columns of times, in the unit that their names state."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from jaxtyping import Float64

from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip, frame_times
from jaxsocial.sources.tables.cells import is_missing
from jaxsocial.sources.tables.columns import ColumnFinder, words
from jaxsocial.sources.tables.table import column_key

Seconds = Float64[np.ndarray, " rows"]  # NaN where a cell is empty

_TIME = re.compile(
    r"(?:0 days )?"  # as pandas writes a duration
    r"(?:(?:([0-9]+):)?([0-9]+):(?=[0-5][0-9](?![0-9])))?"  # hours and minutes
    r"((?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]{1,2})?)(?: ?(s|sec))?"
)
_CLOCK = re.compile(r"[0-9]+:[0-5][0-9]")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
# Seconds per unit. Seconds come first, because ELAN calls them `ss.msec`.
_UNITS = {
    "s|ss|secs?|seconds?": 1.0,
    "ms|msecs?|millis|milliseconds?": 1e-3,
    "us|microseconds?": 1e-6,
    "mins?|minutes?": 60.0,
}
_FILLERS = "|".join([*_UNITS, "time|timestamp|t|in|at|h|hh|mm|clip|segment|event|action"])
_EDGES = {"start": "start|begin|onset|tmin", "end": "end|stop|finish|tmax"}
_EDGE_LIKE = {
    "start": re.compile(r"start|\bbeg|onset|\bfirst\b|^(from|in|inpoint|st|t0|t1)\b"),
    "end": re.compile(r"(\b|time|frame)end|stop|offset|\blast\b|^(to|until|out|outpoint|et|t2)\b"),
}
_TIME_LIKE = re.compile(
    r"time|^t$|\b(s|secs?|seconds?|ms|msec|millis|pts|interval|range|span|segment)\b"
)
_FRAME_LIKE = re.compile(r"frame|\b(frm|fr|fid)\b|^f$")
# These describe a whole video, or the annotator's work.
_NO_MOMENT = re.compile(
    r"\b(fps|rate|count|total|width|height|size|duration|length|lead|id)\b"
    r"|\b(n|nb|num|number of) ?frames|^frames$|^frame ?(rate|count)"
)


def looks_like_time(finder: ColumnFinder, column: int) -> bool:
    """Tells whether a column may hold a moment in a video, as a time or as a frame."""
    name, values = words(finder.table.header[column]), finder.values(column)
    if not _holds_numbers(values) or _NO_MOMENT.search(name.replace("frame id", "frame")):
        return False
    is_clock = all(_CLOCK.match(value) for value in values)
    return is_clock or bool(_TIME_LIKE.search(name) or _FRAME_LIKE.search(name))


def counts_frames(name: str) -> bool:
    """Tells whether a column's name speaks of frames, and not of a time."""
    return bool(_FRAME_LIKE.search(words(name))) and "time" not in words(name) and not _unit(name)


def find_time(finder: ColumnFinder, field: str, pattern: str) -> None:
    """Assigns the column whose name is `pattern` with nothing but a unit and fillers around it."""
    if not finder.is_open(field):
        return
    whole = re.compile(rf"(?:{_FILLERS}){{0,3}}(?:{pattern})(?:{_FILLERS}){{0,5}}")
    header = finder.table.header
    columns = finder.named([field]) or [
        column for column in finder.free() if whole.fullmatch(column_key(header[column]))
    ]
    # ELAN gives each time in several notations.
    times = [read_seconds(finder, field, column) for column in columns if len(columns) > 1]
    if not all(np.allclose(other, times[0], rtol=0, atol=1e-3, equal_nan=True) for other in times):
        raise finder.which(field, columns)
    if columns:
        finder.assign(field, columns[0])
        finder.take(columns)


def find_span(finder: ColumnFinder) -> None:
    """Assigns `start`, and `end` or `duration`, and asks about other columns that may be them."""
    has_onset = any("onset" in name for name in finder.free().values())
    find_time(finder, "start", _EDGES["start"])
    find_time(finder, "end", _EDGES["end"] + ("|offset" if has_onset else ""))
    if "start" in finder.assigned and finder.is_open("end"):
        find_time(finder, "duration", "duration|dur")

    def ask(field: str, pattern: re.Pattern[str]) -> None:
        def resembles(column: int, name: str) -> bool:
            return bool(pattern.search(name)) and _holds_numbers(finder.values(column))

        finder.ask(
            field,
            lambda column, name: resembles(column, name) and counts_frames(name),
            f"clips' {'first' if field == 'start' else 'last'} frame, counted from 0",
        )
        finder.ask(field, resembles, f"clips' {field} in seconds")

    def is_time(column: int, name: str) -> bool:
        is_edge = any(pattern.search(name) for pattern in _EDGE_LIKE.values())
        return not is_edge and looks_like_time(finder, column)

    ask("start", _EDGE_LIKE["start"])
    finder.ask("start", is_time, "clips' start")
    if "duration" not in finder.assigned:
        ask("end", _EDGE_LIKE["end"])
        if "start" in finder.assigned and finder.is_open("end"):
            finder.ask("end", is_time, "clips' end")
            finder.ask("duration", lambda _, name: re.search("dur|length", name), "clips' duration")
    elif "end" in finder.assigned:
        raise UserError(
            f"{finder.section}.duration has no effect beside the column of ends. Leave it out, or "
            f"add {finder.key('end', 'none')}."
        )


def read_spans(finder: ColumnFinder, videos: Sequence[Path]) -> tuple[Seconds, Seconds]:
    """Returns the start and the end of each row's clip."""
    table, assigned = finder.table, finder.assigned
    table.check_decimal_marks(
        [assigned[key] for key in ("start", "end", "duration") if key in assigned]
    )

    def read(field: str) -> Seconds:
        if field not in assigned:
            return np.full(len(videos), np.nan)
        if counts_frames(table.header[assigned[field]]):
            return _seconds_of_frames(finder, field, videos)
        return read_seconds(finder, field, assigned[field])

    start = read("start")
    end = np.nan_to_num(start) + read("duration") if "duration" in assigned else read("end")
    if (empty := end <= np.nan_to_num(start)).any():
        row = empty.argmax()
        raise UserError(f"{table.where(row)}: The end ({end[row]:g} s) must come after the start.")
    return start, end.round(9)


def read_seconds(finder: ColumnFinder, field: str, column: int) -> Seconds:
    """Reads plain numbers in the unit of the column's name, and `m:ss` or `h:mm:ss`."""
    table = finder.table
    cells, unit = table.texts(column), _unit(table.header[column]) or 1.0
    seconds = {}
    for cell in dict.fromkeys(cells):
        if is_missing(cell) and cell != "?":  # an unknown start is not the video's
            seconds[cell] = np.nan
        elif len(cell) <= 40 and (match := _TIME.fullmatch(cell)):
            hours, minutes, rest = (float(n.replace(",", ".")) for n in match.groups("0")[:3])
            is_plain = not (match[2] or match[4])
            seconds[cell] = rest * unit if is_plain else 3600 * hours + 60 * minutes + rest
        else:
            ignore = f" To ignore the column, add {finder.key(field, 'none')}."
            raise UserError(
                f"{table.where(cells.index(cell))}: The {field} '{cell[:40]}' must be seconds "
                f"(75.5) or h:mm:ss (0:01:15.5).{ignore if finder.section else ''}"
            )
    return np.array([seconds[cell] for cell in cells]).round(9)


def _seconds_of_frames(finder: ColumnFinder, field: str, videos: Sequence[Path]) -> Seconds:
    table, column = finder.table, finder.assigned[field]
    if field == "duration":
        raise UserError(f"{table.path}: Give '{table.header[column]}' in seconds, not frames.")
    frames = table.numbers(column, empty=np.nan, whole=True)
    times_of = cache(lambda video: frame_times(Clip(video))[1])
    seconds = np.full(len(frames), np.nan)
    for row in np.flatnonzero(~np.isnan(frames)).tolist():
        times, frame = times_of(videos[row]), int(frames[row])
        if frame < 0 or (field == "start" and frame >= len(times)):
            raise UserError(f"{table.where(row)}: {videos[row]} has no frame {frame}.")
        frame += field == "end"  # a clip ends where the frame after its last begins
        if frame < len(times):
            seconds[row] = times[frame]
    return seconds


def _unit(name: str) -> float | None:
    edges = "|".join(_EDGES.values())
    for pattern, seconds in _UNITS.items():
        if re.search(rf"(\b|time|stamp|set|duration|{edges})({pattern})\b", words(name)):
            return seconds
    return None


def _holds_numbers(values: set[str]) -> bool:
    """Tells whether most values begin with a number that is not a date's."""
    numbers = sum(bool(re.match(r"\W*[0-9]", v)) and not _DATE.match(v) for v in values)
    return 2 * numbers > len(values)
