"""`prepare films`: a table of samples with a catalogue, or either alone."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxsocial.backbones.weights import pinned
from jaxsocial.config.fields import apply
from jaxsocial.data.records import LabelGroup, Schema, View, Views
from jaxsocial.data.store import Entry
from jaxsocial.errors import UserError
from jaxsocial.runtime.progress import log
from jaxsocial.sources.common.assign_splits import with_splits
from jaxsocial.sources.common.labels import label_groups
from jaxsocial.sources.common.listing import Contents, Item, Origin, folded, refuse_keys
from jaxsocial.sources.extras import require_tokenizer
from jaxsocial.sources.films.catalogue import FilmCatalogue, read_catalogue
from jaxsocial.sources.films.options import FilmOptions
from jaxsocial.sources.films.rows import read_records, unique_names
from jaxsocial.sources.films.samples import (
    CONTENT,
    FIELDS,
    VIEWS,
    Sample,
    embed_samples,
    find_sample_columns,
    report_unknown,
    sample_views,
    samples_from_table,
    with_actor_numbers,
)
from jaxsocial.sources.tables.cells import is_unknown
from jaxsocial.sources.tables.columns import ColumnFinder
from jaxsocial.sources.tables.table import TextTable

MIN_ACTOR_SLOTS = 16  # new input may name more actors than any sample
LEVELS = ("type", "genre")  # above the title
# Catalogues have these too, so they do not make a table one of samples.
_OF_A_TITLE = ("description", "extract", "plot", "poster")
_CATALOGUE_KEYS = [
    f"columns.{key}" for key in ("cast", "catalogue_title", "catalogue_year", "catalogue_id")
]
_SAMPLE_KEYS = [
    *("root", "classes", "multi_label"),
    *(f"columns.{key}" for key in ("start", "end", "duration", "type", "genre", "split", "group")),
]


def read(source: Path, values: Mapping[str, Any]) -> Contents:
    """Returns the samples of a table or, if it is a catalogue, a query for each title."""
    options = apply(FilmOptions(), values)
    if Path(options.clip).expanduser().exists():
        options = replace(options, clip=str(Path(options.clip).expanduser().absolute()))
    user_names = [name for name in asdict(options.columns).values() if name]
    usual_names = [name for field in FIELDS.values() for name in field.names]
    landmarks = [*user_names, "title", *FIELDS, *usual_names]
    table = read_records(source, landmarks, "columns.title", 2)
    if options.catalogue or _has_content(table, options):
        return _sample_contents(table, options)
    log.info(f"{source} has no images, videos or texts of samples, and is read as a catalogue.")
    refuse_keys(options, _SAMPLE_KEYS, f"{source} has no images, videos or texts of samples")
    catalogue = read_catalogue(source, options)
    schema = _schema(catalogue, {}, {}, [], max(options.seen, default=0), options)
    return _catalogue_contents(catalogue, schema, options)


def _has_content(table: TextTable, options: FilmOptions) -> bool:
    finder = ColumnFinder(table, {key: getattr(options.columns, key) for key in CONTENT})
    has_columns = finder.assigned or any(
        finder.named(name for name in (key, *field.names) if name not in _OF_A_TITLE)
        for key, field in CONTENT.items()
        if finder.is_open(key)
    )
    return bool(has_columns or options.image_embeddings or options.text_embeddings)


def _sample_contents(table: TextTable, options: FilmOptions) -> Contents:
    refuse_keys(options, ("seen", "wrong"), f"{table.path} is a table of samples")
    if not options.catalogue:
        refuse_keys(options, _CATALOGUE_KEYS, "catalogue=FILE is not given")
    samples = samples_from_table(find_sample_columns(table, options.columns), options)
    if any(sample.text for sample in samples):
        require_tokenizer()
    catalogue = FilmCatalogue()
    if options.catalogue:
        catalogue = read_catalogue(Path(options.catalogue).expanduser(), options)
        samples = with_actor_numbers(samples, catalogue.actor_numbers)
        report_unknown(samples)
    elif any(sample.actors for sample in samples):
        log.warning("Ignoring the actors seen: they need the titles' casts, from catalogue=FILE.")
    titles = _titles(samples, catalogue)
    items = with_splits(_items(samples, titles, options), options)
    levels = _levels(items, options)

    max_actors = max(len(sample.actor_numbers) for sample in samples)
    views = sample_views(samples, options)
    if not (views or max_actors):
        raise UserError(
            f"{table.path}: No sample has an image, a video, a text or a known actor. Name your "
            "columns, as in columns.image=NAME."
        )
    embedded = [name for name in VIEWS if any(getattr(sample, name) for sample in samples)]
    schema = _schema(catalogue, levels, views, embedded, max_actors, options)
    if catalogue.titles:
        schema.tables["sampled"] = np.array(sorted({t for t in titles if t is not None}), np.int32)
    numbers = {key: {folded(n): i for i, n in enumerate(g.names)} for key, g in levels.items()}

    def labels(index: int) -> dict[str, list[int]]:
        classes = {}
        for key in levels:
            if names := items[index].labels[key]:
                classes[key] = [numbers[key][folded(name)] for name in names]
        if (title := titles[index]) is not None:
            classes["title"] = [title]
        return classes

    def entries(indices: Sequence[int]) -> Iterator[Entry]:
        records = embed_samples([samples[index] for index in indices], schema)
        for index, record in zip(indices, records, strict=True):
            classes = {key: np.array(ids, np.int32) for key, ids in labels(index).items()}
            item = items[index]
            yield Entry(item.name, item.split, item.group, replace(record, labels=classes))

    def origin(index: int) -> Origin:
        sample, item = samples[index], items[index]
        facts = (
            item.group,
            labels(index),
            sample.image,
            sample.text,
            sample.actor_numbers,
            sample.embeddings,
        )
        return Origin(item.split, [sample.image.path] if sample.image else [], facts)

    return Contents.of(schema, items, entries, origin)


def _titles(samples: Sequence[Sample], catalogue: FilmCatalogue) -> list[int | None]:
    """Returns each sample's title. One that the catalogue lacks is added, without a cast."""
    known, titles = len(catalogue.titles), list[int | None]()
    for sample in samples:
        name, year, id = (sample.cells[key] for key in ("title", "year", "title_id"))
        # A catalogue may hold a film that is called `?` or `Null`.
        if is_unknown(name) and catalogue.find(name, year, id, sample.where) is None:
            name = ""
        number = catalogue.find(name, year, id, sample.where) if name or id else None
        if number is None and (name or id):
            number = catalogue.add(name or id, year, id)
        titles.append(number)
    if known and (added := catalogue.labels()[known:]):
        log.warning(
            f"{len(added)} titles are not in the catalogue, and have no cast: "
            f"{', '.join(added[:20])}"
        )
    return titles


def _items(samples: list[Sample], titles: list[int | None], options: FilmOptions) -> list[Item]:
    uses = Counter(sample.image.path for sample in samples if sample.image)
    items, names = [], Counter[str]()
    for sample, title in zip(samples, titles, strict=True):
        cells = sample.cells
        labels: dict[str, tuple[str, ...] | None] = {
            key: tuple(unique_names(cells[key], options.separators, sample.where)) or None
            for key in LEVELS
        }
        labels["title"] = None if title is None else (str(title),)
        if not any(labels.values()):
            raise UserError(
                f"{sample.where}: The sample has no type, genre or title. Label it, leave it out, "
                "or name your columns, as in columns.title=NAME."
            )
        # A picture that several rows share must not be both trained and tested on.
        shared = sample.image and uses[sample.image.path] > 1 and not cells["split"]
        group = cells["group"] or (cells["image"] or cells["video"] if shared else "")
        names[sample.name] += 1
        name = f"{sample.name}#{names[sample.name]}" if names[sample.name] > 1 else sample.name
        items.append(Item(name, sample.where, labels, cells["split"], group))
    return items


def _levels(items: Sequence[Item], options: FilmOptions) -> dict[str, LabelGroup]:
    keys = [key for key in LEVELS if any(item.labels[key] for item in items)]
    upper = [replace(item, labels={key: item.labels[key] for key in keys}) for item in items]
    return label_groups([item for item in upper if any(item.labels.values())], options, {})


def _schema(
    catalogue: FilmCatalogue,
    levels: dict[str, LabelGroup],
    views: dict[str, View],
    embedded: list[str],
    actors: int,
    options: FilmOptions,
) -> Schema:
    titles = {"title": LabelGroup(catalogue.labels(), multi=False)} if catalogue.titles else {}
    extraction = {
        "format": "films",
        "embedded": embedded,  # by CLIP; any other view is the user's own
        "clip": pinned(options.clip) if embedded else options.clip,
        **{key: getattr(options, key) for key in ("frames", "separators")},
        "columns": {key: name for key, name in asdict(options.columns).items() if name != ""},
    }
    ids = {"actors": max(actors, MIN_ACTOR_SLOTS)} if catalogue.actors else {}
    tables = catalogue.tables() if catalogue.actors else {}
    return Schema(levels | titles, 0, 0, "float32", extraction, views=views, ids=ids, tables=tables)


def _catalogue_contents(catalogue: FilmCatalogue, schema: Schema, options: FilmOptions) -> Contents:
    """Returns a query for each title, which consists of a random part of its cast."""
    if not options.seen:
        raise UserError("'seen' is empty. Give numbers of actors, as in seen=1,2,3.")
    labels = schema.labels["title"].names
    asked = [number for number, title in enumerate(catalogue.titles) if title.cast]
    items = with_splits([Item(labels[number], labels[number], {}) for number in asked], options)

    def entries(indices: Sequence[int]) -> Iterator[Entry]:
        for index in indices:
            title, item = asked[index], items[index]
            rng = np.random.default_rng([options.split_seed, title])
            count = options.seen[rng.integers(len(options.seen))]
            shown_actors = rng.permutation(list(catalogue.titles[title].cast))[:count]
            if options.wrong:
                strangers = rng.integers(len(catalogue.actors), size=len(shown_actors))
                is_replaced = rng.random(len(shown_actors)) < options.wrong
                shown_actors = np.where(is_replaced, strangers, shown_actors)
            actors = np.array(list(dict.fromkeys(shown_actors.tolist())), np.int32)
            record = Views({}, {"actors": actors}, {"title": np.array([title], np.int32)})
            yield Entry(item.name, item.split, "", record)

    return Contents.of(schema, items, entries)
