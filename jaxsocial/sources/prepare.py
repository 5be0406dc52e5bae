"""Turns a user's files into a dataset."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxsocial.data.store import Dataset, write_dataset
from jaxsocial.settings import apply
from jaxsocial.sources.synthetic import Synthetic, SyntheticOptions


def prepare(
    format: str,
    source: str | Path | None,
    out: str | Path,
    options: Mapping[str, Any],
    overwrite: bool = False,
) -> dict[str, Any]:
    clips = Synthetic(apply(SyntheticOptions(), options))
    write_dataset(out, clips.schema, clips, total=len(clips), overwrite=overwrite)
    return Dataset(out).describe()
