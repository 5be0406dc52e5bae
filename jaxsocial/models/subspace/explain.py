"""What `predict --render` shows of an answer."""

import numpy as np

from jaxsocial.data.spec import BatchSpec
from jaxsocial.models.figures import Bars, Example, Figure, Graph, Node
from jaxsocial.models.subspace.config import SubspaceConfig

MAX_LABELS = 16


def explain(config: SubspaceConfig, spec: BatchSpec, example: Example) -> list[Figure]:
    """Returns each view's reconstruction error, and the label graph around the best labels."""
    outputs, groups = example.outputs, spec.schema.labels
    errors = {
        name: float(outputs["view_errors"][name]) if outputs["view_present"][name] else None
        for name in spec.schema.views
        if name in outputs["view_errors"]
    }
    names = [name for group in groups.values() for name in group.names]
    scores = np.concatenate([outputs["scores"][name] for name in groups])
    best = np.argsort(-scores, kind="stable")[:MAX_LABELS].tolist()
    senders, receivers, weights = (example.buffers[k] for k in ("senders", "receivers", "weights"))
    links = np.isin(senders, best) & np.isin(receivers, best) & (senders != receivers)
    strongest = weights[links].max(initial=1e-9)
    edges = [
        (best.index(senders[e]), best.index(receivers[e]), float(weights[e] / strongest))
        for e in np.flatnonzero(links)
    ]
    return [
        Bars(
            "Reconstruction error",
            errors,
            "The share of each view that the fitted vector does not rebuild.",
        ),
        Graph(
            "Label graph",
            [Node(names[label], weight=float(scores[label])) for label in best],
            edges,
            "The best labels. A line joins two that often occur together in the training data.",
        ),
    ]
