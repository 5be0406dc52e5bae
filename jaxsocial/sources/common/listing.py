"""What every reader finds out about its clips before any of them is read."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jaxsocial.config.fields import leaves, setting
from jaxsocial.data.folds import Holdout
from jaxsocial.data.records import Schema
from jaxsocial.data.store.writer import SUFFIX, Entry
from jaxsocial.errors import UserError
from jaxsocial.runtime import paths

HELD_OUT_FRACTION = 0.15


class Origin(NamedTuple):
    """A record of all that decides an entry, besides its name, the options and the schema.

    An interrupted `prepare` keeps a finished entry for as long as its origin stays the same.
    """

    split: str
    files: Sequence[Path]  # files, or folders of frames
    # Such as group, labels, times and boxes, as JSON's types, dataclasses, arrays and paths.
    # A line number does not belong here: it changes when another line is deleted.
    facts: object
    # For an entry that is extracted from `files`: which part of them, and with which given boxes.
    # With the files' bytes it tells copies, whatever their names and the extraction's settings.
    footage: object = None


class Contents(NamedTuple):
    """A source as its reader returns it. Costly work waits until `entries` is called."""

    schema: Schema
    names: Sequence[str]  # of all entries
    entries: Callable[[Sequence[int]], Iterable[Entry]]  # for ascending indices of `names`
    # By index. None: every entry depends on all files under the source and the options' paths.
    origins: Callable[[int], Origin] | None = None
    items: Sequence["Item"] = ()  # of all entries, from `with_splits`, if the reader uses that

    @classmethod
    def of(
        cls,
        schema: Schema,
        items: Sequence["Item"],
        entries: Callable[[Sequence[int]], Iterable[Entry]],
        origins: Callable[[int], Origin] | None = None,
    ) -> "Contents":
        """Returns the contents with an entry for each of the `items` from `with_splits`."""
        return cls(schema, [item.name for item in items], entries, origins, items)


@dataclass(frozen=True)
class Item:
    """A clip as its source lists it."""

    name: str
    where: str  # the file and line, for messages
    labels: dict[str, tuple[str, ...] | None]  # class names for each label group; None: unknown
    split: str = ""  # as the user spelled it; empty: to be chosen
    group: str = ""
    holdout: Holdout | None = None  # how `with_splits` chose its split, if it did


@dataclass(frozen=True)
class SplitOptions:
    """The keys that say which clips to hold out, where the source has no splits."""

    validation: float = setting(HELD_OUT_FRACTION, low=0, high=0.5)
    test: float = setting(HELD_OUT_FRACTION, low=0, high=0.5)
    split_seed: int = setting(0, low=0)


@dataclass(frozen=True)
class ListingOptions(SplitOptions):
    """The keys of the formats whose labels and splits come from the user."""

    # For each label group.
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict, metadata={"example": "label"})
    multi_label: bool = False  # even where no clip has several labels


def changed_keys(options: object) -> list[str]:
    """Returns the dotted keys of the options that are not at their defaults."""
    defaults = {key: value for key, _, value in leaves(type(options)())}
    return [key for key, _, value in leaves(options) if value != defaults[key]]


def refuse_keys(options: object, keys: Collection[str], reason: str) -> None:
    """Refuses any of these keys, or sections of keys, that the user has set to no effect."""
    for key in changed_keys(options):
        if key in keys or key.partition(".")[0] in keys:
            raise UserError(f"'{key}' has no effect: {reason}. Leave it out.")


def natural(text: str) -> list[str | int]:
    """Returns a sort key that puts `clip2` before `clip10`, whatever the letter case."""
    parts = re.split(r"([0-9]{1,18})", text.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def children(folder: Path) -> list[Path]:
    """Returns a folder's entries in natural order, without hidden and system files."""
    hidden = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")
    visible = (
        path
        for path in paths.children(folder)
        # The suffix marks a dataset that is being written.
        if not path.name.startswith(hidden) and not path.name.endswith(SUFFIX)
    )
    return sorted(visible, key=lambda path: natural(path.name))


def folded(text: str) -> str:
    """Returns a key that compares names regardless of letter case and Unicode form."""
    return unicodedata.normalize("NFC", text).casefold()


def spellings(texts: Iterable[str]) -> dict[str, str]:
    """Maps each `folded` text to its commonest spelling, in natural order."""
    counts = Counter(texts)
    commonest = {folded(text): text for text in sorted(counts, key=lambda t: (counts[t], t))}
    return {key: commonest[key] for key in sorted(commonest, key=lambda k: (natural(k), k))}
