"""The keys of `prepare multiview`."""

from dataclasses import dataclass, field
from typing import Literal

from jaxsocial.config.fields import setting
from jaxsocial.sources.common.label_words import WordOptions
from jaxsocial.sources.common.listing import SplitOptions


@dataclass(frozen=True)
class MultiviewOptions(SplitOptions, WordOptions):
    """The keys of `prepare multiview`."""

    # For each view: columns (`0-63,70`), an array (`x1`), or columns of an array (`x1:0-63`).
    views: dict[str, str] = field(default_factory=dict, metadata={"example": "NAME"})
    # ARFF: an XML file, attributes' names, or how many of the last. Otherwise an array's name.
    labels: tuple[str, ...] = ()
    multi_label: bool = False  # even where every sample has one label
    samples: Literal["auto", "rows", "columns"] = "auto"  # which axis of the arrays they are

    test_file: str | None = None
    # The defaults of these two differ from those of other formats.
    test: float = setting(0.2, low=0, high=0.5)
    validation: float = setting(0.0, low=0, high=0.5)
    folds: int = setting(0, low=0, high=1000)  # random groups, for `data.fold`
