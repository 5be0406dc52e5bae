"""Synthetic samples of two views, and a subspace model that trains on them in four steps."""

import numpy as np

from jaxsocial.data.records import LabelGroup, Schema, View, Views
from jaxsocial.data.store import Dataset, Entry, write_dataset

SCHEMA = Schema(
    {"tags": LabelGroup(("a", "b", "c", "never"), True), "kind": LabelGroup(("x", "y"), False)},
    0,
    0,
    "float32",
    views={"画面": View(5, most=2), "sound": View(3)},
)
CONFIG = (
    "subspace/paper",
    {
        "model.width": 4,
        "model.decoder": [6],
        "model.fit_steps": 3,
        "model.label_width": 3,
        "model.gcn": [5],
        "model.training": "refit",
        "model.keep_lengths": True,
        "model.prototypes": 7,
        "model.unit": True,
        "model.bias": True,
        "model.noise": 0.05,
        "model.dropout": 0.1,
        "train.batch_size": 8,
        "train.steps": 4,
    },
)


def record(number):
    """Every third has no sound, and some have no labels of a group."""
    rng = np.random.default_rng(number)
    tags = np.flatnonzero(rng.random(3) < [0.6, 0.4, 0.3])
    vectors = {"画面": rng.normal(len(tags), 1, (1 + number % 2, 5)).astype("f4")}
    vectors |= {"sound": rng.normal(50, 9, (1, 3)).astype("f4")} if number % 3 else {}
    kind = {"kind": np.array([number % 2])} if number % 5 else {}
    return Views(vectors, labels={"tags": tags} | kind)


def dataset(path):
    splits = ["train"] * 16 + ["validation"] * 4 + ["test"] * 4
    entries = [Entry(f"clip{n}", split, "", record(n)) for n, split in enumerate(splits)]
    write_dataset(path, SCHEMA, entries, total=len(entries))
    return Dataset(path)
