"""The `model` section of a subspace config."""

from dataclasses import dataclass
from typing import Literal

from jaxsocial.config.fields import naming, setting


@dataclass(frozen=True)
class SubspaceConfig:
    """The settings of subspace encoding. The defaults follow the paper."""

    name: str = "subspace"
    views: tuple[str, ...] | None = naming()  # None: all
    bins: int = setting(0, low=0, high=64)  # quantile bins of a feature; 0: standardise it
    most_codes: int = setting(2048, low=1)  # many features get fewer bins, to stay within this

    width: int = setting(512, low=1, high=16_384)  # of h
    decoder: tuple[int, ...] = setting((1024,), low=1, high=16_384)  # hidden layers; none: linear
    keep_lengths: bool = False  # a loss that keeps the rebuilt views as long as h
    fit_steps: int = setting(20, low=1, high=10_000)

    graph: bool = setting(True, per_run=True)  # false: the identity
    threshold: float = setting(0.4, low=0, high=1, traced=True)
    neighbour_share: float = setting(0.2, low=0, high=0.99, traced=True)
    edges_per_label: int = setting(32, low=2)  # on average; beyond, the weakest are left out
    label_vectors: Literal["auto", "learned"] = "auto"  # auto: the dataset's, if it has any
    label_width: int = setting(300, low=1, high=16_384)  # of learned vectors
    gcn: tuple[int, ...] = setting((1024,), low=1, high=16_384)  # hidden layers

    # joint: labels shape the training h, and the classifiers learn on it.
    # refit: then the classifiers learn again, on h as it is fitted without labels.
    # label_free: as refit, but labels never shape h.
    training: Literal["joint", "refit", "label_free"] = "joint"
    refit_share: float = setting(0.5, low=0.01, high=0.99)  # of all steps
    label_weight: float = setting(0.01, low=0, traced=True)  # of the labels' pull on h

    # Beyond the paper, as are `bins`, `keep_lengths` and the stage that refits.
    prototypes: int = setting(0, low=0, high=65_536)  # classifiers read h's nearness to each
    sparse_gain: float = setting(4.0, low=0, traced=True)  # of h beside them, times sparsity^2
    unit: bool = False  # classify h's direction: a new or partial example's h is shorter
    bias: bool = False
    noise: float = setting(0.0, low=0, traced=True)  # on each entry of h, whose length is about 1
    dropout: float = setting(0.0, low=0, high=0.99, traced=True)  # of the prototypes
