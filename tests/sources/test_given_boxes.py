"""Boxes from tables, COCO JSON and MOT text."""

import json

import numpy as np
import pytest

from jaxsocial.config.fields import apply
from jaxsocial.errors import UserError
from jaxsocial.sources.boxes.given import read_boxes
from jaxsocial.sources.boxes.options import BoxOptions

# Frame, corners, whether it is a person, and track.
WANTED = [(0, 10, 20, 40, 60, True, 3), (0, 5, 5, 15, 25, False, 4), (2, 12, 20, 42, 60, True, 3)]
TRUTH = "3,3,12,20,30,40,1,1,1\n1,3,10,20,30,40,1,1,0.5\n1,9,0,0,9,9,0,1,1\n1,4,5,5,10,20,1,3,1\n"
VIDEO = {
    "videos": [{"id": 7, "name": "walk"}],
    "categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "Person"}],
    "images": [
        {"id": n, "file_name": f"{n}.jpg", "video_id": 7, "frame_id": n, "width": 99, "height": 80}
        for n in (1, 2, 3)
    ],
    "annotations": [
        {"image_id": 3, "category_id": 2, "bbox": [12, 20, 30, 40], "track_id": 3},
        {"image_id": 1, "category_id": 2, "bbox": [10, 20, 30, 40], "track_id": 3},
        {"image_id": 1, "category_id": 1, "bbox": [5, 5, 10, 20], "attributes": {"track_id": 4}},
        {"image_id": 2, "category_id": 2, "bbox": [0, 0, 90, 70], "iscrowd": 1},
        {"image_id": 2, "category_id": 2, "bbox": [0, 0, 90, 70], "ignore": True},
    ],
}


def result(image, category=1, score=0.9):
    return {"image_id": image, "category_id": category, "bbox": [1, 2, 3, 4], "score": score}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def read(path, content=None, **options):
    return read_boxes(
        path if content is None else write(path, content), apply(BoxOptions(), options)
    )


def rows(boxes):
    columns = (boxes.frame, *boxes.boxes.T, boxes.is_person, boxes.track)
    return list(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("walk.txt", TRUTH),
        ("walk/gt/gt.txt", "\ufeff# from a tracker\r\n" + TRUTH.replace("\n", "\r\n\r\n")),
        ("walk.txt", TRUTH.replace(",", " ")),
        ("walk.csv", "Tracks;;;;\n" + TRUTH.replace(",", ";").replace(".", ",")),
        ("any.json", VIDEO),
        (
            "any.csv",
            "Video;Frame;ID;Label;xmin;ymin;xmax;ymax\nwalk.mp4;2;3;person;12;20;42;60\n"
            "walk.mp4;0;3;Person;10,0;20;40;60\nwalk.mp4;0;4;dog;5;5;15;25\n",
        ),
        (
            "walk.csv",
            "frame,id,bb_left,bb_top,bb_width,bb_height,class\n1,3,10,20,30,40,person\n"
            "1,4,5,5,10,20,car\n3,3,12,20,30,40,person\n",
        ),
        (
            "walk.csv",
            "frame,track,cx,cy,w,h,img_w,img_h,category\n0,3,.25,.4,.3,.4,100,100,person\n"
            "0,4,.1,.15,.1,.2,100,100,car\n2,3,.27,.4,.3,.4,100,100,person\n",
        ),
    ],
)
def test_every_format_gives_the_same_boxes_from_a_file_or_its_folder(tmp_path, name, content):
    for lookup in (read(tmp_path / name, content), read(tmp_path)):
        assert rows(lookup.of("videos/Walk.MP4")) == WANTED


def test_a_scene_keeps_the_boxes_and_pairs_of_its_frames(tmp_path):
    text = "frame,track,other,x,y,w,h\n0,a,,0,0,5,5\n4,a,b,1,1,5,5\n4,B,,2,2,5,5\n"
    scene = read(tmp_path / "a.csv", text).of("a.mp4").scene((9, 9), [3, 4, 4])
    assert scene.frame.tolist() == [1, 1, 2, 2] and scene.pairs.tolist() == [[0, 1], [2, 3]]
    assert scene.boxes[:, 0].tolist() == [1, 2, 1, 2] and scene.track.tolist() == [0, 1, 0, 1]


def test_mot_detections_have_scores_and_no_classes(tmp_path):
    text = "1,-1,1,1,5,5,0.9,-4.5,3,0\n1,-1,2,2,5,5,0.2,7,3,0\n"
    write(tmp_path / "s/seqinfo.ini", "[Sequence]\nimWidth=64\nimHeight=48\n")
    boxes = read(tmp_path / "s/det/det.txt", text).of("other.mp4", only=True)
    assert rows(boxes) == [(0, 1, 1, 6, 6, True, -1)] and boxes.size == (64, 48)
    assert len(read(tmp_path / "s", min_score=0.1).of("s.avi").frame) == 2


def test_results_find_photos_by_their_number_or_through_the_annotations(tmp_path):
    results = [result(42), result(42, 18), result(42, score=0.1)]
    lookup = read(tmp_path / "r.json", results)
    assert lookup.of("COCO_val2014_000000000042.jpg").is_person.tolist() == [True, False]
    index = {
        "images": [{"id": 42, "file_name": "a.png"}, {"id": 43, "file_name": "b.png"}],
        "categories": [{"id": 1, "name": "ball"}, {"id": 18, "name": "player"}],
    }
    lookup = read(
        tmp_path / "r.json", coco_images=write(tmp_path / "i.json", index), person="player"
    )
    assert lookup.of("a.png").is_person.tolist() == [False, True] and not rows(lookup.of("b.png"))


def test_results_are_the_frames_of_a_folder_or_on_request_of_a_video(tmp_path):
    for number in (1, 2, 10):
        write(tmp_path / f"frames/{number}.jpg", "")
    lookup = read(tmp_path / "r.json", [result(10), result(1)])
    assert lookup.of(tmp_path / "frames").frame.tolist() == [0, 2]
    with pytest.raises(UserError, match="first_frame=0 or first_frame=1"):
        lookup.of("a.mp4", only=True)
    assert read(tmp_path / "r.json", first_frame=1).of("a.mp4", only=True).frame.tolist() == [0, 9]


def test_an_input_never_gets_the_boxes_of_a_namesake(tmp_path):
    text = "image,x1,y1,x2,y2\ntrain\\1.jpg,1,1,5,5\ntest/1.jpg,2,2,5,5\n2.jpg,3,3,5,5\n"
    lookup = read(tmp_path / "b.csv", text)
    assert [lookup.of(f"x/{n}.jpg").boxes[0, 0] for n in ("train/1", "test/1", "a/2")] == [1, 2, 3]
    with pytest.raises(UserError, match="has no boxes for"):
        lookup.of("other/1.jpg")
    with pytest.raises(UserError, match="does not tell"):
        lookup.of("x/b/2.jpg")


def test_width_and_height_beside_corners_are_the_images_unless_they_are_the_boxes(tmp_path):
    for sides, size in (("640,480", (640, 480)), ("4,6", None)):
        lookup = read(tmp_path / "a.csv", f"width,height,xmin,ymin,xmax,ymax\n{sides},1,1,5,7\n")
        assert lookup.of("a.jpg").size == size
        np.testing.assert_array_equal(lookup.of("a.jpg").boxes, [[1, 1, 5, 7]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "0,1,1,1,5,5,1\n", "line 1: The frame lies before.*first_frame"),
        ("a.txt", "1,1,1,1,5,5,1\n2,1,1,1,5\n", "line 2: The row has 5 cells"),
        ("a.txt", "1,1,1,1,5,5,1\n2,1,x,1,5,5,1\n", "line 2: 'left' must be a number"),
        ("a.txt", "1,1,1,1,5,5,.9,0,-1\n1,2,1,1,5,5,.9,1,-1\n", "person=0 or person=1"),
        ("a.json", [result(1, 0), result(1, 1)], "person=0 or person=1"),
        ("a.json", [result(1), {"image_id": 1}], "box 2: An entry has no 'bbox'"),
        ("a.json", [result(1) | {"bbox": [1, 2]}], "box 1: This is not COCO JSON"),
        ("a.json", VIDEO | {"annotations": [result(9)]}, "lists no image 9"),
        ("a.json", VIDEO | {"annotations": [result(1)]}, "No box .* is a person"),
        ("a.json", '{"images": [\n}', "line 2: Not valid JSON"),
        ("a.csv", "x1,y1,x2,y2\n50,50,20,40\n", "line 2: The box ends before it starts"),
        ("a.csv", "x1,y1,x2,y2\n1,1,,5\n", "line 2: The box lacks a number"),
        ("a.csv", "x1;y1;x2;y2\n1;1;1,200;5\n", "'1,200' is ambiguous"),
        ("a.csv", "x1,y1,x2,y2\n1,1,1e9,5\n", "past 1,000,000 pixels"),
        ("a.csv", "id,x1,y1,x2,y2\n1,1,1,5,5\n1,2,2,5,5\n", "line 3: This track has another box"),
        ("a.csv", "f,i,a,b,c,d\n1,1,1,1,5,5\n", "columns.x1=NAME"),
        ("a.csv", "frame_nr,x1,y1,x2,y2\n1,1,1,5,5\n", "columns.frame=frame_nr"),
    ],
)
def test_a_mistake_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)
