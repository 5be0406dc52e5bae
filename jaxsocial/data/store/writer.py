"""Writes a dataset so that it appears at its path whole or not at all.

Records first go into parts in a folder beside the path. `publish` then moves them into place.
"""

import errno
import itertools
import json
import os
import re
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from jaxsocial.data.copies import Digests, content_digest
from jaxsocial.data.records import SPLITS, Record, Scene, Schema
from jaxsocial.data.store import codec, finalize, reader
from jaxsocial.data.store.parts import PartFolder, PartWriter, Place, Row
from jaxsocial.data.store.reader import MANIFEST, is_dataset
from jaxsocial.errors import UserError, unknown
from jaxsocial.runtime.paths import InUse, children, is_bucket, locked, remove, write_whole
from jaxsocial.runtime.progress import progress

SUFFIX = ".partial-jaxsocial"
# Parts are finished after a tenth of the time so far, within these bounds. So a kill costs little,
# and a long job does not leave countless files.
SAVE_SECONDS = (1.0, 60.0)
# gcsfuse answers with the first, or with the second for more files than its rename-dir-limit.
_CANNOT_RENAME = (errno.ENOTSUP, errno.EMFILE, errno.ENOSYS, errno.EXDEV, errno.EPERM)
_FILES = {MANIFEST, reader.INDEX, reader.LABELS, reader.TABLES}
_FILES |= {"dataset_info.json", "features.json"}
_SHARD = re.compile(rf"scenes-({'|'.join(SPLITS)})\.array_record-\d{{5}}-of-\d{{5}}")


class Entry(NamedTuple):
    """A record to write, with its name, its split and the group that it must stay with."""

    name: str
    split: str
    group: str  # empty where the source gives none
    scene: Record  # or views


def check_destination(path: Path, overwrite: bool) -> None:
    """Refuses a path that is neither new, nor an empty folder, nor a dataset to `overwrite`."""
    if is_bucket(path) and not str(path).startswith("gs://"):
        raise UserError(f"{path}: A dataset can only be read from a disk or gs://. Choose one.")
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not is_dataset(path):
        raise UserError(f"{path} exists and is not a jaxsocial dataset. Choose another path.")
    if not overwrite:
        raise UserError(f"The dataset {path} exists. Choose another path, or pass --overwrite.")
    if others := sorted(file for file in path.iterdir() if not _is_dataset_file(file)):
        raise UserError(f"{others[0]} would be lost with the dataset. Move it out first.")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns the system's errors into a message. ArrayRecord gives their text, but no number."""
    try:
        yield
    except OSError as error:
        cause = str(error)
        if any(os.strerror(number) in cause for number in (errno.ENOSPC, errno.EDQUOT)):
            cause = "No space left on the disk. Free some, and run the same command again."
        raise UserError(f"Cannot write the dataset {path}: {cause}") from error


def _is_dataset_file(file: Path) -> bool:
    return file.name in _FILES or bool(_SHARD.fullmatch(file.name))


def _renames_folders(folder: Path) -> bool:
    if is_bucket(folder):
        return False
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (probe := Path(scratch, "before")).mkdir()
        (probe / "file").touch()
        try:
            probe.rename(Path(scratch, "after"))
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            return False
    return True


class DatasetWriter:
    """A dataset under construction, in a folder beside `path` that `tag` can make unique.

    Several processes may `write` at once. The other methods are for one process at a time.
    """

    def __init__(self, path: Path, tag: str = "") -> None:
        self.path = path
        self.folder = path.parent / (path.name + tag + SUFFIX)
        self.parts = PartFolder(self.folder / "parts")
        self._moves, self._old = self.folder / "moves.json", self.folder / "old"

    @cached_property
    def _staging(self) -> Path:
        """The folder where the dataset is assembled: beside its path, to be renamed later.

        A bucket cannot rename a folder, even when it is mounted as a disk. There the dataset is
        assembled in place, and the manifest arrives last.
        """
        return self.folder / "new" if _renames_folders(self.folder) else self.path

    @contextmanager
    def held(self, name: str, wait: bool) -> Iterator[None]:
        """Holds the lock called `name`. If another process has it, waits or raises `InUse`."""
        with ExitStack() as stack:
            stack.callback(self._remove_if_empty)
            for attempt in itertools.count():
                try:
                    stack.enter_context(locked(self.folder, f"{name}.lock"))
                    break
                except InUse:
                    if not wait:
                        raise
                except (FileNotFoundError, FileExistsError):  # another has just removed the folder
                    if attempt > 2:
                        raise
                time.sleep(0.1)
            yield

    def is_publishing(self) -> bool:
        """Returns whether a process is moving parts into the dataset, or was killed doing so."""
        return self._moves.exists()

    def write(
        self,
        owner: str,
        schema: Schema,
        stamped: Iterable[tuple[str, Entry]],
        total: int,
        fingerprint: finalize.Fingerprint | None = None,
    ) -> None:
        """Checks and encodes entries into parts. However it ends, finished entries are kept.

        Args:
            owner: a name for this process's parts, which is the same when it starts again.
            schema: what every entry must fit.
            stamped: the entries, each after its stamp (see `parts`).
            total: their number, for the progress bar.
            fingerprint: a running hash to add each record to, which saves reading it again.
        """
        self.parts.remove_unfinished(owner)
        opened: dict[str, PartWriter] = {}
        began = saved = time.monotonic()
        shortest, longest = SAVE_SECONDS
        try:
            with progress("Preparing clips", total) as advance:
                for stamp, entry in stamped:
                    row, record = _encode(stamp, entry, schema)
                    if entry.split not in opened:
                        opened[entry.split] = PartWriter(self.parts, owner, entry.split)
                    opened[entry.split].write(row, record)
                    if fingerprint:
                        fingerprint.add(entry.split, record)
                    now = time.monotonic()
                    if now - saved >= min(max((now - began) / 10, shortest), longest):
                        _finish(opened)
                        saved = time.monotonic()
                    advance()
            _finish(opened)
        finally:
            for part in opened.values():
                with suppress(OSError):  # the first error is the one to report
                    part.finish()

    def publish(
        self,
        schema: Schema,
        locations: Sequence[Place],
        splits: Sequence[str],
        digests: Digests,
        fingerprint: finalize.Fingerprint | None,
        overwrite: bool,
        notes: Mapping[str, Any],
    ) -> None:
        """Makes the dataset out of the records at `locations`, in that order.

        Args:
            schema: the dataset's schema.
            locations: where each record lies among the parts.
            splits: each record's split.
            digests: each record's digests (see `copies`).
            fingerprint: the hash of these records, or None to compute it from the parts.
            overwrite: whether to replace a dataset at the path.
            notes: further entries for the manifest.
        """
        if not locations:
            raise UserError("There are no clips to write.")
        self.parts.remove_unfinished(finalize.OWNER)
        shards = finalize.make_shards(self.parts, locations, splits)
        manifest: dict[str, Any] = {
            "format_version": reader.FORMAT_VERSION,
            "fingerprint": str(
                fingerprint or finalize.read_fingerprint(self.parts, shards, splits, schema)
            ),
            "schema": schema.to_json(),
            "shards": {
                split: [len(part.rows) for part in split_parts]
                for split, split_parts in shards.items()
            },
        }
        moves = {
            part.name: name
            for split, split_parts in shards.items()
            for part, name in zip(
                split_parts, reader.shard_names(split, len(split_parts)), strict=True
            )
        }
        with tempfile.TemporaryDirectory(prefix="jaxsocial-metadata-") as local:
            finalize.write_tfds_metadata(Path(local), schema, shards)
            finalize.write_index(
                Path(local), [location.row for location in locations], splits, digests
            )
            reader.write_tables(Path(local), schema)
            metadata = sorted(Path(local).iterdir())
            files = {file.name: reader.file_checksum(file, is_shard=False) for file in metadata}
            for part, name in moves.items():
                files[name] = reader.file_checksum(self.parts.file(part), is_shard=True)
            check_destination(self.path, overwrite)  # hours may have passed
            self._assemble(moves, metadata)
        manifest |= {**notes, "files": files}
        manifest["checksum"] = reader.manifest_checksum(manifest)
        write_whole(self._staging / MANIFEST, json.dumps(manifest, indent=2))
        if self._staging != self.path:
            if self.path.exists():
                self.path.rename(self._old)
            self._staging.rename(self.path)

    def recover(self) -> bool:
        """Undoes an interrupted `publish`. Returns whether one began and a dataset is there."""
        if not self.is_publishing():
            return False
        if self._staging != self.path or not is_dataset(self.path):
            for part, name in json.loads(self._moves.read_bytes()).items():
                if (self._staging / name).exists() and not self.parts.file(part).exists():
                    (self._staging / name).rename(self.parts.file(part))
            self._empty_staging()
        if self._old.exists() and not self.path.exists():
            self._old.rename(self.path)
        remove(self._old)
        self._moves.unlink()
        return is_dataset(self.path)

    def discard(self) -> None:
        """Deletes all but the locks. The list of moves goes last, as it marks unfinished work."""
        for path in (self.parts.folder, self._old, self._moves):
            remove(path)

    def remove(self) -> None:
        """Deletes the whole temporary folder."""
        with suppress(OSError):  # other processes may be doing the same
            remove(self.folder)

    def _remove_if_empty(self) -> None:
        if not is_bucket(self.folder):
            with suppress(OSError):
                self.folder.rmdir()

    def _assemble(self, moves: dict[str, str], metadata: list[Path]) -> None:
        write_whole(self._moves, json.dumps(moves))
        self._empty_staging()
        self._staging.mkdir(parents=True, exist_ok=True)
        for file in metadata:  # first: a bucket has no folder to move into until it holds a file
            (self._staging / file.name).write_bytes(file.read_bytes())
        for part, name in moves.items():
            self.parts.file(part).rename(self._staging / name)

    def _empty_staging(self) -> None:
        (self._staging / MANIFEST).unlink(missing_ok=True)
        for file in children(self._staging):
            if self._staging != self.path or _is_dataset_file(file):
                file.unlink()


def _encode(stamp: str, entry: Entry, schema: Schema) -> tuple[Row, bytes]:
    name, split, group, record = entry
    if split not in SPLITS:
        raise unknown("split", split, SPLITS, name)
    codec.check(name, record, schema)
    counts, classes = codec.index_counts(record), codec.true_classes(record, schema)
    seconds = float(record.seconds) if isinstance(record, Scene) else 0.0
    row = Row(stamp, name, group, counts, classes, seconds, content_digest(name, record))
    return row, codec.encode(name, group, record, schema)


def _finish(opened: dict[str, PartWriter]) -> None:
    while opened:
        opened.popitem()[1].finish()
