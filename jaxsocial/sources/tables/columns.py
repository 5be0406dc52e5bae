"""Finds which column of a user's table holds what, for every format that reads tables."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from jaxsocial.errors import UserError
from jaxsocial.runtime.progress import log
from jaxsocial.sources.common.assign_splits import SPLIT_NAMES
from jaxsocial.sources.tables.cells import is_missing
from jaxsocial.sources.tables.table import TextTable, column_key


@dataclass(frozen=True)
class Field:
    """The other names that a field's column may have. The field's own name wins over them."""

    synonyms: tuple[str, ...] = ()  # the user must choose between two of these
    fallbacks: tuple[str, ...] = ()  # tried in order, where no synonym is present

    @property
    def names(self) -> tuple[str, ...]:
        """Returns the synonyms and then the fallbacks."""
        return self.synonyms + self.fallbacks


SPLIT_FIELDS = {"split": Field(("subset", "set", "partition")), "group": Field(("group_id",))}


class ColumnFinder:
    """A finder that gives each column of a table to one field at most, in `assigned`.

    `settings` holds what the user said of each field: a column's name, several names, None for
    "there is no such column", or an empty value. `section` is the key under which the command
    takes these settings. It is empty where the command takes none.
    """

    def __init__(
        self, table: TextTable, settings: Mapping[str, object], section: str = "columns"
    ) -> None:
        self.table, self.settings, self.section = table, settings, section
        self.assigned: dict[str, int] = {}
        self._taken: set[int] = set()
        for field, setting in settings.items():
            if isinstance(setting, tuple):
                self.take(map(table.index, setting))
            elif setting:
                self.assign(field, table.index(str(setting)))

    def assign(self, field: str, column: int) -> None:
        """Gives a column to a field."""
        self.assigned[field] = column
        self._taken.add(column)

    def take(self, columns: Iterable[int]) -> None:
        """Marks columns as understood."""
        self._taken.update(columns)

    def free(self) -> dict[int, str]:
        """Returns the `words` of the name of each column that nothing has taken."""
        names = enumerate(self.table.header)
        return {i: words(name) for i, name in names if column_key(name) and i not in self._taken}

    def named(self, names: Iterable[str]) -> list[int]:
        """Returns the free columns that have one of these names, in the names' order."""
        keys = {column: column_key(self.table.header[column]) for column in self.free()}
        present = [key for key in dict.fromkeys(map(column_key, names)) if key in keys.values()]
        return [self.table.index(key) for key in present]

    def is_open(self, field: str) -> bool:
        """Tells whether a field has no column yet, and the user has not said that it has none."""
        return field not in self.assigned and self.settings.get(field, "") == ""

    def find(self, fields: Mapping[str, Field]) -> None:
        """Assigns the open fields by their usual names."""
        for name, field in fields.items():
            if self.is_open(name):
                columns = self.named([name]) or self.named(field.synonyms)
                self.choose(name, columns or self.named(field.fallbacks)[:1])

    def choose(self, field: str, columns: list[int]) -> None:
        """Assigns the first of these columns, and asks if the others say something else."""
        if any(self.table.texts(i) != self.table.texts(columns[0]) for i in columns[1:]):
            raise self.which(field, columns)
        if columns:
            self.assign(field, columns[0])

    def which(self, field: str, columns: Iterable[int] = ()) -> UserError:
        """Returns the question which column holds a field."""
        names = " or ".join(f"'{self.table.header[column]}'" for column in columns)
        hint = f"Add {self.key(field, 'NAME')}." if self.section else f"Name it '{field}'."
        choices = f", {names}" if names else ""
        return UserError(f"{self.table.path}: Which column is the {field}{choices}? {hint}")

    def ask(self, field: str, resembles: Callable[[int, str], object], meaning: str = "") -> None:
        """Asks about a free column that may be an open field, since ignoring it would misread.

        `resembles` takes a column's index and words.
        """
        if not self.is_open(field):
            return
        for column, name_words in self.free().items():
            if resembles(column, name_words):
                name = self.table.header[column]
                hint = (
                    f"add {self.key(field, name)}; to ignore it, add {self.key(field, 'none')}"
                    if self.section
                    else f"name it '{field}'; if not, remove it"
                )
                raise UserError(
                    f"{self.table.path}: Is '{name}' the {meaning or field}? If so, {hint}."
                )

    def ask_about_splits(self) -> None:
        """Asks about a column such as `split1`, whose loss would leak test data into training."""

        def is_split(column: int, name: str) -> bool:
            values = self.values(column)
            has_splits = values and values <= SPLIT_NAMES.keys()
            return bool(has_splits or re.search(r"\bsplit|^is (train|test|val)", name))

        self.ask("split", is_split)
        self.ask("group", lambda _, name: re.match("group(?! ?(activity|label|size))", name))

    def values(self, column: int) -> set[str]:
        """Returns the different values of a column, in lower case."""
        cells = {cell.casefold() for cell in set(self.table.texts(column))}
        return {cell for cell in cells if not is_missing(cell)}

    def key(self, field: str, value: str) -> str:
        """Writes a setting as it is typed in a shell."""
        setting = f"{self.section}.{field}={value}"
        return setting if re.fullmatch(r"[\w.,=-]+", setting) else f"'{setting}'"

    def report_ignored(self) -> None:
        """Logs the columns that nothing has taken."""
        if ignored := [self.table.header[column] for column in self.free()]:
            log.info(f"{self.table.path}: Ignoring the columns {', '.join(ignored[:30])}.")


def words(name: str) -> str:
    """Spells `startTime_ms` or `Start time (ms)` as `start time ms`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))
