"""What the film tagger reports beside its scores: further figures, and an answer's evidence."""

from typing import Any

import numpy as np

from jaxsocial.data.spec import BatchSpec
from jaxsocial.metrics.tagging import class_distances
from jaxsocial.models.figures import Example, Figure, Graph, Matrix, Node
from jaxsocial.models.film_tagger.config import TITLE, FilmTaggerConfig

SHOWN = 5  # candidates


def extra_metrics(inferred: dict[str, Any]) -> dict[str, float]:
    """Distances within and between classes, and the accuracy of simpler ways to name a title."""

    def with_truth(name: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        known, truth = inferred["labelled"][name], inferred["labels"][name]
        return values[known], (truth if truth.ndim == 1 else truth.argmax(1))[known]

    figures: dict[str, float] = {}
    for name, features in inferred["measured"]["features"].items():
        distances = class_distances(*with_truth(name, features))
        figures |= {f"{name}/{key}": value for key, value in distances.items()}
    for way, answers in inferred["measured"].get("answers", {}).items():
        if inferred["labelled"][TITLE].any():
            figures[f"{TITLE}/{way}_accuracy"] = float(np.equal(*with_truth(TITLE, answers)).mean())
    return figures


def explain(config: FilmTaggerConfig, spec: BatchSpec, example: Example) -> list[Figure]:
    outputs, schema = example.outputs, spec.schema
    if "support" not in outputs:
        return []
    titles = [schema.labels[TITLE].names[number] for number in outputs["candidates"][:SHOWN]]
    scores = np.stack([outputs["before"], outputs["after"]], axis=1)[:SHOWN]
    shown: list[Figure] = [
        Matrix(
            "Candidates",
            scores,
            "Each title's probability before and after the actors seen are counted.",
            titles,
            ["before", "after"],
        )
    ]
    if (seen := outputs["actors"] >= 0).any():
        nodes = [Node(str(n), "actor") for n in schema.tables["actors"][outputs["actors"][seen]]]
        pairs = np.argwhere(outputs["support"][:SHOWN, seen]).tolist()
        edges = [(actor, len(nodes) + title, 1.0) for title, actor in pairs]
        nodes += [
            Node(name, "title", float(p)) for name, p in zip(titles, scores[:, 1], strict=True)
        ]
        shown.append(Graph("Evidence", nodes, edges, "A line joins an actor seen to their title."))
    return shown
