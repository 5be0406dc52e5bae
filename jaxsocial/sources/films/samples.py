"""A table of samples: what each shows and says, who is seen in it, and its labels."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
from jaxtyping import Float32

from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip
from jaxsocial.progress import log
from jaxsocial.sources.films.catalogue import CASTS, IDS, TITLES, YEARS
from jaxsocial.sources.films.options import MOST_ACTORS, FilmOptions
from jaxsocial.sources.films.rows import fields_of, find_columns, listed, name_key
from jaxsocial.sources.table import Table

VIEWS = ("image", "text")
CONTENT = {
    "image": ("image", "image_path", "image_file", "picture", "still", "frame", "poster", "path"),
    "video": ("video", "video_path", "video_file", "clip", "file", "filename", "file_path"),
    "text": ("text", "caption", "subtitle", "subtitles", "description", "extract", "plot"),
    "image_embedding": ("image_embedding", "image_vector", "image_features"),
    "text_embedding": ("text_embedding", "text_vector", "text_features"),
}
USUAL = CONTENT | {
    "actors": ("actors", "actors_seen", "seen", *CASTS),
    "title": TITLES,
    "type": ("type", "kind"),
    "genre": ("genre", "genres", "listed_in"),
    "year": YEARS,
    "title_id": IDS,
    "split": ("split", "subset", "set", "partition"),
    "group": ("group", "group_id"),
    "name": ("name", "sample", "sample_id", "id"),
}

Vectors = Float32[np.ndarray, "count width"]


@dataclass(frozen=True)
class Sample:
    name: str
    where: str  # the file and line, for messages
    image: Clip | None = None  # or a video, or a folder of frames
    text: str = ""
    actors: Sequence[str] = ()
    own: dict[str, Vectors] = field(default_factory=dict)  # the user's embeddings, by view
    cells: dict[str, str] = field(default_factory=dict)  # by field, such as its labels
    known: Sequence[int] = ()  # the catalogue's numbers of `actors`
    unknown: Sequence[str] = ()  # the other `actors`


def report_unused(table: Table, options: FilmOptions) -> None:
    used = find_columns(table, asdict(options.columns), USUAL).values()
    if unused := [name for place, name in enumerate(table.header) if name and place not in used]:
        log.info(f"Ignoring the columns {', '.join(unused[:30])}. columns.FIELD=NAME names one.")


def samples_of(table: Table, options: FilmOptions) -> list[Sample]:
    places = find_columns(table, asdict(options.columns), USUAL)
    root = Path(options.root).expanduser() if options.root else table.path.parent
    files = {"image": options.image_embeddings, "text": options.text_embeddings}
    matrices = {view: _matrix(file, table) for view, file in files.items() if file}
    # Once a view has the user's embeddings, CLIP's would not be comparable with them.
    brought = {view for view in VIEWS if view in matrices or f"{view}_embedding" in places}
    samples = []
    for number, (where, row) in enumerate(fields_of(table, places, USUAL)):
        if row["image"] and row["video"]:
            raise UserError(f"{where}: It has both an image and a video. Keep one.")
        file = "" if "image" in brought else (row["image"] or row["video"]).replace("\\", "/")
        image = Clip(root / os.path.expanduser(file)) if file else None
        if image and not os.path.exists(image.path):
            raise UserError(
                f"{where}: {image.path} does not exist. Relative paths start at the table's "
                "folder, or at root=FOLDER."
            )
        own = {}
        for view in brought:
            if view in matrices and not np.isnan(matrices[view][number]).all():
                own[view] = _vectors(matrices[view][number], where)
            elif cell := row.pop(f"{view}_embedding"):
                own[view] = _vectors(_numbers(cell, root, where), where)
        actors = listed(row["actors"], options.separators, where)
        if len(actors) > MOST_ACTORS:
            raise UserError(f"{where}: {len(actors)} actors are seen. Keep at most {MOST_ACTORS}.")
        name = row["name"] or row["image"] or row["video"] or f"{table.path.name}#{number + 1}"
        text = "" if "text" in brought else row["text"]
        samples.append(Sample(name, where, image, text, actors, own, row))
    return samples


def recognised(samples: Sequence[Sample], numbers: Mapping[str, int]) -> list[Sample]:
    """With their actors looked up by `name_key`."""
    return [
        replace(
            sample,
            known=[numbers[key] for key in map(name_key, sample.actors) if key in numbers],
            unknown=[name for name in sample.actors if name_key(name) not in numbers],
        )
        for sample in samples
    ]


def report_unknown(samples: Sequence[Sample]) -> None:
    if names := list(dict.fromkeys(name for sample in samples for name in sample.unknown)):
        first = next(sample.where for sample in samples if sample.unknown)
        more = f" and {len(names) - 20:,} more" * (len(names) > 20)
        log.warning(
            f"Ignoring actors who are not in the catalogue: {', '.join(names[:20])}{more} (first "
            f"at {first})."
        )


def _matrix(file: str, table: Table) -> np.ndarray:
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
