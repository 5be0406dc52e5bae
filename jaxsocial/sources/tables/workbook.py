"""Turns the sheets of an Excel workbook into tab-separated text, a line for each row."""

import csv
import datetime
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from jaxsocial.errors import UserError

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
# This stands for a line break within a cell, so that line numbers stay the sheet's row numbers.
LINE_BREAK = "\u2028"

Sheet = list[tuple["ReadOnlyCell", ...]]


def read_sheets(path: Path, max_bytes: int) -> dict[str, str]:
    """Returns the text of each visible sheet that is not empty."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > max_bytes:
                raise UserError(f"{path} unpacks to more than {max_bytes >> 20} MiB. Split it.")
        sheets = _load(path, formulas=True)
        if formulas := list(_formulas(sheets)):
            sheets = _load(path, formulas=False)
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, OSError, KeyError, ValueError, SyntaxError) as error:
        raise UserError(
            f"{path} is not an Excel workbook that can be read ({error}). Save it again as .xlsx "
            "without a password, or as CSV."
        ) from None
    for name, row, column in formulas:
        cell = sheets[name][row][column]
        if cell.value is None and cell.data_type == "n":  # a result that is empty text is "str"
            raise UserError(
                f"{path}, line {row + 1}: The formula in {cell.coordinate} was never calculated. "
                "Open the workbook in a spreadsheet program and save it."
            )
    texts = {name: _sheet_text(sheet) for name, sheet in sheets.items()}
    return {name: text for name, text in texts.items() if text.strip()}


def _load(path: Path, formulas: bool) -> dict[str, Sheet]:
    import openpyxl  # slow to import, and most tables are text

    sheets = {}
    with warnings.catch_warnings():
        # It warns of styles and extensions that it would lose on saving, which we never do.
        warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=not formulas)) as book:
            for sheet in book.worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some programs store a wrong size
                    sheets[sheet.title] = list(sheet.iter_rows())
    return sheets


def _formulas(sheets: dict[str, Sheet]) -> Iterator[tuple[str, int, int]]:
    for name, sheet in sheets.items():
        for row, cells in enumerate(sheet):
            yield from ((name, row, i) for i, cell in enumerate(cells) if cell.data_type == "f")


def _sheet_text(sheet: Sheet) -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    for row in sheet:
        cells = [_cell_text(cell) for cell in row]
        writer.writerow(cells if any(cells) else [])
    return text.getvalue()


def _cell_text(cell: "ReadOnlyCell") -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        return _clock_text(value.total_seconds(), cell.number_format)
    if type(value) in (int, float) and value % 1 == 0:
        is_padded = re.fullmatch("0+", cell.number_format)
        return str(int(value)).zfill(len(cell.number_format) if is_padded else 0)
    return re.sub(r"\r\n?|\n", LINE_BREAK, str(value))


def _clock_text(total_seconds: float, number_format: str) -> str:
    minutes, seconds = divmod(abs(total_seconds), 60)
    hours, minutes = divmod(int(minutes), 60)
    text = f"{'-' if total_seconds < 0 else ''}{hours}:{minutes:02}"
    # Excel stores a typed 1:15 as hours and minutes. It means what it would in a CSV file.
    if not seconds and "s" not in number_format.lower():
        return text
    return f"{text}:{seconds:06.3f}"
