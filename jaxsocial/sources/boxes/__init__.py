"""Boxes that users bring: tables, COCO JSON, MOT text and YOLO labels."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxsocial.sources.common.listing import Contents


def read(source: Path, values: Mapping[str, Any]) -> Contents:
    """Returns the clips of a table of boxes and labels."""
    # The formats that it builds on import this package for `given`.
    from jaxsocial.sources.boxes.labelled import read_labelled

    return read_labelled(source, values)
