"""Supplies what datasets of format versions 1 and 2 lack. Their files are never changed.

Version 2 has no checksums of files, and its index has neither `seconds` nor `digests`. Version 1
also has no pairs, only one shard in each split, and no list of labels apart from the records.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsocial.data.copies import Digests, content_digest
from jaxsocial.data.records import Records
from jaxsocial.data.store import codec
from jaxsocial.runtime.progress import progress


def upgrade(manifest: dict[str, Any], index: dict[str, np.ndarray]) -> None:
    """Adds the missing entries to an old manifest and to the columns of its index."""
    index.setdefault("seconds", np.zeros(len(index["name"]), np.float32))
    if manifest["format_version"] == 1:
        index["pairs"] = index["frame_pairs"] = np.zeros_like(index["boxes"])
        sizes = Counter(index["split"].tolist())
        manifest.setdefault("shards", {split: [size] for split, size in sizes.items()})


def compute_digests(records: Records, names: Sequence[str]) -> Digests:
    """Returns the digests that an old index lacks, by reading every record."""
    content = np.empty(len(records), np.uint64)
    with progress("Looking for copies", len(records)) as advance:
        for row, name in enumerate(names):
            content[row] = content_digest(name, records[row])
            advance()
    return np.stack([content, content], axis=1)


def compute_classes(records: Records) -> list[list[int]]:
    """Returns the true classes of each record, by reading every record."""
    return [codec.true_classes(records[row], records.schema) for row in range(len(records))]
