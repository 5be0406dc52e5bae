"""One process of `prepare`: its shard of the clips, and the join if it finishes last."""

import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxsocial.data.store.finalize import OWNER, Fingerprint
from jaxsocial.data.store.parts import Place
from jaxsocial.data.store.reader import MANIFEST
from jaxsocial.data.store.writer import DatasetWriter, Entry, check_destination
from jaxsocial.errors import UserError
from jaxsocial.runtime import LOCAL_DEVICES, PROCESS, PROCESSES
from jaxsocial.runtime.progress import log
from jaxsocial.sources.cache_keys import CacheKeys, footage_digests
from jaxsocial.sources.common.assign_splits import with_copies_together
from jaxsocial.sources.common.listing import Contents

KEY = "shard"

_SOURCES = "sources"  # the manifest's key for the digest of all that the dataset was made of


class Shard(NamedTuple):
    """One of `total` parts of a source, which processes prepare side by side."""

    number: int
    total: int

    @property
    def name(self) -> str:
        """Returns the name of the shard's lock and files."""
        return f"{self.number}-of-{self.total}"

    def indices(self, clips: int) -> range:
        """Returns its entries: one run of them, so that the join can keep the shard's files."""
        return range(clips * self.number // self.total, clips * (self.number + 1) // self.total)


def read_shard(value: object) -> Shard:
    """Returns the shard of `shard=I/N`, divided among the processes of the environment."""
    outer = inner = Shard(0, 1)
    if value is not None:
        outer = _parse(str(value), f"'{KEY}' must be I/N")
    if processes := os.environ.get(PROCESSES, "").strip():
        inner = _parse(
            f"{os.environ.get(PROCESS, '')}/{processes}", f"{PROCESS}/{PROCESSES} must be I/N"
        )
    return Shard(outer.number * inner.total + inner.number, outer.total * inner.total)


def _parse(text: str, rule: str) -> Shard:
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"{rule}, with I from 0 to N - 1, such as 0/4; got '{text}'.")
    return Shard(int(match[1]), int(match[2]))


def select_local_devices() -> None:
    """Limits JAX to this process's devices, which the distributed runtime would otherwise do."""
    if devices := os.environ.get(LOCAL_DEVICES, "").strip():
        import jax

        jax.config.update("jax_cuda_visible_devices", devices)
        jax.config.update("jax_rocm_visible_devices", devices)


class PrepareJob:
    """A job that writes the unfinished entries of a shard, and joins all shards if it can."""

    def __init__(
        self,
        writer: DatasetWriter,
        shard: Shard,
        contents: Contents,
        keys: CacheKeys,
        overwrite: bool,
    ) -> None:
        self.writer, self.shard, self.contents = writer, shard, contents
        self.keys, self.overwrite = keys, overwrite

    def run(self) -> int | None:
        """Returns None once the dataset exists, and otherwise the number of finished clips."""
        writer, entry_keys = self.writer, self.keys.entries
        if writer.is_publishing():
            with writer.held(OWNER, wait=True):
                if writer.recover() and self._dataset_exists() and not self.overwrite:
                    writer.discard()
        finished = writer.parts.look()
        if self._dataset_exists() and not self.overwrite:
            return None
        if not writer.is_publishing():
            check_destination(writer.path, self.overwrite)
        if unused := len(finished.keys() - entry_keys):
            log.warning(
                f"{unused:,} clips in {writer.folder} were made with other options or of other "
                "files. They are not used, and are deleted when the dataset is complete."
            )
        shard_indices = self.shard.indices(len(entry_keys))
        indices = [index for index in shard_indices if entry_keys[index] not in finished]
        if done := len(shard_indices) - len(indices):
            log.info(f"Continuing: {done:,} of {len(shard_indices):,} clips are finished.")
        # Where all records pass through here in order, they need not be read again.
        fingerprint = Fingerprint(self.contents.schema) if len(indices) == len(entry_keys) else None
        if indices:
            entries = self._keyed_entries(indices)
            writer.write(self.shard.name, self.contents.schema, entries, len(indices), fingerprint)
        return self._join(fingerprint)

    def _keyed_entries(self, indices: list[int]) -> Iterator[tuple[str, Entry]]:
        splits = self.keys.splits
        for index, entry in zip(indices, self.contents.entries(indices), strict=True):
            assert splits is None or splits[index] == entry.split, f"The origin of {entry.name}"
            yield self.keys.entries[index], entry

    def _join(self, fingerprint: Fingerprint | None) -> int | None:
        writer, entry_keys = self.writer, self.keys.entries
        locations = writer.parts.look()
        if locations.keys() >= set(entry_keys) or writer.is_publishing():
            with writer.held(OWNER, wait=True):
                writer.recover()
                locations = writer.parts.look()
                if locations.keys() >= set(entry_keys):
                    self._publish([locations[key] for key in entry_keys], fingerprint)
                    writer.discard()
                    return None
        finished = sum(key in locations for key in entry_keys)
        if self._dataset_exists() and not (self.overwrite and finished):
            return None
        if self.shard.total == 1:
            raise UserError(f"Clips vanished from {writer.folder}. Run the same command again.")
        log.info(
            f"This share is finished, and {finished:,} of all {len(entry_keys):,} clips are. The "
            "last share to finish makes the dataset; so does this command without "
            f"'{KEY}', run alone."
        )
        return finished

    def _publish(self, locations: list[Place], fingerprint: Fingerprint | None) -> None:
        contents, rows = self.contents, [location.row for location in locations]
        pairs = zip(rows, footage_digests(contents), strict=True)
        digests = np.array([(row.content, footage or row.content) for row, footage in pairs], "u8")
        source_splits = self.keys.splits or [location.part.split for location in locations]
        splits = with_copies_together(contents.items, digests) or source_splits
        fingerprint = fingerprint if splits == source_splits else None  # it covers the splits
        notes = {_SOURCES: self.keys.dataset}
        self.writer.publish(
            contents.schema, locations, splits, digests, fingerprint, self.overwrite, notes
        )

    def _dataset_exists(self) -> bool:
        """Tells whether the dataset exists, and was made of these same sources and options."""
        try:
            manifest = json.loads((self.writer.path / MANIFEST).read_bytes())
        except (OSError, ValueError):
            return False
        return manifest.get(_SOURCES) == self.keys.dataset
