"""The format `boxes`."""

import pytest

from jaxsocial.errors import UserError
from jaxsocial.sources import boxes

TABLE = """video,frame,track,other,x1,y1,x2,y2,category,activity,action,relation,split
a.mp4,5,Ann,Bo,10,10,30,60,person,meal;talk,wave_left,kin,train
a.mp4,5,Bo,,40,10,60,60,person,,wave_right,,train
a.mp4,5,Cy,,70,10,90,60,person,,,,train
a.mp4,5,cy,ann,,,,,,,,NA,train
a.mp4,5,,,0,0,5,5,cup,,,,train
a.mp4,2,Bo,,41,10,61,60,person,,007,,train
a.mp4,9,,,,,,,,,,,train
b.mp4,0,Ann,Bo,10,10,30,60,person,talk,007,kin,test
b.mp4,0,Bo,Ann,40,10,60,70,person,Talk,007,KIN,test
"""


def read(tmp_path, text=TABLE, **options):
    (tmp_path / "boxes.csv").write_text(text, "utf-8")
    contents = boxes.read(tmp_path / "boxes.csv", {"pixels": False, **options})
    return contents.schema, list(contents.entries(range(len(contents.names))))


def test_clips_people_and_pairs_get_their_labels(tmp_path):
    schema, (a, b) = read(tmp_path)
    assert {key: (g.level, g.multi, g.names) for key, g in schema.labels.items()} == {
        "activity": ("clip", True, ("meal", "talk")),
        "action": ("person", False, ("007", "wave_left", "wave_right")),
        "relation": ("pair", False, ("kin", "NA")),
    }
    assert schema.labels["action"].mirrored == ("007", "wave_right", "wave_left")
    assert (a.name, a.split, b.split) == ("a.mp4", "train", "test")
    assert a.scene.source_frames.tolist() == [2, 5, 9] and a.scene.frame.tolist() == [0, 1, 1, 1, 1]
    assert a.scene.boxes[:, 0].tolist() == [41, 10, 40, 70, 0]
    assert a.scene.is_person.tolist() == [True] * 4 + [False]
    assert a.scene.pairs.tolist() == [[1, 2], [1, 3]] and b.scene.pairs.tolist() == [[0, 1]]
    assert {key: classes.tolist() for key, classes in a.scene.labels.items()} == {
        "activity": [True, True],
        "action": [0, 1, 2, -1, -1],
        "relation": [0, 1],
    }
    assert not schema.sized and b.scene.size == (60, 70)


def test_columns_take_the_users_names_and_parts_of_a_video_share_a_split(tmp_path):
    rows = [f"v{n // 3},{n},1,1,9,9,64,48,{'ab'[n % 2]}" for n in range(30)]
    text = "\n".join(["Datei,clip,L,T,B,H,image_width,image_height,Pose", *rows])
    names = {
        "path": "datei",
        "x1": "L",
        "y1": "T",
        "width": "B",
        "height": "H",
        "person_label": "pose",
    }
    schema, entries = read(tmp_path, text, columns=names)
    assert schema.sized and schema.labels["pose"].level == "person"
    assert entries[4].name == "v1#4" and entries[4].scene.boxes.tolist() == [[1, 1, 10, 10]]
    assert len({(e.group, e.split) for e in entries}) == 10 and len({e.split for e in entries}) == 3


def test_missing_pixels_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"a.mp4 does not exist.*pixels=false"):
        read(tmp_path, pixels=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Talk,007,KIN", "talk,007,NA", "line 10: 'relation' is 'NA' here"),
        ("Talk,007", "meal,007", "line 10: .*columns.person_label=activity"),
        ("cy,ann", "cy,dee", "line 5: A pair must name"),
        ("cy,ann", "cy,", "line 5: A row that gives 'relation' needs the other"),
        ("cup,,,", "cup,,007,", "line 6: A row that gives 'action' needs a person's box"),
        ("KIN,test", "KIN,train", "line 10: 'split' is 'train' here"),
        (",split", ",split1", "columns.split=split1"),
        ("activity,action,relation", "p,q,r", "no label column"),
        ("video,", "where,", "columns.path=NAME"),
        ("a.mp4,2", "a.mp4,", "line 7: The frame is empty"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, TABLE.replace(old, new))
