"""Titles and their casts: the knowledge graph."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxsocial.data.store.codec import MAX_NUMBERED_CLASSES, check_classes
from jaxsocial.errors import UserError
from jaxsocial.runtime.progress import log
from jaxsocial.sources.films.options import FilmOptions
from jaxsocial.sources.films.rows import name_key, read_records, row_fields, unique_names
from jaxsocial.sources.tables.cells import is_missing, plain_name
from jaxsocial.sources.tables.columns import ColumnFinder, Field

TITLE = Field(("film", "movie", "show", "title_name", "primary_title"))
YEAR = Field(("release_year",), ("start_year",))
TITLE_ID = Field((), ("film_id", "movie_id", "show_id", "imdb_id", "tconst"))  # any of them will do
CAST = Field(("actors",), ("stars", "starring", "actor"))
_FIELDS = {
    "catalogue_title": Field(TITLE.synonyms, ("name",)),
    "cast": CAST,
    "catalogue_year": YEAR,
    "catalogue_id": Field((), (*TITLE_ID.names, "id")),
}
_PLAIN_NAMES = {
    "catalogue_title": "title",
    "cast": "cast",
    "catalogue_year": "year",
    "catalogue_id": "title_id",
}


@dataclass
class Title:
    """A film or series of a catalogue."""

    name: str
    year: str = ""
    id: str = ""
    cast: dict[int, None] = field(default_factory=dict)  # actors' numbers, in the order of billing


class FilmCatalogue:
    """A list of titles and a list of actors, both numbered in order of appearance."""

    def __init__(self) -> None:
        self.titles: list[Title] = []
        self.actors: list[str] = []
        self.actor_numbers: dict[str, int] = {}  # by `name_key`
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_id: dict[str, int] = {}

    def add(self, name: str, year: str, id: str) -> int:
        """Adds a title without a cast, and returns its number."""
        self._by_name[name_key(name)].append(len(self.titles))
        if id:
            self._by_id[id] = len(self.titles)
        self.titles.append(Title(" ".join(name.split()), _plain_year(year), id))
        return len(self.titles) - 1

    def add_cast(self, title: int, names: list[str]) -> None:
        """Adds actors to the cast of the title with this number."""
        for name in names:
            number = self.actor_numbers.setdefault(name_key(name), len(self.actors))
            if number == len(self.actors):
                self.actors.append(name)
            self.titles[title].cast[number] = None

    def find(self, name: str, year: str, id: str, where: str) -> int | None:
        """Returns the number of the title with this id, or else with this name, or None.

        A title with another year or id does not match. Several matches are refused.
        """
        if id in self._by_id:
            return self._by_id[id]
        fitting = [
            number
            for number in self._by_name.get(name_key(name), ())
            if not (id and self.titles[number].id)
            and (not _plain_year(year) or self.titles[number].year in ("", _plain_year(year)))
        ]
        if len(fitting) > 1:
            labels = ", ".join(f"'{self.labels()[number]}'" for number in fitting[:10])
            raise UserError(
                f"{where}: {len(fitting)} titles are called '{name}'. Write one of {labels}, or "
                "tell them apart by a column 'year' or 'title_id' in both tables."
            )
        return fitting[0] if fitting else self._namesakes.get(name_key(name))

    def labels(self) -> tuple[str, ...]:
        """Returns a unique label for each title. Namesakes get their year, id or rank."""
        labels, taken = [title.name for title in self.titles], set(self._by_name)
        for numbers in (namesakes for namesakes in self._by_name.values() if len(namesakes) > 1):
            years = Counter(self.titles[number].year for number in numbers)
            for rank, number in enumerate(numbers, 1):
                title = self.titles[number]
                suffix = (years[title.year] == 1 and title.year) or title.id or rank
                label = f"{title.name} ({suffix})"
                while name_key(label) in taken:
                    label += "'"
                taken.add(name_key(label))
                labels[number] = label
        return tuple(labels)

    def tables(self) -> dict[str, np.ndarray]:
        """Returns the casts as the dataset's tables.

        Title t has the actors `cast[cast_starts[t] : cast_starts[t + 1]]`.
        """
        check_classes("title", len(self.titles), MAX_NUMBERED_CLASSES)
        casts = [title.cast for title in self.titles]
        return {
            "actors": np.array(self.actors),
            "cast": np.array([actor for cast in casts for actor in cast], np.int32),
            "cast_starts": np.cumsum([0, *map(len, casts)], dtype=np.int32),
        }

    @cached_property
    def _namesakes(self) -> dict[str, int]:
        labels = enumerate(self.labels())
        return {name_key(label): n for n, label in labels if label != self.titles[n].name}


def read_catalogue(path: Path, options: FilmOptions) -> FilmCatalogue:
    """Reads a catalogue. A row is a title, unless it repeats an id or each role has a row."""
    columns = options.columns
    # The samples' names for the same fields are tried first.
    sample_names = {
        "catalogue_title": columns.title,
        "cast": columns.actors,
        "catalogue_year": columns.year,
        "catalogue_id": columns.title_id,
    }
    settings = {key: getattr(columns, key) for key in _FIELDS}
    landmarks = ["title", *_FIELDS["catalogue_title"].names, *filter(None, [columns.title])]
    if columns.catalogue_title:
        landmarks = [columns.catalogue_title]
    table = read_records(path, landmarks, "columns.catalogue_title", 2)
    finder = ColumnFinder(table, settings)
    for key, plain in _PLAIN_NAMES.items():
        if finder.is_open(key):
            finder.choose(key, finder.named([sample_names[key] or plain, plain])[:1])
    finder.find(_FIELDS)
    for key in ("catalogue_title", "cast"):
        if key not in finder.assigned:
            raise UserError(
                f"{path}: A catalogue needs a column '{_PLAIN_NAMES[key]}'. Name yours with "
                f"columns.{key}=NAME. A table of samples needs a column 'image', 'video' or 'text'."
            )
    rows = []
    for where, cells in row_fields(finder, _FIELDS):
        row = {key.removeprefix("catalogue_"): cell for key, cell in cells.items()}
        rows.append((where, row, unique_names(row["cast"], options.separators, where)))
    lists_roles = all(len(names) <= 1 for _, _, names in rows)
    catalogue, numbers = FilmCatalogue(), dict[object, int]()
    for where, row, names in rows:
        if not row["title"]:
            raise UserError(f"{where}: The title is empty. Fill it in or remove the row.")
        identity = row["id"] or ((name_key(row["title"]), row["year"]) if lists_roles else where)
        if identity not in numbers:
            numbers[identity] = catalogue.add(row["title"], row["year"], row["id"])
        elif name_key(first := catalogue.titles[numbers[identity]].name) != name_key(row["title"]):
            raise UserError(
                f"{where}: '{row['title']}' has the id of '{first}'. Mend it, or ignore the ids "
                "with columns.catalogue_id=none."
            )
        catalogue.add_cast(numbers[identity], names)
    if not catalogue.actors:
        raise UserError(
            f"{path}: No title has a cast in '{table.header[finder.assigned['cast']]}'."
        )
    log.info(f"The catalogue has {len(numbers):,} titles and {len(catalogue.actors):,} actors.")
    return catalogue


def _plain_year(year: str) -> str:
    return "" if is_missing(year) else plain_name(year)
