"""Boxes as detectors, trackers and annotation tools write them."""

import numpy as np
import openpyxl
import pytest
from PIL import Image

from jaxsocial.errors import UserError
from jaxsocial.sources import videos
from jaxsocial.sources.boxes.given import read_boxes
from tests.extract.videos import moving_pattern, write_video
from tests.sources.test_boxes import read as prepared
from tests.sources.test_given_boxes import read, result, rows, write

# In a picture of 80 by 40, a person in frames 0 and 2, and a ball in frame 0.
PERSON, BALL = (8, 4, 24, 36), (40, 20, 48, 28)
WANTED = [(0, *PERSON, True, 3), (0, *BALL, False, 4), (2, *PERSON, True, 3)]
YOLO_PERSON, YOLO_BALL = "0 0.2 0.5 0.2 0.8", "1 0.55 0.6 0.1 0.2"


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = tmp_path_factory.mktemp("videos") / "walk.mp4"
    write_video(path, [np.resize(frame, (40, 80, 3)) for frame in moving_pattern(6, 8, 8)])
    return path


def lines(header, pattern, person, ball, frames=(0, 2), delimiter=","):
    cells = [(frames[0], 3, *PERSON, person), (frames[0], 4, *BALL, ball)]
    text = [header, *(pattern.format(*row) for row in [*cells, (frames[1], 3, *PERSON, person)])]
    return "\n".join(text).replace(",", delimiter)


PLAIN, BOX = "{},{},{},{},{},{},{}", "x1,y1,x2,y2"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (lines(f",frame,track_id,{BOX},class", "0," + PLAIN, "person", "ball"), {}),
        (lines(f"frame,id,{BOX},name", PLAIN, "person", "ball", delimiter=" "), {}),
        (lines(f"# frame,id,{BOX},cls", PLAIN, "0.0", "32.0", delimiter=" "), {"person": 0}),
        (lines(f"frame,id,{BOX},class,name", PLAIN, "0,person", "32,ball"), {}),
        (lines(f"frame,id,{BOX},class_name,class_id", PLAIN, "kid,5", "ball,6"), {"person": 5}),
        (lines(f"frame,id,{BOX},label", PLAIN, "player", "ball"), {"person": "Player"}),
        (lines(f"id,frame,tracker_id,{BOX},type", "9," + PLAIN, "person", "ball"), {}),
        (lines(f"Time (s),id,{BOX},class", PLAIN, "person", "ball", (0.01, 0.2)), {}),
        (lines(f"timestamp_ms,id,{BOX},class", PLAIN, "person", "ball", (0, 199.9)), {}),
        ("1,3,8,4,16,32,1,1,0,0\n1,4,40,20,8,8,1,2,0,1\n3,3,8,4,16,32,1,1,0,0", {"person": 1}),
        ("1 3 8 4 16 32 0 0 -1\n1 4 40 20 8 8 0 5 -1\n3 3 8 4 16 32 0 0 -1", {"person": 0}),
        ("1,3,.1,.1,.2,.8,1,1,1\n1,4,.5,.5,.1,.2,1,3,1\n3,3,.1,.1,.2,.8,1,1,1", {}),
        (
            ",0,1,2,3,4,5,6,7\n0,1,3,8,4,16,32,1,1\n1,1,4,40,20,8,8,1,3\n2,3,3,8,4,16,32,1,1",
            {},
        ),
    ],
)
def test_text_as_tools_write_it(tmp_path, video, text, options):
    assert rows(read(tmp_path / "walk.txt", text, **options).of(video)) == WANTED


def test_a_workbook_of_boxes(tmp_path, video):
    book = openpyxl.Workbook()
    book.active.append(["frame", "x1", "y1", "x2", "y2", "track", "category"])
    for frame, *box, is_person, track in WANTED:
        book.active.append([frame, *box, track, "person" if is_person else "ball"])
    book.save(tmp_path / "walk.xlsx")
    write(tmp_path / "~$walk.xlsx", "the lock of an open workbook")
    assert rows(read(tmp_path).of(video)) == WANTED


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (("labels/walk_1.txt", "labels/walk_3.txt"), {"d.yaml": "names: {0: person, 1: ball}"}),
        (("walk_0.txt", "walk_2.txt"), {"classes.txt": "person\nball\n", "walk_1.txt": ""}),
        (
            ("walk/obj_train_data/frame_000000.txt", "walk/obj_train_data/frame_000002.txt"),
            {"walk/obj.names": "person\nball", "walk/train.txt": "data/frame_000000.png"},
        ),
    ],
)
@pytest.mark.parametrize("extra", ["", " 0.8", " 0.5" * 51 + " 0.8"])
def test_yolo_labels_of_a_video(tmp_path, video, files, names, extra):
    write(tmp_path / files[0], f"{YOLO_PERSON}{extra} 3\n{YOLO_BALL}{extra} 4\n")
    write(tmp_path / files[1], f"{YOLO_PERSON}{extra} 3\n")
    for name, text in names.items():
        write(tmp_path / name, text)
    assert rows(read(tmp_path).of(video)) == WANTED


def test_yolo_labels_of_photos_with_confidences(tmp_path):
    write(tmp_path / "data.yaml", "nc: 2\nnames: ['person', 'ball']")
    write(tmp_path / "labels/val/x.txt", f"{YOLO_PERSON} 1\n{YOLO_BALL} 0.9\n{YOLO_PERSON} 0.3\n")
    Image.new("RGB", (80, 40)).save(tmp_path / "x.png")
    boxes = read(tmp_path / "labels/val").of(tmp_path / "x.png")
    assert rows(boxes) == [(0, *PERSON, True, -1), (0, *BALL, False, -1)]


def test_the_labels_of_a_frame_are_not_those_of_a_video_of_its_name(tmp_path):
    write(tmp_path / "walk_1.txt", YOLO_PERSON)
    with pytest.raises(UserError, match="has no boxes for"):
        read(tmp_path).of("walk_1.mp4")


@pytest.mark.parametrize(("ids", "tracks"), [((3, [4.0]), [3, 4]), ((0, 0), [-1, -1])])
def test_alphapose(tmp_path, ids, tracks):
    pose = {"image_id": "0.jpg", "keypoints": [1, 1, 0.5], "score": 2.9, "box": [8, 4, 16, 32]}
    lookup = read(tmp_path / "results.json", [pose | {"idx": idx} for idx in ids])
    assert rows(lookup.of("any.mp4", only=True)) == [(0, *PERSON, True, track) for track in tracks]


def test_each_video_gets_the_frames_of_its_own_export(tmp_path):
    images = [{"id": n + 1, "file_name": f"frame_{n:06}.PNG"} for n in range(3)]
    write(tmp_path / "a.json", {"images": images, "annotations": [result(2)]})
    write(tmp_path / "b/annotations/all.json", {"images": images, "annotations": [result(3)]})
    lookup = read(tmp_path)
    assert [lookup.of(name).frame.tolist() for name in ("a.mp4", "b.mp4")] == [[1], [2]]


def test_numbered_images_of_a_table_are_a_videos_frames_on_request(tmp_path):
    lookup = read(tmp_path / "b.csv", f"image_id,{BOX}\n1,1,1,5,5\n3,1,1,5,5\n", first_frame=1)
    assert lookup.of("1.mp4", only=True).frame.tolist() == [0, 2]


def test_a_sequence_need_not_state_its_size(tmp_path):
    write(tmp_path / "s/seqinfo.ini", "[Sequence]\nname=100%\n")
    assert read(tmp_path / "s/gt/gt.txt", "1,1,1,1,5,5,1\n").of("s.mp4").size is None


def test_times_need_a_video_or_a_rate(tmp_path):
    path = write(tmp_path / "a.csv", f"time,{BOX}\n2,1,1,5,5\n2.1,1,1,5,5\n")
    assert read_boxes(path, fps=30).of("a").frame.tolist() == [60, 63]
    with pytest.raises(UserError, match="fps=NUMBER"):
        read_boxes(path).of("a")
    with pytest.raises(UserError, match="fall on one frame"):
        read_boxes(path, fps=1).of("a")


AVA = (
    "walk,0.1,0.1,0.1,0.3,0.9,12,0\nwalk,0.1,0.1,0.1,0.3,0.9,80,0\nwalk,0.3,0.5,0.5,0.6,0.7,11,1\n"
)


@pytest.mark.parametrize(
    "text",
    [
        AVA,
        AVA.replace(",0\n", "\n").replace(",1\n", "\n"),
        f"video_id,middle_frame_timestamp,{BOX},action,person_id\n{AVA}",
    ],
)
def test_ava(tmp_path, video, text):
    schema, [entry] = prepared(tmp_path, text, root=video.parent)
    assert {key: (group.names, group.level) for key, group in schema.labels.items()} == {
        f"action_{n}": (("no", "yes"), "person") for n in (11, 12, 80)
    }
    scene = entry.scene
    assert (scene.size, scene.source_frames.tolist()) == ((80, 40), [1, 3])
    assert scene.boxes.tolist() == [list(PERSON), list(BALL)]
    assert [labels.tolist() for labels in scene.labels.values()] == [[0, 1], [1, 0], [1, 0]]
    assert read(tmp_path / "boxes.csv").of(video).frame.tolist() == [1, 3]


def test_several_actions_still_swap_in_a_mirror(tmp_path):
    text = f"image,{BOX},action\n" + "".join(
        f"a.jpg,{x},1,9,9,{cell}\n"
        for x, cell in enumerate(["sit;look left", "look right", "sit", "?"])
    )
    schema, [entry] = prepared(tmp_path, text)
    group = schema.labels[key := "action_look left_or_look right"]
    assert group.names == ("no", "look left", "look right", "both")
    assert group.mirrored == ("no", "look right", "look left", "both")
    assert entry.scene.labels[key].tolist() == [1, 2, 0, -1]
    assert entry.scene.labels["action_sit"].tolist() == [1, 0, 1, -1]


MOT, TABLE = "1,1,1,1,5,5,1,-1,-1,-1\n", f"{BOX}\n1,1,5,5\n"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (MOT, {"person": 1}, "'person' has no effect"),
        (MOT, {"min_score": 0.3}, "'min_score' has no effect"),
        (MOT, {"columns.frame": "f"}, "'columns.frame' has no effect"),
        (TABLE, {"first_frame": 1}, "'first_frame' has no effect"),
        (TABLE, {"coco_images": "a.json"}, "'coco_images' has no effect"),
        (f"{BOX},conf\n1,1,5,5,0.2\n", {}, "No box .* scores 0.5 or more"),
        (f"{BOX},class\n1,1,5,5,player\n", {}, "Is 'class' the category"),
        (f"{BOX},label\n1,1,5,5,player\n2,2,5,5,ball\n", {}, "Is 'label' the category"),
        (f"{BOX},species\n1,1,5,5,human\n2,2,5,5,dog\n", {}, "Is 'species' the category"),
        (f"{BOX},pts\n1,1,5,5,512\n", {}, "Is 'pts' the time"),
        (f"{BOX},img_no\n1,1,5,5,1\n1,1,5,5,2\n", {}, "Is 'img_no' the frame"),
        (f"{BOX}\n.1,.1,.5,.5\n", {}, "fractions of the image, and .*a.mp4 does not exist"),
        ("f i a b c d\n1 1 1 1 5 5\n", {}, "no header row"),
        ("7,1,.1,.1,.5,.5,12,0\n", {}, "may be AVA's CSV or MOT text"),
        ("0 .1 .1 .5 .1 .5 .5 .1 .5\n", {}, "line 1: .*Polygons"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, text, options, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.txt", text, **options).of("a.mp4")


def test_prepare_videos_advises_its_own_keys(tmp_path, video):
    clips = write(tmp_path / "clips.csv", f"path,label\n{video},x\n")
    boxes = write(tmp_path / "b.csv", f"frame_nr,{BOX}\n1,1,1,5,5\n")
    with pytest.raises(UserError, match=r"add box_columns.frame=frame_nr; .* box_columns.frame=no"):
        videos.read(clips, {"boxes": boxes})
