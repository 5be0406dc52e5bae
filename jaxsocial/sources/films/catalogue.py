"""Titles and their casts: the knowledge graph."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxsocial.data.codec import MAX_NUMBERED_CLASSES, check_classes
from jaxsocial.errors import UserError
from jaxsocial.progress import log
from jaxsocial.sources.films.options import FilmOptions
from jaxsocial.sources.films.rows import fields_of, find_columns, listed, name_key, read_records

TITLES = ("title", "film", "movie", "show", "title_name", "primary_title")
YEARS = ("year", "release_year", "start_year")
IDS = ("title_id", "film_id", "movie_id", "show_id", "imdb_id", "tconst")
CASTS = ("cast", "actors", "stars", "starring", "actor")


@dataclass
class Title:
    name: str
    year: str = ""
    id: str = ""
    cast: dict[int, None] = field(default_factory=dict)  # actors' numbers, in the order of billing


class Catalogue:
    def __init__(self) -> None:
        self.titles: list[Title] = []
        self.actors: list[str] = []
        self.actor_numbers: dict[str, int] = {}  # by `name_key`
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_id: dict[str, int] = {}

    def add(self, name: str, year: str, id: str) -> int:
        self._by_name[name_key(name)].append(len(self.titles))
        if id:
            self._by_id[id] = len(self.titles)
        self.titles.append(Title(" ".join(name.split()), _whole(year), id))
        return len(self.titles) - 1

    def cast(self, title: int, names: list[str]) -> None:
        for name in names:
            number = self.actor_numbers.setdefault(name_key(name), len(self.actors))
            if number == len(self.actors):
                self.actors.append(name)
            self.titles[title].cast[number] = None

    def find(self, name: str, year: str, id: str, where: str) -> int | None:
        """The one title of that id or else that name, which a year or id does not rule out."""
        if id in self._by_id:
            return self._by_id[id]
        fitting = [
            number
            for number in self._by_name.get(name_key(name), ())
            if not (id and self.titles[number].id)
            and (not year or self.titles[number].year in ("", _whole(year)))
        ]
        if len(fitting) > 1:
            labels = ", ".join(f"'{self.labels()[number]}'" for number in fitting[:10])
            raise UserError(
                f"{where}: {len(fitting)} titles are called '{name}'. Write one of {labels}, or "
                "tell them apart by a column 'year' or 'title_id' in both tables."
            )
        return fitting[0] if fitting else self._namesakes.get(name_key(name))

    def labels(self) -> tuple[str, ...]:
        """A different one for each title: its name and, among namesakes, its year, id or rank."""
        labels, taken = [title.name for title in self.titles], set(self._by_name)
        for numbers in (own for own in self._by_name.values() if len(own) > 1):
            years = Counter(self.titles[number].year for number in numbers)
            for rank, number in enumerate(numbers, 1):
                title = self.titles[number]
                mark = (years[title.year] == 1 and title.year) or title.id or rank
                label = f"{title.name} ({mark})"
                while name_key(label) in taken:
                    label += "'"
                taken.add(name_key(label))
                labels[number] = label
        return tuple(labels)

    def tables(self) -> dict[str, np.ndarray]:
        """Title t has the actors `cast[cast_starts[t] : cast_starts[t + 1]]`."""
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


def read_catalogue(path: Path, options: FilmOptions) -> Catalogue:
    """A row is a title, unless it repeats an id or the table has a row for each role."""
    columns = options.columns
    given = {
        "title": columns.catalogue_title,
        "cast": columns.cast,
        "year": columns.catalogue_year,
        "id": columns.catalogue_id,
    }
    usual = {
        "title": (*filter(None, [columns.title]), *TITLES, "name"),
        "cast": (*filter(None, [columns.actors]), *CASTS),
        "year": (*filter(None, [columns.year]), *YEARS),
        "id": (*filter(None, [columns.title_id]), *IDS, "id"),
    }
    landmarks = [given["title"]] if given["title"] else usual["title"]
    table = read_records(path, landmarks, "columns.catalogue_title", 2)
    places = find_columns(table, given, usual)
    for key in {"title", "cast"} - places.keys():
        setting = "cast" if key == "cast" else "catalogue_title"
        raise UserError(
            f"{path}: A catalogue needs a column '{key}'. Name yours with columns.{setting}=NAME. "
            "A table of samples needs a column 'image', 'video' or 'text'."
        )
    rows = [
        (where, row, listed(row["cast"], options.separators, where))
        for where, row in fields_of(table, places, usual)
    ]
    lists_roles = all(len(names) <= 1 for _, _, names in rows)
    catalogue, numbers = Catalogue(), dict[object, int]()
    for where, row, names in rows:
        if not row["title"]:
            raise UserError(f"{where}: The title is empty. Fill it in or remove the row.")
        same = row["id"] or ((name_key(row["title"]), row["year"]) if lists_roles else where)
        if same not in numbers:
            numbers[same] = catalogue.add(row["title"], row["year"], row["id"])
        elif name_key(first := catalogue.titles[numbers[same]].name) != name_key(row["title"]):
            raise UserError(
                f"{where}: '{row['title']}' has the id of '{first}'. Mend it, or ignore the ids "
                "with columns.catalogue_id=none."
            )
        catalogue.cast(numbers[same], names)
    if not catalogue.actors:
        raise UserError(f"{path}: No title has a cast in '{table.header[places['cast']]}'.")
    log.info(f"The catalogue has {len(numbers):,} titles and {len(catalogue.actors):,} actors.")
    return catalogue


def _whole(year: str) -> str:
    return year.removesuffix(".0")  # as pandas writes a column with gaps
