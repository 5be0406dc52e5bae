"""Synthetic clips of tracked people, and an MSIR that trains on them in four steps."""

from dataclasses import replace

import numpy as np

from jaxsocial.data.records import LabelGroup, Schema
from jaxsocial.data.store import Dataset, Entry, write_dataset
from jaxsocial.extract.given import given_scene

GROUPS = {
    "activity": LabelGroup(("left", "right", "rest"), False, mirrored=("right", "left", "rest")),
    "action": LabelGroup(("run", "wait"), False, "person"),
}
SCHEMA = Schema(GROUPS, 6, 0, "float32")
CONFIG = (
    "msir/volleyball",
    {
        "model.backbone.name": None,
        "model.width": 8,
        "model.position_width": 4,
        "model.scales": [2, 3],
        "data.train_on_validation": False,
        "train.batch_size": 8,
        "train.steps": 4,
    },
)


def clip(number):
    """Three frames of up to five people, who come and go, and sometimes an object."""
    rng = np.random.default_rng(number)
    frame, track = np.nonzero(rng.random((3, 6)) < (number % 5 + 1) / 5)
    is_person, corner = track < 5, rng.uniform(0, 100, (len(frame), 2))
    action = np.where((frame == 1) & is_person, rng.integers(2, size=len(frame)), -1)
    scene = given_scene(
        (200, 150),
        [0, 10, 20],
        frame,
        np.c_[corner, corner + rng.uniform(20, 50, corner.shape)],
        track=np.where(is_person, track, -1),
        is_person=is_person,
        labels={"activity": np.arange(3) == number % 3, "action": action.astype(np.int32)},
    )
    return replace(scene, box_features=rng.random((len(frame), 6), "f4"))


def dataset(path):
    splits = ["train"] * 16 + ["validation"] * 4 + ["test"] * 4
    entries = [Entry(f"clip{n}", split, "", clip(n)) for n, split in enumerate(splits)]
    write_dataset(path, SCHEMA, entries, total=len(entries))
    return Dataset(path)
