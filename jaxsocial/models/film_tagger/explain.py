"""What the film tagger reports beside its scores: further metrics, and an answer's evidence."""

from typing import Any

import numpy as np

from jaxsocial.data.spec import BatchSpec
from jaxsocial.metrics import Metrics
from jaxsocial.metrics.tagging import class_distances
from jaxsocial.models.figures import Example, Figure, Graph, Matrix, Node
from jaxsocial.models.film_tagger.config import TITLE, FilmTaggerConfig

MAX_CANDIDATES = 5  # that the figures show


def extra_metrics(inferred: dict[str, Any]) -> Metrics:
    """Returns distances within and between classes, and the accuracy of simpler methods."""

    def with_truth(name: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        known, truth = inferred["labelled"][name], inferred["labels"][name]
        return values[known], (truth if truth.ndim == 1 else truth.argmax(1))[known]

    metrics: Metrics = {}
    for name, features in inferred["measured"]["features"].items():
        distances = class_distances(*with_truth(name, features))
        metrics |= {f"{name}/{key}": value for key, value in distances.items()}
    for method, answers in inferred["measured"].get("answers", {}).items():
        if inferred["labelled"][TITLE].any():
            metrics[f"{TITLE}/{method}_accuracy"] = float(
                np.equal(*with_truth(TITLE, answers)).mean()
            )
    return metrics


def explain(config: FilmTaggerConfig, spec: BatchSpec, example: Example) -> list[Figure]:
    """Returns the best titles before and after stage 2, and the actors that support them."""
    outputs, schema = example.outputs, spec.schema
    if "support" not in outputs:
        return []
    titles = [
        schema.labels[TITLE].names[number] for number in outputs["candidates"][:MAX_CANDIDATES]
    ]
    scores = np.stack([outputs["before"], outputs["after"]], axis=1)[:MAX_CANDIDATES]
    figures: list[Figure] = [
        Matrix(
            "Candidates",
            scores,
            "Each title's probability before and after the actors seen are counted.",
            titles,
            ["before", "after"],
        )
    ]
    if (is_actor := outputs["actors"] >= 0).any():
        nodes = [
            Node(str(n), "actor") for n in schema.tables["actors"][outputs["actors"][is_actor]]
        ]
        pairs = np.argwhere(outputs["support"][:MAX_CANDIDATES, is_actor]).tolist()
        edges = [(actor, len(nodes) + title, 1.0) for title, actor in pairs]
        nodes += [
            Node(name, "title", float(p)) for name, p in zip(titles, scores[:, 1], strict=True)
        ]
        figures.append(
            Graph("Evidence", nodes, edges, "A line joins an actor seen to their title.")
        )
    return figures
