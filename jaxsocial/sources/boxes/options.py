"""What users can say about their files of boxes."""

from dataclasses import dataclass, field

from jaxsocial.config.fields import setting


@dataclass(frozen=True)
class BoxColumns:
    """The table's own names. Empty: one of the usual names. None: the table has no such column."""

    path: str | None = ""
    frame: str | None = ""
    time: str | None = ""  # in place of the frame
    x1: str | None = ""
    y1: str | None = ""
    x2: str | None = ""
    y2: str | None = ""
    centre_x: str | None = ""
    centre_y: str | None = ""
    width: str | None = ""
    height: str | None = ""
    image_width: str | None = ""
    image_height: str | None = ""
    track: str | None = ""
    other: str | None = ""  # the track of a pair's second person
    category: str | None = ""
    score: str | None = ""


@dataclass(frozen=True)
class BoxFilters:
    """The keys that have the same name in every command that reads boxes."""

    first_frame: int | None = setting(None, low=0, high=10**9)  # None: as usual in the format
    min_score: float | None = None  # None: untracked boxes need 0.5, and tracked ones all stay
    person: tuple[str, ...] = ()  # the categories of people, by name or number
    coco_images: str | None = None  # an annotation file that names a COCO result list's images


@dataclass(frozen=True)
class BoxOptions(BoxFilters):
    columns: BoxColumns = field(default_factory=BoxColumns)
