"""Tables for the terminal, spreadsheets, Markdown and LaTeX. Users' text stays text in each."""

from rich.cells import cell_len

from jaxsocial.reports.tables import Table


def terminal(table: Table) -> list[str]:
    lines = ["  ".join(row).rstrip() for row in _aligned([table.header, *table.rows], table.names)]
    return [table.title, "", *lines, *([""] if table.notes else []), *table.notes]


def _aligned(rows: list[list[str]], names: int) -> list[list[str]]:
    """Names to the left, and numbers to the right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(place: int, cell: str) -> str:
        padding = " " * (widths[place] - cell_len(cell))
        return cell + padding if place < names else padding + cell

    return [[padded(place, cell) for place, cell in enumerate(row)] for row in rows]
