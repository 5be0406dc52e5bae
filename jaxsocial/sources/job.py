"""One process's work: the unfinished clips of its share, and the join if it is the last."""

import json
from collections.abc import Iterator

import numpy as np

from jaxsocial.data.dataset import MANIFEST
from jaxsocial.data.draft import Draft, Entry, check_destination
from jaxsocial.data.join import OWNER, Fingerprint
from jaxsocial.data.parts import Place
from jaxsocial.errors import UserError
from jaxsocial.progress import log
from jaxsocial.sources.listing import Contents
from jaxsocial.sources.shares import KEY, Share
from jaxsocial.sources.splits import with_copies_together
from jaxsocial.sources.stamps import Stamps, footage_digests

_SOURCES = "sources"  # the manifest's key for the stamp of all that the dataset was made of


class Job:
    def __init__(
        self, draft: Draft, share: Share, contents: Contents, stamps: Stamps, overwrite: bool
    ) -> None:
        self.draft, self.share, self.contents = draft, share, contents
        self.stamps, self.overwrite = stamps, overwrite

    def run(self) -> int | None:
        """None once the dataset is there, and else the number of clips that are finished."""
        draft, each = self.draft, self.stamps.each
        if draft.is_publishing():
            with draft.held(OWNER, wait=True):
                if draft.recover() and self._is_there() and not self.overwrite:
                    draft.discard()
        found = draft.parts.look()
        if self._is_there() and not self.overwrite:
            return None
        if not draft.is_publishing():
            check_destination(draft.path, self.overwrite)
        if unused := len(found.keys() - each):
            log.warning(
                f"{unused:,} clips in {draft.folder} were made with other options or of other "
                "files. They are not used, and are deleted when the dataset is complete."
            )
        own = self.share.places(len(each))
        places = [place for place in own if each[place] not in found]
        if len(places) < len(own):
            log.info(f"Continuing: {len(own) - len(places):,} of {len(own):,} clips are finished.")
        # Where all records pass through here in order, they need not be read again.
        fingerprint = Fingerprint(self.contents.schema) if len(places) == len(each) else None
        if places:
            stamped = self._stamped(places)
            draft.write(self.share.name, self.contents.schema, stamped, len(places), fingerprint)
        return self._join(fingerprint)

    def _stamped(self, places: list[int]) -> Iterator[tuple[str, Entry]]:
        splits = self.stamps.splits
        for place, entry in zip(places, self.contents.entries(places), strict=True):
            assert splits is None or splits[place] == entry.split, f"The origin of {entry.name}"
            yield self.stamps.each[place], entry

    def _join(self, fingerprint: Fingerprint | None) -> int | None:
        draft, each = self.draft, self.stamps.each
        found = draft.parts.look()
        if found.keys() >= set(each) or draft.is_publishing():
            with draft.held(OWNER, wait=True):
                draft.recover()
                found = draft.parts.look()
                if found.keys() >= set(each):
                    self._publish([found[stamp] for stamp in each], fingerprint)
                    draft.discard()
                    return None
        finished = sum(own in found for own in each)
        if self._is_there() and not (self.overwrite and finished):
            return None
        if self.share.total == 1:
            raise UserError(f"Clips vanished from {draft.folder}. Run the same command again.")
        log.info(
            f"This share is finished, and {finished:,} of all {len(each):,} clips are. The last "
            f"share to finish makes the dataset; so does this command without '{KEY}', run alone."
        )
        return finished

    def _publish(self, places: list[Place], fingerprint: Fingerprint | None) -> None:
        contents, rows = self.contents, [place.row for place in places]
        pairs = zip(rows, footage_digests(contents), strict=True)
        digests = np.array([(row.content, footage or row.content) for row, footage in pairs], "u8")
        written = self.stamps.splits or [place.part.split for place in places]
        splits = with_copies_together(contents.items, digests) or written
        fingerprint = fingerprint if splits == written else None  # it covers the splits
        notes = {_SOURCES: self.stamps.whole}
        self.draft.publish(
            contents.schema, places, splits, digests, fingerprint, self.overwrite, notes
        )

    def _is_there(self) -> bool:
        """Whether the dataset exists, made of these very sources and options."""
        try:
            manifest = json.loads((self.draft.path / MANIFEST).read_bytes())
        except (OSError, ValueError):
            return False
        return manifest.get(_SOURCES) == self.stamps.whole
