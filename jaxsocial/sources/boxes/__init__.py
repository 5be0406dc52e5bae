"""Boxes that users bring: tables, COCO JSON, MOT text and YOLO labels."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxsocial.sources.common.listing import Contents


def read(source: Path, values: Mapping[str, Any]) -> Contents:
    """Returns the clips of a table of boxes and labels."""
    # Imported late, since `predict` and `prepare videos` need this package only for `given.py`.
    from jaxsocial.sources.boxes.labelled import read_labelled

    return read_labelled(source, values)
