"""Synthetic photos with labelled pairs, and a Dual-Glance that trains on them in four steps."""

from dataclasses import replace

import numpy as np

from jaxsocial.data.records import LabelGroup, Schema
from jaxsocial.data.store import Dataset, Entry, write_dataset
from jaxsocial.extract.given import given_scene

GROUP = LabelGroup(("kin", "work", "none"), False, "pair")
SCHEMA = Schema({"tie": GROUP}, 6, 4, "float32", pair_width=5)
CONFIG = (
    "dual_glance/pisc_boxes",
    {
        "model.parts": ["people", "boxes", "union", "image"],
        "model.width": 8,
        "model.box_width": 4,
        "model.first_share": 0.5,
        "model.pairs": 2,
        "model.dropout": 0.1,
        "train.batch_size": 8,
        "train.steps": 4,
    },
)


def photo(number):
    """Of one to four people and up to two objects. Some pairs are unlabelled, and some unlisted."""
    rng = np.random.default_rng(number)
    people, count = 1 + number % 4, 1 + number % 4 + number % 3
    pairs = np.transpose(np.triu_indices(people, 1))[: 4 + number % 5]
    corner = rng.uniform(0, 60, (count, 2))
    scene = given_scene(
        (200, 150 + number),
        [0],
        np.zeros(count),
        np.c_[corner, corner + rng.uniform(30, 90, (count, 2))],
        is_person=np.arange(count) < people,
        pairs=pairs,
        labels={"tie": rng.choice([-1, 0, 1, 2], len(pairs), p=[0.1, 0.6, 0.2, 0.1])},
    )
    shapes = {"box": (count, 6), "frame": (1, 4), "pair": (len(pairs), 5)}
    return replace(scene, **{f"{k}_features": rng.random(s, "f4") for k, s in shapes.items()})


def dataset(path):
    splits = ["train"] * 16 + ["validation"] * 4 + ["test"] * 4
    entries = [Entry(f"photo{n}", split, "", photo(n)) for n, split in enumerate(splits)]
    write_dataset(path, SCHEMA, entries, total=len(entries))
    return Dataset(path)
