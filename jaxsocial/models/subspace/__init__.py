"""Subspace encoding with a label graph (Jing, Li and Su): many labels from several views."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxsocial.data.layout import Layout
from jaxsocial.data.records import LabelGroup
from jaxsocial.graph.target import Target
from jaxsocial.metrics import Metrics, classification_metrics, label_ranking_metrics
from jaxsocial.models.contract import EXAMPLES, LabelCounts, Model, Stage
from jaxsocial.models.subspace.config import SubspaceConfig
from jaxsocial.models.subspace.explain import explain
from jaxsocial.models.subspace.label_graph import fit_labels
from jaxsocial.models.subspace.network import Subspace
from jaxsocial.models.subspace.targets import fit_scales

_CLASSIFIER = ("graph", "prototypes", "bias")


def _network(config: SubspaceConfig, layout: Layout, target: Target, _: Any = None) -> Subspace:
    return Subspace(config, layout, target)


def _stages(config: SubspaceConfig) -> tuple[Stage, ...]:
    """Equations 9 to 12: first h moves, then the decoders, then the GCN.

    Given h, the last two do not meet in the loss. So they share a turn, which saves a pass.
    """
    frozen = _CLASSIFIER if config.training == "label_free" else ()
    free = Stage(1 - config.refit_share, frozen, turns=((EXAMPLES,),))
    refit = Stage(config.refit_share, frozen=(EXAMPLES, "decoders"))
    return (free,) if config.training == "joint" else (free, refit)


def _fit(
    config: SubspaceConfig, layout: Layout, labels: LabelCounts, records: Iterable[Any]
) -> dict[str, np.ndarray]:
    return fit_labels(config, layout, labels) | fit_scales(config, layout, list(records))


def _metrics(scores: np.ndarray, truth: np.ndarray, group: LabelGroup) -> Metrics:
    ranking = label_ranking_metrics(scores, truth, group.multi)
    return ranking | classification_metrics(scores, truth, group.multi)


MODEL = Model(
    SubspaceConfig,
    _network,
    groups=(EXAMPLES, "decoders", *_CLASSIFIER),
    reads_views=True,
    stages=_stages,
    fit=_fit,
    example_width=lambda config: config.width,
    metrics=_metrics,
    explain=explain,
)
