"""Names the rows of a sweep, and finds the row that each one is compared with."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jaxsocial.errors import UserError, unknown
from jaxsocial.sweeps.spec import VARIANT, split_values


def text_of(value: Any) -> str:
    """Returns a setting's value as a user would type it."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(text_of, value))}]"
    if value == {}:  # a table without entries, such as train.class_weights
        return "null"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)


def name_of(settings: dict[str, Any]) -> str:
    """Returns the name of the row with these settings, such as `full, model.width=16`."""
    parts = [v if key == VARIANT else f"{key}={text_of(v)}" for key, v in settings.items()]
    return ", ".join(parts) or "all runs"


def baselines(rows: Sequence[dict[str, Any]], baseline: str | None) -> list[int | None]:
    """Returns the index of each row's baseline row, given each row's settings.

    `baseline` is a variant's name, `key=value`, or several of them with commas. In what it does
    not name, a row's baseline has the row's own settings.
    """
    if not baseline:
        return [None] * len(rows)
    # A variant's name may hold commas itself.
    names = {row.get(VARIANT, "") for row in rows}
    variant = max((n for n in names if f"{baseline},".startswith(f"{n},")), key=len, default="")
    named = dict(_setting(rows, part) for part in split_values(baseline.removeprefix(variant)))
    named |= {VARIANT: variant} if variant else {}
    indices = {name_of(row): index for index, row in enumerate(rows)}
    return [indices[name_of(row | named)] for row in rows]


def _setting(rows: Sequence[dict[str, Any]], part: str) -> tuple[str, Any]:
    choices = {name_of({key: value}): (key, value) for row in rows for key, value in row.items()}
    if not choices:
        raise UserError(f"There is only one row, so nothing to compare with the baseline '{part}'.")
    if part in choices:
        return choices[part]
    key, _, text = "".join(part.split()).rpartition("=")
    matches = [c for c in choices.values() if key in ("", c[0]) and _spells(text, c[1])]
    if len(matches) != 1:
        raise unknown("baseline", part, choices)
    return matches[0]


def _spells(text: str, value: Any) -> bool:
    with suppress(ValueError):
        if type(value) in (int, float):
            return float(text) == value
    return text.lower() == "".join(text_of(value).split()).lower()
