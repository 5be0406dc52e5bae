"""A small synthetic dataset of films, and settings for a run of a few steps."""

import json
from pathlib import Path

import numpy as np

import jaxsocial
from jaxsocial.data.store import Dataset

CONFIG = (
    "film_tagger/default",
    {
        "model": {
            **{"width": 8, "heads": 2, "features": 4, "held_out": 0.3},
            **{"corrector_share": 0.5, "corrector_width": 6, "corrector_layers": 1},
            **{"candidates": 4, "actors": 3},
        },
        "train": {"steps": 4, "batch_size": 8, "checkpoint_every": 2, "log_every": 2},
    },
)
TITLES, SHOWN, ACTORS = 14, 4, 30


def casts(titles=TITLES, actors=ACTORS):
    random = np.random.default_rng(0)
    return [random.choice(actors, 2 + n % 5, replace=False).tolist() for n in range(titles)]


def sample(number):
    """Some lack an image, a text, actors or a label. Some images are two key frames."""
    random, title = np.random.default_rng(number), number % SHOWN
    image = random.normal(size=(1 + number % 2, 8)) + 3 * np.eye(8)[title]
    return {
        "image_embedding": image.tolist() if number % 7 else None,
        "text_embedding": (random.normal(size=5) + np.eye(5)[title]).tolist()
        if number % 3
        else None,
        "actors": [f"Actor {n}" for n in casts()[title][: number % 5]],
        "type": ("film", "series")[title % 2] if number != 5 else None,
        "genre": ["drama", "comedy", "war"][title // 2 : title],
        "title": f"Title {title}" if number != 6 else None,
        "split": "train" if number < 16 else ("validation", "test")[number % 8 // 4],
    }


def dataset(path):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    samples, catalogue = (path.with_name(f"{path.name}.{n}.json") for n in ("samples", "catalogue"))
    rows = [
        {"title": f"Title {number}", "cast": [f"Actor {n}" for n in cast]}
        for number, cast in enumerate(casts())
    ]
    catalogue.write_text(json.dumps(rows))
    samples.write_text(json.dumps([sample(number) for number in range(24)]))
    jaxsocial.prepare("films", samples, out=path, catalogue=catalogue)
    return Dataset(path)
