"""Keeps users' text from acting as control codes or formulas."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any


def one_line(text: str) -> str:
    """Returns the text with a space for each run of control characters and line breaks."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text)


def to_csv(records: Sequence[dict[str, Any]]) -> str:
    """Returns records as CSV for spreadsheets, with a column for every key that any has."""

    def inert(value: Any) -> Any:
        """Quotes text that starts like a formula, which a spreadsheet would run."""
        is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if is_formula else value

    columns = list(dict.fromkeys(key for record in records for key in record))
    lines: list[list[Any]] = [
        columns,
        *([record.get(key) for key in columns] for record in records),
    ]
    text = io.StringIO()
    csv.writer(text).writerows(map(inert, line) for line in lines)
    return "\ufeff" + text.getvalue()  # by this mark Excel knows UTF-8
