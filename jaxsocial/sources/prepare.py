"""Turns a user's files into a dataset."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from jaxsocial.data.store import Dataset, check_destination, write_dataset
from jaxsocial.errors import UserError, unknown

# Each is a module here with `read(source, options) -> Contents`, imported only when it is used.
FORMATS = (
    "videos",
    "boxes",
    "features",
    "ut_interaction",
    "volleyball",
    "collective",
    "pisc",
    "pair_lists",
    "films",
    "multiview",
    "video_views",
    "synthetic",
)
_WITHOUT_SOURCE = ("synthetic",)


def prepare(
    format: str,
    source: str | Path | None,
    out: str | Path,
    options: Mapping[str, Any],
    overwrite: bool = False,
) -> dict[str, Any]:
    """Writes the dataset `out` and describes it. Cheap checks come before any network loads."""
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    path = None if source is None else Path(source).expanduser()
    if format in _WITHOUT_SOURCE:
        if path is not None:
            raise UserError(f"The format '{format}' takes no source, got '{source}'.")
    elif path is None:
        raise UserError(f"The format '{format}' needs a source: a file or folder to read.")
    elif not path.exists():
        raise UserError(f"{source} does not exist. Check the path of the source.")
    out = Path(out).expanduser()
    check_destination(out, overwrite)
    reader = import_module(f"jaxsocial.sources.{format}")
    try:
        schema, names, entries = reader.read(path, options)
    except PermissionError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    write_dataset(out, schema, entries(range(len(names))), total=len(names), overwrite=overwrite)
    return Dataset(out).describe()
