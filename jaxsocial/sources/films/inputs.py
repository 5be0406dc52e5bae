"""The raw input of `predict`: a picture, a video, a text file, or a table of samples."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxsocial.data.records import Schema, Views
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Clip
from jaxsocial.runtime.progress import log
from jaxsocial.sources.films.options import FilmColumns, FilmOptions
from jaxsocial.sources.films.rows import TABLE_SUFFIXES, name_key, read_records
from jaxsocial.sources.films.samples import (
    CONTENT,
    INPUT_FIELDS,
    VIEWS,
    Sample,
    embed_samples,
    find_sample_columns,
    report_unknown,
    samples_from_table,
    with_actor_numbers,
)
from jaxsocial.sources.tables.table import column_key, read_text

INPUT_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".txt", *TABLE_SUFFIXES}
_FIELDS = ("actors", *CONTENT)
_numbered: list[tuple[np.ndarray | None, dict[str, int]]] = [(None, {})]  # the last run's actors


def read_inputs(
    path: Path, schema: Schema, start: float | None = None, end: float | None = None
) -> Iterator[tuple[str, Views]]:
    """Yields the name and record of each sample. A video may be cut to [start, end) seconds."""
    samples = _samples(Clip(Path(path), start, end), schema)
    report_unknown(samples)
    for sample in samples:
        _check(sample, schema)
    return zip((sample.name for sample in samples), embed_samples(samples, schema), strict=True)


def describe_inputs(path: Path, schema: Schema) -> Iterator[dict[str, Any]]:
    """Yields the picture, text and actors of each sample that `read_inputs` reads."""
    for sample in _samples(Clip(Path(path)), schema):
        yield {
            "picture": sample.image and sample.image.path,
            "text": sample.text,
            "actors": sample.actors,
            "unknown_actors": sample.unknown_actors,
        }


def _samples(clip: Clip, schema: Schema) -> list[Sample]:
    path = clip.path
    if path.suffix.lower() in TABLE_SUFFIXES:
        samples = _table_samples(path, schema.extraction or {})
    elif path.suffix.lower() == ".txt":
        samples = [Sample(str(path), str(path), text=read_text(path).strip())]
    else:
        samples = [Sample(str(path), str(path), image=clip)]
    return with_actor_numbers(samples, _actor_numbers(schema.tables.get("actors")))


def _table_samples(path: Path, extraction: dict[str, Any]) -> list[Sample]:
    """Reads a table whose columns are named as usual, or as they were for `prepare`."""
    prepared_columns = extraction["columns"]
    landmarks = [
        name
        for f in _FIELDS
        for name in (f, *INPUT_FIELDS[f].names, prepared_columns.get(f))
        if name
    ]
    table = read_records(path, landmarks, "", 1)
    present = set(map(column_key, table.header))
    columns = {
        f: name for f, name in prepared_columns.items() if not name or column_key(name) in present
    }
    options = FilmOptions(columns=FilmColumns(**columns), separators=extraction["separators"])
    samples = samples_from_table(
        find_sample_columns(table, options.columns, labelled=False), options
    )
    return [replace(s, name=s.cells["name"] or f"{path}#{n}") for n, s in enumerate(samples, 1)]


def _check(sample: Sample, schema: Schema) -> None:
    extraction = schema.extraction or {}
    for view in VIEWS:
        is_raw, by_clip = bool(getattr(sample, view)), view in extraction["embedded"]
        if view not in schema.views and (is_raw or view in sample.embeddings):
            if not (
                sample.actors
                or any(getattr(sample, v) or v in sample.embeddings for v in schema.views)
            ):
                reads = " and ".join([*schema.views, *schema.ids])
                raise UserError(f"{sample.where}: The run reads no {view}, only {reads}.")
            log.warning(f"{sample.where}: Ignoring its {view}, as the run was trained on none.")
        elif is_raw and not by_clip:
            raise UserError(
                f"{sample.where}: The run was trained on your own {view} embeddings. Give a table "
                f"with a column '{view}_embedding', from the same model."
            )


def _actor_numbers(actors: np.ndarray | None) -> dict[str, int]:
    """Indexes the actors, once for all inputs: half a million names take a second."""
    if _numbered[0][0] is not actors:
        names = [] if actors is None else actors.tolist()
        _numbered[0] = actors, {name_key(name): number for number, name in enumerate(names)}
    return _numbered[0][1]
