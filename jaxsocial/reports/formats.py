"""Tables for the terminal, spreadsheets, Markdown and LaTeX. Users' text stays text in each."""

import re
from collections.abc import Callable, Iterable

from rich.cells import cell_len

from jaxsocial.reports.tables import ResultTable
from jaxsocial.text.escape import one_line

_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[*-`"}  # or they would join the character before them
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"±": r"$\pm$", "†": r"\dag{}", "↓": r"$\downarrow$"}
)
# An underscore inside a word, as in learning_rate, starts no emphasis.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")


def terminal(table: ResultTable) -> list[str]:
    """Returns a table's lines for a terminal."""
    lines = ["  ".join(row).rstrip() for row in _aligned(table, one_line, str)]
    return [one_line(table.title), "", *lines, *([""] if table.notes else []), *table.notes]


def to_markdown(tables: Iterable[ResultTable]) -> str:
    """Returns the tables as a Markdown document."""

    def escape(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", one_line(text))

    blocks = []
    for table in tables:
        header, *rows = _aligned(table, escape, str)
        dashes = ["-" * max(cell_len(cell) - 1, 2) for cell in header]
        rule = [f":{d}" if column < table.names else f"{d}:" for column, d in enumerate(dashes)]
        lines = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
        blocks += [f"## {escape(table.title)}", lines, *map(escape, table.notes)]
    return "\n\n".join(blocks) + "\n"


def to_latex(tables: Iterable[ResultTable]) -> str:
    """Returns the tables as LaTeX floats."""

    def escape(text: str) -> str:
        return one_line(text).translate(_LATEX)

    def number(text: str) -> str:
        return escape(text).replace("{-}", "$-$").replace("{[}", "[")

    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for table in tables:
        header, *rows = (f"    {' & '.join(row)} \\\\" for row in _aligned(table, escape, number))
        columns = "l" * table.names + "r" * (len(table.header) - table.names)
        lines += [
            r"\begin{table}",
            r"  \centering",
            rf"  \caption{{{escape(' '.join([f'{table.title}.', *table.notes]))}}}",
            r"  \smallskip",
            r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"  \begin{{tabular}}{{{columns}}}",
            *(r"    \toprule", header, r"    \midrule", *rows, r"    \bottomrule"),
            r"  \end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def _aligned(
    table: ResultTable, name: Callable[[str], str], number: Callable[[str], str]
) -> list[list[str]]:
    """Returns the header and rows, escaped and padded: names to the left, numbers to the right."""
    rows = [list(map(name, table.header))] + [
        [*map(name, row[: table.names]), *map(number, row[table.names :])] for row in table.rows
    ]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return cell + padding if column < table.names else padding + cell

    return [[padded(column, cell) for column, cell in enumerate(row)] for row in rows]
