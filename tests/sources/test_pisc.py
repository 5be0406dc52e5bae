"""The formats `pisc` and `pair_lists`, on files in their layouts and on the real ones."""

import json
from collections import Counter

import pytest

from jaxsocial.errors import UserError
from jaxsocial.sources.public import pair_lists, pisc

BOXES = [[0, 0, 10, 20], [5, 0, 15, 20], [-2, 0, 30, 25]]
FILES = {
    pisc.INFO: [{"id": n, "imgW": 40 + n, "imgH": 30, "bbox": BOXES} for n in (9, 0, 4)],
    "relationship.json": {"0": {"1 3": 6}, "4": {"2 1": 1, "1 2": 1}, "9": {"2 3": 3}},
    "domain.json": {"0": {"1 2": 2}, "4": {"1 2": 1}, "9": {"1 2": 3}},
    "relationship_split/relation_trainidx.json": ["4"],
    "relationship_split/relation_validx.json": ["9"],
    "relationship_split/relation_testidx.json": ["0"],
}
COARSE = {
    f"domain_split/domain_{split}idx.json": [image]
    for split, image in (("train", 0), ("val", 4), ("test", 9))
}
LISTS = {
    "PISC_coarse_relation_valid_images.txt": "\ufeff00009.jpg\r\n\r\n00000.jpg\r\n",
    "PISC_coarse_relation_valid_bbox.json": [BOXES, BOXES[:2]],
    "PISC_coarse_relation_valid_relation.json": [[[2, 0, 2]], [[0, 1, 0]]],
}


def read(reader, folder, files=None, **options):
    for name, content in (files or {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(
            content if isinstance(content, str) else json.dumps(content), "utf-8"
        )
    contents = reader.read(folder, {"pixels": False, **options})
    return contents.schema, list(contents.entries(range(len(contents.names))))


def said(schema, entries):
    [(key, group)] = schema.labels.items()
    return [
        (
            e.name,
            e.split,
            e.scene.size,
            e.scene.pairs.tolist(),
            [group.names[n] for n in e.scene.labels[key]],
        )
        for e in entries
    ]


def test_pisc_counts_from_one_and_keeps_everyone(tmp_path):
    schema, entries = read(pisc, tmp_path, FILES)
    assert said(schema, entries) == [
        ("00004.jpg", "train", (44, 30), [[0, 1]], ["friends"]),
        ("00009.jpg", "validation", (49, 30), [[1, 2]], ["couple"]),
        ("00000.jpg", "test", (40, 30), [[0, 2]], ["none"]),
    ]
    assert schema.sized and all(entry.scene.boxes.tolist() == BOXES for entry in entries)


def test_the_coarse_task_takes_its_own_split_or_none(tmp_path):
    with pytest.raises(UserError, match=r"domain_split does not exist.*leak"):
        read(pisc, tmp_path, FILES, task="coarse")
    first, *_ = said(*read(pisc, tmp_path, COARSE, task="coarse"))
    assert first == ("00000.jpg", "train", (40, 30), [[0, 1]], ["non_intimate"])


def test_missing_photos_are_left_out_only_on_request(tmp_path):
    with pytest.raises(UserError, match=r"00009.jpg does not exist.*pixels=false"):
        read(pisc, tmp_path, FILES | {"image/00004.jpg": ""}, pixels=True)
    assert [entry.name for entry in read(pisc, tmp_path, skip_missing=True)[1]] == ["00004.jpg"]


def test_lists_count_from_zero_and_say_that_they_have_no_sizes(tmp_path):
    schema, entries = read(pair_lists, tmp_path, LISTS | FILES)
    assert not schema.sized and said(schema, entries) == [
        ("00009.jpg", "validation", (30, 25), [[0, 2]], ["none"]),
        ("00000.jpg", "validation", (15, 20), [[0, 1]], ["intimate"]),
    ]
    schema, entries = read(pair_lists, tmp_path, sizes=tmp_path / pisc.INFO)
    assert schema.sized and [entry.scene.size for entry in entries] == [(49, 30), (40, 30)]


@pytest.mark.parametrize(
    ("reader", "name", "content", "message"),
    [
        (pisc, "relationship_split/relation_testidx.json", ["4"], "in train and again in test"),
        (pisc, "relationship_split/relation_testidx.json", ["5"], "lists image 5, which"),
        (pisc, "relationship.json", {n: {"0 1": 1} for n in "049"}, "two of the photo's 3 people"),
        (pisc, "relationship.json", {n: {"1 2": 0} for n in "049"}, "not one of the 6 classes"),
        (pisc, "relationship.json", {n: {"1 2": 1, "2 1": 2} for n in "049"}, "different labels"),
        (pisc, "relationship.json", {n: [1] for n in "049"}, "image 4: Expected pairs"),
        (pair_lists, "PISC_coarse_relation_valid_bbox.json", [BOXES], "each of the 2 images"),
        (pair_lists, "PISC_coarse_relation_valid_bbox.json", [[[1]], []], "line 1 .* four numbers"),
        (pair_lists, "PISC_fine_relation_train_images.txt", "", "set=pisc_coarse or set=pisc_fine"),
    ],
)
def test_a_mistake_is_named(tmp_path, reader, name, content, message):
    with pytest.raises(UserError, match=message):
        read(reader, tmp_path, FILES | LISTS | {name: content})


@pytest.mark.parametrize(
    ("reader", "folder", "pairs"),
    [
        (pisc, "pisc", [55_400, 1_505, 3_961]),
        (pair_lists, "pair_lists/PIPA", [13_729, 709, 5_106]),
    ],
)
def test_the_real_splits_have_their_published_sizes(real_data, reader, folder, pairs):
    counts = Counter()
    for entry in read(reader, real_data / folder)[1]:
        counts[entry.split] += len(entry.scene.pairs)
    assert [counts[split] for split in ("train", "validation", "test")] == pairs
