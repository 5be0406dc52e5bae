"""The keys of `prepare films`."""

from dataclasses import dataclass, field

from jaxsocial.config.fields import setting
from jaxsocial.sources.common.listing import ListingOptions

MAX_ACTORS = 256  # seen in one sample


@dataclass(frozen=True)
class FilmColumns:
    """The user's names for the tables' columns. Empty means a usual name, and None no column."""

    name: str | None = ""
    image: str | None = ""
    video: str | None = ""
    start: str | None = ""  # of the part of a video
    end: str | None = ""
    duration: str | None = ""
    text: str | None = ""
    image_embedding: str | None = ""
    text_embedding: str | None = ""
    actors: str | None = ""
    type: str | None = ""
    genre: str | None = ""
    title: str | None = ""
    year: str | None = ""
    title_id: str | None = ""
    split: str | None = ""
    group: str | None = ""
    # Of the catalogue. Where these are empty, the samples' names for the same fields are tried.
    cast: str | None = ""
    catalogue_title: str | None = ""
    catalogue_year: str | None = ""
    catalogue_id: str | None = ""


@dataclass(frozen=True)
class FilmOptions(ListingOptions):
    """The keys of `prepare films`."""

    columns: FilmColumns = field(default_factory=FilmColumns)
    catalogue: str | None = None
    root: str | None = None  # where relative paths start; by default the table's folder
    separators: str = ",;|/\u3001\uff0c\uff1b"  # each separates the names in a cell; also CJK's
    clip: str = "timm/resnet50_clip.openai"
    frames: int = setting(8, low=1, high=256)  # key frames of a video
    # .npy files with a row for each sample, in place of CLIP.
    image_embeddings: str | None = None
    text_embeddings: str | None = None
    # For a catalogue alone: a title is asked for by one of these numbers of its actors,
    seen: tuple[int, ...] = setting((1, 2, 3), low=1, high=MAX_ACTORS)
    wrong: float = setting(0.0, low=0, high=1)  # of which this fraction is replaced by strangers
