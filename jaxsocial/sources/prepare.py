"""Turns a user's files into a dataset. The same command continues where an earlier one ended."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxsocial.data.folds import stored_splits, without_copies
from jaxsocial.data.store import codec
from jaxsocial.data.store.reader import Dataset, is_dataset
from jaxsocial.data.store.writer import DatasetWriter, check_destination, explained
from jaxsocial.errors import UserError, unknown
from jaxsocial.runtime import signals
from jaxsocial.runtime.paths import children, is_bucket, resolved, to_path
from jaxsocial.runtime.progress import log
from jaxsocial.sources import FORMATS, import_format
from jaxsocial.sources.cache_keys import stamp
from jaxsocial.sources.common.listing import Contents
from jaxsocial.sources.job import KEY, Job, Share, read_share, use_own_devices

MAX_NAMED = 20  # of the classes that a split lacks
_WITHOUT_SOURCE = ("synthetic",)


def prepare(
    format: str,
    source: str | Path | None,
    out: str | Path,
    options: Mapping[str, Any],
    overwrite: bool = False,
) -> dict[str, Any]:
    """Writes the dataset `out` and describes it. Cheap checks come before any network loads.

    While other shares are unfinished, it gives the numbers of `clips` and of those `finished`.
    """
    path = _source(format, source)
    options = dict(options)
    share, draft = read_share(options.pop(KEY, None)), DatasetWriter(resolved(out))
    # A share may find the dataset that the others have made; a killed join, the one that it has.
    if not draft.is_publishing() and not (share.total > 1 and is_dataset(draft.path)):
        check_destination(draft.path, overwrite)
    use_own_devices()
    with signals.handled(_stop), explained(draft.path), _own(draft, share):
        contents = _read(format, path, options)
        stamps = stamp(format, path, options, contents, draft.path)
        finished = Job(draft, share, contents, stamps, overwrite).run()
    if finished is not None:
        return {"path": str(draft.path), "clips": len(stamps.each), "finished": finished}
    if not children(draft.parts.folder):
        draft.remove()
    dataset = Dataset(draft.path)
    _warn_of_parted_copies(dataset)
    return dataset.describe() | {"missing_classes": _missing_classes(dataset)}


def _warn_of_parted_copies(dataset: Dataset) -> None:
    kept = without_copies(dataset, stored_splits(dataset.index))
    if parted := len(dataset) - sum(map(len, kept.values())):
        log.warning(
            f"{parted:,} of the source's held-out clips are copies of clips in another of its "
            "splits. They will not be scored."
        )


def _missing_classes(dataset: Dataset) -> dict[str, dict[str, list[str]]]:
    """Says which classes each split lacks, and returns the first of them by split and group."""
    missing = dataset.missing_classes()
    for split, groups in missing.items():
        for group, names in groups.items():
            more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
            groups[group] = names[:MAX_NAMED]
            log.warning(
                f"The {split} split is missing these classes of '{group}': "
                f"{', '.join(groups[group])}{more}."
            )
    return missing


def _source(format: str, source: str | Path | None) -> Path | None:
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    path = None if source is None else to_path(source)
    if format in _WITHOUT_SOURCE:
        if path is not None:
            raise UserError(f"The format '{format}' takes no source, got '{source}'.")
    elif path is None:
        raise UserError(f"The format '{format}' needs a source: a file or folder to read.")
    elif is_bucket(path):
        raise UserError(f"{source}: A source must be on a disk. Copy it, or mount the bucket.")
    elif not path.exists():
        raise UserError(f"{source} does not exist. Check the path of the source.")
    return path


def _read(format: str, source: Path | None, options: Mapping[str, Any]) -> Contents:
    try:
        contents = import_format(format).read(source, options)
    except PermissionError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    codec.check_schema(contents.schema)
    return contents


def _stop(number: int) -> None:
    raise signals.ending(number)


@contextmanager
def _own(draft: DatasetWriter, share: Share) -> Iterator[None]:
    """Holds a share. If the work ends early, it says what is kept."""
    with draft.held(share.name, wait=False):
        try:
            yield
        except BaseException:
            if children(draft.parts.folder):
                log.info(f"The finished clips are in {draft.folder}. The same command continues.")
            raise
