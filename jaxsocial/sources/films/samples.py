"""Film samples, from the rows of a table to records, for `prepare` and `predict` alike."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float32

from jaxsocial.data.records import Schema, View, Views
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import IMAGE_SUFFIXES, Clip
from jaxsocial.runtime.progress import log
from jaxsocial.sources.common.media_paths import MediaFolder, is_video, refuse_web_addresses
from jaxsocial.sources.extras import require_tokenizer
from jaxsocial.sources.films.catalogue import CAST, TITLE, TITLE_ID, YEAR
from jaxsocial.sources.films.options import MAX_ACTORS, FilmColumns, FilmOptions
from jaxsocial.sources.films.rows import name_key, row_fields, unique_names
from jaxsocial.sources.tables.cells import is_missing
from jaxsocial.sources.tables.columns import SPLIT_FIELDS, ColumnFinder, Field
from jaxsocial.sources.tables.label_cells import CLASS_LIKE
from jaxsocial.sources.tables.table import TextTable
from jaxsocial.sources.tables.time_columns import find_span, read_spans

if TYPE_CHECKING:
    from jaxsocial.sources.films.embedder import Embedder

VIEWS = ("image", "text")
CONTENT = {
    "image": Field(("image_path", "image_file", "picture", "still"), ("frame", "poster", "path")),
    "video": Field(("video_path", "video_file"), ("clip", "file", "filename", "file_path")),
    "text": Field(("caption", "subtitle", "subtitles"), ("description", "extract", "plot")),
    "image_embedding": Field(("image_vector", "image_features")),
    "text_embedding": Field(("text_vector", "text_features")),
}
INPUT_FIELDS = CONTENT | {
    "actors": Field(("actors_seen", "seen"), ("cast", *CAST.fallbacks)),
    "name": Field((), ("sample", "sample_id", "id")),
}
FIELDS = INPUT_FIELDS | {
    "title": TITLE,
    "type": Field(("kind",)),
    "genre": Field(("genres",), ("listed_in",)),
    "year": YEAR,
    "title_id": TITLE_ID,
    **SPLIT_FIELDS,
}

Vectors = Float32[np.ndarray, "count width"]

CHUNK = 256  # samples that are embedded together


@dataclass(frozen=True)
class Sample:
    """A picture or video, a text and the actors seen, any of which may be absent."""

    name: str
    where: str  # the file and line, for messages
    image: Clip | None = None  # or a video, or a folder of frames
    text: str = ""
    actors: Sequence[str] = ()
    embeddings: dict[str, Vectors] = field(default_factory=dict)  # the user's, by view
    cells: dict[str, str] = field(default_factory=dict)  # by field, such as its labels
    actor_numbers: Sequence[int] = ()  # the catalogue's numbers of `actors`
    unknown_actors: Sequence[str] = ()  # the other `actors`


def find_sample_columns(
    table: TextTable, columns: FilmColumns, labelled: bool = True
) -> ColumnFinder:
    """Assigns the columns of a table of samples, which are not `labelled` in `predict`."""
    keys = [*(FIELDS if labelled else INPUT_FIELDS), "start", "end", "duration"]
    settings = {key: getattr(columns, key) for key in keys}
    finder = ColumnFinder(table, settings, "columns" if labelled else "")
    finder.find(FIELDS if labelled else INPUT_FIELDS)
    if "video" in finder.assigned or any(map(is_video, table.texts(finder.assigned.get("image")))):
        find_span(finder)
    elif labelled and (times := finder.assigned.keys() & {"start", "end", "duration"}):
        raise UserError(f"'columns.{min(times)}' has no effect: {table.path} names no videos.")
    if labelled:
        finder.ask_about_splits()
        finder.ask("genre", lambda _, name: CLASS_LIKE.fullmatch(name) or name.startswith("label"))
        finder.report_ignored()
    return finder


def samples_from_table(finder: ColumnFinder, options: FilmOptions) -> list[Sample]:
    """Returns a sample for each row of the table whose columns `finder` has assigned."""
    table, assigned = finder.table, finder.assigned
    folder = MediaFolder(table.path, options.root)
    files = {"image": options.image_embeddings, "text": options.text_embeddings}
    matrices = {view: _matrix(file, table) for view, file in files.items() if file}
    # Once a view has the user's embeddings, CLIP's would not be comparable with them.
    user_views = {view for view in VIEWS if view in matrices or f"{view}_embedding" in assigned}
    rows = list(row_fields(finder, FIELDS))
    clips = [None] * len(rows) if "image" in user_views else _clips(finder, rows, folder)
    samples = []
    for number, ((where, row), image) in enumerate(zip(rows, clips, strict=True)):
        embeddings = {}
        for view in user_views:
            if view in matrices and not np.isnan(matrices[view][number]).all():
                embeddings[view] = _vectors(matrices[view][number], where)
            elif cell := row.pop(f"{view}_embedding"):
                embeddings[view] = _vectors(_numbers(cell, folder.root, where), where)
        actors = unique_names(row["actors"], options.separators, where)
        if len(actors) > MAX_ACTORS:
            raise UserError(f"{where}: {len(actors)} actors are seen. Keep at most {MAX_ACTORS}.")
        name = row["name"] or row["image"] or row["video"] or f"{table.path.name}#{number + 1}"
        text = "" if "text" in user_views else row["text"]
        samples.append(Sample(name, where, image, text, actors, embeddings, row))
    return samples


def _clips(
    finder: ColumnFinder, rows: Sequence[tuple[str, dict[str, str]]], folder: MediaFolder
) -> list[Clip | None]:
    """Returns each row's image or video, if it has one."""
    for key in ("image", "video"):
        if key in finder.assigned:
            ignore = f"add {finder.key(key, 'none')}" if finder.section else "remove the column"
            refuse_web_addresses(finder.table, finder.assigned[key], f", or {ignore}")
    names = []
    for where, row in rows:
        files = [cell for cell in (row["image"], row["video"]) if not is_missing(cell)]
        if len(files) > 1:
            raise UserError(f"{where}: It has both an image and a video. Keep one.")
        names.append(files[0].replace("\\", "/") if files else "")
    paths = [folder.resolve(name) for name in names]
    for (where, _), path in zip(rows, paths, strict=True):
        if not os.path.exists(path):
            root = ", or at root=FOLDER" if finder.section else ""
            raise UserError(
                f"{where}: {path} does not exist. Relative paths start at the table's folder{root}."
            )
    starts, ends = (np.nan_to_num(times).tolist() for times in read_spans(finder, paths))
    return [
        Clip(path, start or None, end or None) if name else None
        for name, path, start, end in zip(names, paths, starts, ends, strict=True)
    ]


def with_actor_numbers(samples: Sequence[Sample], numbers: Mapping[str, int]) -> list[Sample]:
    """Returns the samples with their actors looked up in `numbers`, by `name_key`."""
    return [
        replace(
            sample,
            actor_numbers=[numbers[key] for key in map(name_key, sample.actors) if key in numbers],
            unknown_actors=[name for name in sample.actors if name_key(name) not in numbers],
        )
        for sample in samples
    ]


def report_unknown(samples: Sequence[Sample]) -> None:
    """Warns of the actors that the catalogue lacks."""
    if names := list(dict.fromkeys(name for sample in samples for name in sample.unknown_actors)):
        first = next(sample.where for sample in samples if sample.unknown_actors)
        more = f" and {len(names) - 20:,} more" if len(names) > 20 else ""
        log.warning(
            f"Ignoring actors who are not in the catalogue: {', '.join(names[:20])}{more} (first "
            f"at {first})."
        )


def _matrix(file: str, table: TextTable) -> np.ndarray:
    matrix = _load(Path(file).expanduser())
    if matrix.ndim not in (2, 3) or len(matrix) != len(table.rows):
        raise UserError(
            f"{file} has shape {matrix.shape}. It needs a row for each of the {len(table.rows)} "
            f"samples of {table.path}."
        )
    return matrix


def _load(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r").astype(np.float32, copy=False)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path}: Cannot read numbers ({error}). Save them with np.save.") from None


def _numbers(cell: str, root: Path, where: str) -> np.ndarray:
    if cell.lower().endswith(".npy"):
        return np.array(_load(root / os.path.expanduser(cell.replace("\\", "/"))))
    rows = re.split(r"\][\s,]*\[", cell)
    try:
        return np.array([re.findall(r"[^][\s,;]+", row) for row in rows], np.float32)
    except ValueError:
        raise UserError(
            f"{where}: An embedding must be a list of numbers or an .npy file, got '{cell[:40]}'."
        ) from None


def _vectors(array: np.ndarray, where: str) -> Vectors:
    if array.ndim not in (1, 2) or not array.size or not np.isfinite(array).all():
        raise UserError(f"{where}: An embedding must be finite numbers, or a row of them a frame.")
    return np.atleast_2d(array)


def sample_views(samples: Sequence[Sample], options: FilmOptions) -> dict[str, View]:
    """Returns the views that the samples have. It loads CLIP if any sample needs it."""
    views = {}
    for name in VIEWS:
        if embeddings := [
            sample.embeddings[name] for sample in samples if name in sample.embeddings
        ]:
            views[name] = View(
                embeddings[0].shape[1], min(max(map(len, embeddings)), options.frames)
            )
    if stills := [s.image.path.suffix.lower() in IMAGE_SUFFIXES for s in samples if s.image]:
        views["image"] = View(_clip(options.clip).width, 1 if all(stills) else options.frames)
    if any(sample.text for sample in samples):
        views["text"] = View(_clip(options.clip).width)
    return views


def embed_samples(samples: Sequence[Sample], schema: Schema) -> Iterator[Views]:
    """Yields each sample's record, without labels. CLIP loads only if a sample needs it."""
    extraction = schema.extraction or {}
    if "text" in extraction["embedded"] and any(sample.text for sample in samples):
        require_tokenizer()  # before the weights load
    for start in range(0, len(samples), CHUNK):
        chunk = samples[start : start + CHUNK]
        vectors = [dict(sample.embeddings) for sample in chunk]
        for name in extraction["embedded"]:
            inputs = {i: raw for i, sample in enumerate(chunk) if (raw := getattr(sample, name))}
            if not inputs:
                continue
            clip = _clip(extraction["clip"])
            if name == "text":
                embedded = clip.texts(list(inputs.values()))
            else:
                embedded = clip.pictures(list(inputs.values()), extraction["frames"])
            for i, embedding in zip(inputs, embedded, strict=True):
                vectors[i][name] = embedding
        for sample, views in zip(chunk, vectors, strict=True):
            fitted = {
                k: _fit_to_view(views[k], v, sample) for k, v in schema.views.items() if k in views
            }
            yield Views(fitted, _actors(sample, schema))


def _fit_to_view(vectors: np.ndarray, view: View, sample: Sample) -> np.ndarray:
    if vectors.shape[1] != view.width:
        raise UserError(
            f"{sample.where}: Its embedding has {vectors.shape[1]} numbers, and the others have "
            f"{view.width}. Make them all with one model."
        )
    if len(vectors) <= view.most:
        return vectors
    # The model reads only the mean direction of the frames, so nothing is lost.
    lengths = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return (vectors / lengths).mean(0, keepdims=True)


def _actors(sample: Sample, schema: Schema) -> dict[str, np.ndarray]:
    if not sample.actor_numbers:
        return {}
    if len(sample.actor_numbers) > (slots := schema.ids["actors"]):
        log.warning(f"{sample.where}: The run reads only the first {slots} of its actors.")
    return {"actors": np.array(sample.actor_numbers[:slots], np.int32)}


def _clip(source: str) -> "Embedder":
    from jaxsocial.sources.films.embedder import embedder  # imports JAX

    return embedder(source)
