"""The grammar of label cells, and that tables of videos and of boxes share it."""

import csv
import json

import numpy as np
import pytest

from jaxsocial.config.fields import apply
from jaxsocial.errors import UserError
from jaxsocial.sources import boxes
from jaxsocial.sources.common.labels import clip_labels
from jaxsocial.sources.tables.cells import SEPARATORS, split_names
from jaxsocial.sources.videos import VideoOptions, list_clips


@pytest.mark.parametrize(
    ("cell", "names"),
    [
        ("", ()),
        ("[]", ()),
        ("NA", ("NA",)),
        ("none", ("none",)),
        ("007", ("007",)),
        ("3.0", ("3",)),
        ("wave ; sit  down|nod, bow", ("wave", "sit down", "nod", "bow")),
        ("speak (to one, or many), nod", ("speak (to one, or many)", "nod")),
        ("[wave, nod]", ("wave", "nod")),
        ("('wave', 'nod')", ("wave", "nod")),
        ("[3 14]", ("3", "14")),
        ('{"choices": ["wave", "nod"]}', ("wave", "nod")),
        ("[{'id': 1, 'name': 'wave'}]", ("wave",)),
        *((cell, None) for cell in ("?", "N/A", "#N/A", "NaN", "<NA>", "NULL", "\\N", "['?']")),
    ],
)
def test_a_cell_gives_its_names(cell, names):
    assert split_names(cell, SEPARATORS, "here") == names


def test_names_survive_every_way_of_writing_a_list():
    random = np.random.default_rng(0)
    for _ in range(100):
        drawn = ("a" + "".join(random.choice(list("b,;|'\"é走"), 4)) for _ in range(3))
        names = list(dict.fromkeys(drawn))
        for cell in (json.dumps(names), repr(names), str(np.array(names))):
            assert split_names(cell, SEPARATORS, "here") == tuple(names)


@pytest.fixture(params=["videos", "boxes"])
def labelled(request, tmp_path):
    """Gives the groups, and the labels of each clip, that a format reads from label columns."""

    def read(header, rows, **options):
        names, box = ([], []) if request.param == "videos" else ([*"xywh"], [1, 1, 9, 9])
        with (tmp_path / "t.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["path", *names, *header])
            for number, row in enumerate(rows):
                (tmp_path / f"{number}.mp4").write_text(str(number))
                writer.writerow([f"{number}.mp4", *box, *row])
        options["columns.label"] = header
        if request.param == "videos":
            items, _, groups = list_clips(tmp_path / "t.csv", apply(VideoOptions(), options))
            labels = [clip_labels(item, groups) for item in items]
        else:
            contents = boxes.read(tmp_path / "t.csv", options | {"pixels": False})
            groups = contents.schema.labels
            labels = [entry.scene.labels for entry in contents.entries(range(len(rows)))]
        return (
            {key: (group.names, group.multi) for key, group in groups.items()},
            [clip["label"].tolist() if clip else None for clip in labels],
        )

    return read


def test_separators_and_unknown_labels(labelled):
    groups, labels = labelled(["label"], [["nod"], ["?"], ["wave, nod"], ["n/a"], [""]])
    assert groups == {"label": (("nod", "wave"), True)}
    assert labels == [[1, 0], None, [1, 1], None, [0, 0]]


@pytest.mark.parametrize(
    ("no", "yes"),
    [("0", "1"), ("0.0", "1.0"), ("0,0", "1,0"), ("N", "y"), ("FALSE", "True"), ("", "X")],
)
@pytest.mark.parametrize("unknown", ["?", "NaN", "NA"])
def test_columns_of_flags_are_one_group(labelled, no, yes, unknown):
    groups, labels = labelled(["calm", "loud"], [[yes, no], [yes, yes], [unknown, no], [no, no]])
    assert groups == {"label": (("calm", "loud"), True)}
    assert labels == [[1, 0], [1, 1], None, [0, 0]]


def test_a_listed_class_is_taken_as_it_is(labelled):
    groups, labels = labelled(["label"], [["null"], ["a, b"]], classes={"label": ["a, b", "null"]})
    assert (groups, labels) == ({"label": (("a, b", "null"), False)}, [[0, 1], [1, 0]])


def test_a_lone_comma_is_asked_about(labelled):
    rows = [["sit"], ["nod"]] * 6 + [["nod, twice"]]
    with pytest.raises(UserError, match="line 14: Is 'nod, twice' one class or several"):
        labelled(["label"], rows)
    assert labelled(["label"], rows, separators=";|")[0]["label"][0] == ("nod", "nod, twice", "sit")
    assert labelled(["label"], rows, multi_label=True)[0]["label"][0] == ("nod", "sit", "twice")
