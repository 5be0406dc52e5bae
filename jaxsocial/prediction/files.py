"""Predictions as a JSON or CSV file."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxsocial.errors import UserError

Json = dict[str, Any]
CORNERS = ("x1", "y1", "x2", "y2")
COLUMNS = ("input", "level", "start", "end", "people", *CORNERS, "label", "score")
_OPENINGS = {".json": '{"predictions": ', ".csv": "\ufeff" + ",".join(COLUMNS)}


def check_out(out: Path, overwrite: bool) -> None:
    """Earlier predictions may be replaced, and any other file only on request."""
    if out.suffix.lower() not in _OPENINGS or out.is_dir():
        raise UserError(f"--out {out} must be a .json or .csv file.")
    if out.exists() and not overwrite:
        opening = _OPENINGS[out.suffix.lower()].encode()
        with out.open("rb") as stream:
            if stream.read(len(opening)) not in (opening, b""):
                raise UserError(
                    f"{out} exists and holds no predictions. Choose another --out, or pass "
                    "--overwrite."
                )
    out.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(out if out.exists() else out.parent, os.W_OK):
        raise UserError(f"--out {out} cannot be written. Choose another place.")


def write_out(out: Path, result: Json) -> None:
    if out.suffix.lower() == ".json":
        text = json.dumps(result, ensure_ascii=False)
    else:
        from jaxsocial.reports.formats import to_csv

        text = to_csv([dict.fromkeys(COLUMNS) | row for row in _rows(result)])
    out.write_bytes(text.encode(errors="backslashreplace"))


def _rows(result: Json) -> Iterator[Json]:
    for prediction in result["predictions"]:
        about = {"input": prediction["input"]}
        yield from _scored(about | {"level": "clip"}, prediction)
        if "timeline" not in prediction:
            yield from _parts(about, prediction)
        for segment in prediction.get("timeline", ()):
            when = about | {"start": segment["start"], "end": segment["end"]}
            yield from _scored(when | {"level": "segment"}, segment)
            yield from _parts(when, segment)
    for failure in result.get("failures", ()):
        yield {"input": failure["input"], "level": "failure", "label": failure["error"]}


def _parts(about: Json, answer: Json) -> Iterator[Json]:
    for person in answer.get("people", ()):
        box = dict(zip(CORNERS, person["box"], strict=True))
        yield from _scored(about | {"level": "person", "people": person["id"]} | box, person)
    for pair in answer.get("pairs", ()):
        yield from _scored(about | {"level": "pair", "people": _ids(pair["people"])}, pair)
    for name, groups in answer.get("groups", {}).items():
        yield from (
            about | {"level": "group", "people": _ids(own), "label": name} for own in groups
        )


def _scored(about: Json, scored: Json) -> list[Json]:
    scores = scored.get("scores", {}).items()
    return [about | {"label": label, "score": round(s, 6)} for label, s in scores] or [about]


def _ids(people: list[int]) -> str:
    return " ".join(map(str, people))
