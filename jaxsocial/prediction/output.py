"""Writes predictions as a JSON or CSV file."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from jaxsocial.errors import UserError
from jaxsocial.prediction.answers import Json
from jaxsocial.prediction.user_files import free_name, may_replace, replacing
from jaxsocial.runtime.paths import sync

CORNERS = ("x1", "y1", "x2", "y2")
COLUMNS = ("input", "level", "start", "end", "people", *CORNERS, "label", "score")


def check_out(out: Path, overwrite: bool) -> None:
    """Refuses an `out` that cannot be written, or whose content would be lost unasked."""
    if out.suffix.lower() not in (".json", ".csv") or out.is_dir():
        raise UserError(f"--out {out} must be a .json or .csv file.")
    if not (overwrite or _holds_nothing_to_lose(out)):
        raise UserError(
            f"{out} exists, and has been edited or was not written by predict. Choose another "
            "--out, or pass --overwrite."
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    needed = [out.resolve().parent, *([out] if out.exists() else [])]
    if not all(os.access(path, os.W_OK) for path in needed):
        raise UserError(f"--out {out} cannot be written. Choose another place.")


def write_out(out: Path, result: Json, overwrite: bool) -> None:
    """Replaces `out` whole. Without `overwrite`, it spares an edit made since `check_out`."""
    if out.suffix.lower() == ".json":
        text = json.dumps(result, ensure_ascii=False)
    else:
        from jaxsocial.text.escape import to_csv

        text = to_csv([dict.fromkeys(COLUMNS) | row for row in _rows(result)])
    target = out if overwrite or _holds_nothing_to_lose(out) else free_name(out)
    with replacing(target) as partial:
        partial.write_bytes(text.encode(errors="backslashreplace"))
        sync(partial)
    if target != out:
        raise UserError(f"{out} was edited while predict ran. The predictions are in {target}.")


def _holds_nothing_to_lose(out: Path) -> bool:
    is_empty = out.is_file() and not out.stat().st_size  # as mktemp leaves it
    return is_empty or may_replace(out)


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
        for group in groups:
            yield about | {"level": "group", "people": _ids(group), "label": name}


def _scored(about: Json, scored: Json) -> list[Json]:
    scores = scored.get("scores", {}).items()
    return [about | {"label": label, "score": round(s, 6)} for label, s in scores] or [about]


def _ids(people: list[int]) -> str:
    return " ".join(map(str, people))
