"""The dataset of a catalogue alone: each title is asked for by a part of its cast."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxsocial.data.records import Schema, Views
from jaxsocial.data.store import Entry
from jaxsocial.errors import UserError
from jaxsocial.sources.common.assign_splits import with_splits
from jaxsocial.sources.common.listing import Contents, Item
from jaxsocial.sources.films.catalogue import Catalogue
from jaxsocial.sources.films.options import FilmOptions


def queries(catalogue: Catalogue, schema: Schema, options: FilmOptions) -> Contents:
    if not options.seen:
        raise UserError("'seen' is empty. Give numbers of actors, as in seen=1,2,3.")
    labels = schema.labels["title"].names
    asked = [number for number, title in enumerate(catalogue.titles) if title.cast]
    items = with_splits([Item(labels[number], labels[number], {}) for number in asked], options)

    def entries(places: Sequence[int]) -> Iterator[Entry]:
        for place in places:
            title, item = asked[place], items[place]
            random = np.random.default_rng([options.split_seed, title])
            count = options.seen[random.integers(len(options.seen))]
            seen = random.permutation(list(catalogue.titles[title].cast))[:count]
            if options.wrong:
                strangers = random.integers(len(catalogue.actors), size=len(seen))
                seen = np.where(random.random(len(seen)) < options.wrong, strangers, seen)
            actors = np.array(list(dict.fromkeys(seen.tolist())), np.int32)
            record = Views({}, {"actors": actors}, {"title": np.array([title], np.int32)})
            yield Entry(item.name, item.split, "", record)

    return Contents.of(schema, items, entries)
