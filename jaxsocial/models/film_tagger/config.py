"""The `model` section of a film tagger's config, and the numbers of its random streams."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Literal

from jaxsocial.config.fields import setting

TITLE = "title"  # the label group that the catalogue describes


class Stream(IntEnum):
    """The random streams of a training step. Stored runs resume on these numbers."""

    HELD_OUT = auto()
    DROPS_VIEW = auto()
    DROPPED_VIEW = auto()
    IS_DRAWN = auto()
    TITLE = auto()
    COUNT = auto()
    CAST = auto()
    IS_WRONG = auto()
    WRONG_ACTOR = auto()
    CANDIDATES = auto()
    MASKED = auto()
    NEGATIVES = auto()


@dataclass(frozen=True)
class FilmTaggerConfig:
    """The film tagger's settings. The defaults are those of the preset film_tagger/default."""

    name: str = "film_tagger"

    tagger: bool = True  # stage 1
    standardize: bool = True
    width: int = setting(256, low=1, high=16_384)
    layers: int = setting(1, low=0, high=64)
    heads: int = setting(8, low=1, high=256)
    # Of the shared layer after the fusion. 0: none, and the classes are read off the fusion.
    hidden: int = setting(0, low=0, high=16_384)
    features: int = setting(64, low=1, high=16_384)  # of each level's two branches
    dropout: float = setting(0.3, low=0, high=0.99, traced=True)  # of the embeddings
    view_dropout: float = setting(0.3, low=0, high=1, traced=True)  # samples that lose one view

    similarity: Literal["triplet", "sphereface", "arcface"] = "triplet"
    similarity_weight: float = setting(0.4, low=0, high=1, traced=True)  # lambda
    triplet_margin: float = setting(0.2, low=0, traced=True)
    sphereface_margin: int = setting(4, low=1, high=8)
    sphereface_blend: float = setting(5.0, low=0, traced=True)  # the weight of the plain cosine
    arcface_margin: float = setting(0.5, low=0, high=1.5, traced=True)
    arcface_scale: float = setting(30.0, low=0, traced=True)
    held_out: float = setting(0.1, low=0, high=0.5, traced=True)  # to calibrate the titles' scores

    corrector: bool = True  # stage 2
    corrector_share: float = setting(0.25, low=0.01, high=0.99)  # of all steps
    evidence: bool = True  # the graph's own score, to which the transformer adds
    doubt: float = setting(0.1, low=1e-6, high=0.49, traced=True)  # P(a name is wrong)
    unshown: float = setting(0.05, low=0, high=0.9, traced=True)  # the least P(a new title)
    tokens: Literal["graph", "learned"] = "graph"
    candidates: int = setting(10, low=1, high=256)
    actors: int = setting(6, low=1, high=256)  # tokens
    corrector_width: int = setting(32, low=1, high=16_384)
    corrector_layers: int = setting(2, low=0, high=64)
    corrector_heads: int = setting(4, low=1, high=256)
    local: float = setting(0.5, low=0, high=1, traced=True)  # the fraction of local heads
    masked: float = setting(0.3, low=0, high=1, traced=True)  # the fraction of masked tokens
    negatives: int = setting(64, low=1, high=65_536)  # sampled against each masked node
    drawn: float = setting(0.5, low=0, high=1, traced=True)  # questions made from the catalogue
    wrong: float = setting(0.15, low=0, high=1, traced=True)  # names replaced in training
    # The most titles that are listed from the filmographies of a sample's actors.
    reach: int = setting(4096, low=1, high=1 << 20)
    training_reach: int = setting(128, low=1, high=1 << 20)
