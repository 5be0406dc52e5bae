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
from jaxsocial.sources.cache_keys import cache_keys
from jaxsocial.sources.common.listing import Contents
from jaxsocial.sources.job import KEY, PrepareJob, Shard, read_shard, select_local_devices

MAX_NAMED = 20  # of the classes that a split lacks
_WITHOUT_SOURCE = ("synthetic",)


def prepare(
    format: str,
    source: str | Path | None,
    out: str | Path,
    options: Mapping[str, Any],
    overwrite: bool = False,
) -> dict[str, Any]:
    """Writes the dataset `out` and returns its description.

    Cheap checks come before any network loads. While other shards are unfinished, the result has
    only `path`, and the numbers of `clips` and of those `finished`.

    Args:
        format: One of `FORMATS`.
        source: The file or folder to read, or None for `synthetic`.
        out: The dataset's folder.
        options: The format's keys, and `shard`.
        overwrite: Whether to replace an existing dataset once the new one is complete.
    """
    path = _source(format, source)
    options = dict(options)
    shard, writer = read_shard(options.pop(KEY, None)), DatasetWriter(resolved(out))
    # The dataset may exist already if the other shards made it, or a join was killed late.
    if not writer.is_publishing() and not (shard.total > 1 and is_dataset(writer.path)):
        check_destination(writer.path, overwrite)
    select_local_devices()
    with signals.handled(_stop), explained(writer.path), _holding_shard(writer, shard):
        contents = _read(format, path, options)
        keys = cache_keys(format, path, options, contents, writer.path)
        finished = PrepareJob(writer, shard, contents, keys, overwrite).run()
    if finished is not None:
        return {"path": str(writer.path), "clips": len(keys.entries), "finished": finished}
    if not children(writer.parts.folder):
        writer.remove()
    dataset = Dataset(writer.path)
    _warn_of_leaked_copies(dataset)
    return dataset.describe() | {"missing_classes": _missing_classes(dataset)}


def _warn_of_leaked_copies(dataset: Dataset) -> None:
    kept = without_copies(dataset, stored_splits(dataset.index))
    if leaked := len(dataset) - sum(map(len, kept.values())):
        log.warning(
            f"{leaked:,} of the source's held-out clips are copies of clips in another of its "
            "splits. They will not be scored."
        )


def _missing_classes(dataset: Dataset) -> dict[str, dict[str, list[str]]]:
    """Logs which classes each split lacks, and returns the first of them by split and group."""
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
def _holding_shard(writer: DatasetWriter, shard: Shard) -> Iterator[None]:
    """Locks a shard. If the work ends early, logs where the finished clips are."""
    with writer.held(shard.name, wait=False):
        try:
            yield
        except BaseException:
            if children(writer.parts.folder):
                log.info(f"The finished clips are in {writer.folder}. The same command continues.")
            raise
