"""People, pairs, groups and timelines, against the ruler's arithmetic."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import jaxsocial
from jaxsocial import UserError
from jaxsocial.data.records import LabelGroup, Schema
from jaxsocial.data.spec import BatchSpec
from jaxsocial.prediction.answers import answer_of
from tests.extract.videos import write_video
from tests.prediction.conftest import GREY
from tests.prediction.ruler import FAR, LEFT, NEAR, RIGHT, box, write_boxes


def test_a_video_gives_its_people_pairs_and_groups(for_videos, walk):
    video, boxes = walk(10)  # frames 2 and 7 are seen, and the later is the key frame
    [got] = for_videos.predict(video, boxes=boxes)
    assert got["input"] == str(video) and "timeline" not in got
    assert got["scores"] == pytest.approx({LEFT: 1 - 6.25 / 64, RIGHT: 6.25 / 64})
    assert [(p["id"], p["frame"], p["box"]) for p in got["people"]] == [
        (3, 7, box(8)),
        (9, 7, box(7)),
    ]
    assert [p["scores"][RIGHT] for p in got["people"]] == pytest.approx([8 / 64, 4.5 / 64])
    assert got["pairs"] == [
        {"people": [3, 9], "scores": pytest.approx({NEAR: 1 - 3.5 / 64, FAR: 3.5 / 64})}
    ]
    assert got["groups"] == {"halves": [[3, 9]]}


def test_evaluation_gives_people_and_pairs(for_videos):
    got = jaxsocial.evaluate(for_videos.run.path, split="all")["predictions"][1]
    assert [(p["id"], p["scores"][RIGHT]) for p in got["people"]] == [(4, 8 / 64), (7, 48 / 64)]
    assert (got["pairs"][0]["scores"][FAR], got["groups"]) == (40 / 64, {"halves": [[4], [7]]})


def test_every_pair_of_any_crowd_is_scored_by_a_few_programs(for_photos, photo, tmp_path):
    crowds = [3, 1, 20, 4, 2, 17]
    rows = [(f"{n}.png", 0, -1, 2 * k) for n in crowds for k in range(n)]
    boxes = write_boxes(tmp_path / "boxes.csv", rows)
    got = for_photos.predict(*(photo(f"{n}.png") for n in crowds), boxes=boxes)
    for count, entry in zip(crowds, got, strict=True):
        want = {(a, b): (b - a) / 32 for a, b in itertools.combinations(range(count), 2)}
        assert [(tuple(p["people"]), p["scores"][FAR]) for p in entry["pairs"]] == [*want.items()]
        assert [p["box"] for p in entry["people"]] == [box(2 * k) for k in range(count)]
        mean = sum(want.values()) / len(want) if want else None
        assert entry["scores"].get(FAR) == pytest.approx(mean)
    assert {key[:2] for key in for_photos._predictor._scorer._programs} == {
        (2, 1),
        (4, 6),
        (32, 120),
    }


def test_a_frame_without_people_gets_an_answer(for_videos, walk, tmp_path):
    video, _ = walk(50)
    boxes = write_boxes(tmp_path / "late.csv", [("walk.mp4", n, 1, 48) for n in range(40, 50)])
    [got] = for_videos.predict(video, boxes=boxes)
    assert [len(entry["people"]) for entry in got["timeline"]] == [0, 0, 0, 0, 1]
    assert got["timeline"][0]["pairs"] == [] and got["timeline"][0]["groups"] == {"halves": []}
    assert got["timeline"][0]["nobody"] and "nobody" not in got
    assert (got["scores"][RIGHT], got["key_segment"]) == (48 / 64, 4)


def test_a_long_video_is_cut_as_the_training_clips_were(for_videos, walk):
    video, boxes = walk(50)
    [got] = for_videos.predict(video, boxes=boxes)
    assert [(entry["start"], entry["end"]) for entry in got["timeline"]] == [
        (n, n + 1) for n in range(5)
    ]
    want = [(8 + 10 * n + 4.5) / 2 / 64 for n in range(5)]
    assert [entry["scores"][RIGHT] for entry in got["timeline"]] == pytest.approx(want)
    assert got["scores"][RIGHT] == pytest.approx(sum(want) / 5)
    assert got["key_segment"] == 0 and got["people"] == got["timeline"][0]["people"]
    assert "timeline" not in for_videos.predict(video, boxes=boxes, segment=0)[0]


@pytest.mark.parametrize("rate", [4, 25, 60, "folder"])
def test_segments_and_scores_follow_seconds(for_videos, photo, tmp_path, rate):
    options = {}
    if rate == "folder":
        rate, options = 6, {"box_settings": ["fps=6"]}
        [path] = {photo(f"clip/{frame}.png").parent for frame in range(3 * rate)}
    else:
        path = write_video(tmp_path / "clip.mp4", [GREY] * 3 * rate, rate=rate)
    rows = [(path.name, frame, 1, 10 * frame / rate) for frame in range(3 * rate)]
    [got] = for_videos.predict(path, boxes=write_boxes(tmp_path / "boxes.csv", rows), **options)
    assert [(part["start"], part["end"]) for part in got["timeline"]] == [(0, 1), (1, 2), (2, 3)]
    want = [(10 * second + 4.5) / 64 for second in range(3)]
    assert [part["scores"][RIGHT] for part in got["timeline"]] == pytest.approx(want, abs=1e-4)


def test_a_run_without_seconds_still_cuts_by_frames(for_videos, tmp_path, monkeypatch):
    monkeypatch.setattr(for_videos, "clip_seconds", None)
    video = write_video(tmp_path / "clip.mp4", [GREY] * 30, rate=20)
    boxes = write_boxes(tmp_path / "boxes.csv", [("clip.mp4", frame, 1, 8) for frame in range(30)])
    [got] = for_videos.predict(video, boxes=boxes)
    assert [part["end"] for part in got["timeline"]] == [0.5, 1, 1.5]


def test_a_run_that_learned_without_sizes_sees_the_extent_of_the_boxes(for_photos, photo, tmp_path):
    predictor = jaxsocial.load(for_photos.run.path)
    spec = predictor.spec
    predictor.spec = replace(spec, schema=replace(spec.schema, sized=False))
    boxes = write_boxes(tmp_path / "boxes.csv", [("a.png", 0, -1, x) for x in (2, 7, 12)])
    [got] = predictor.predict(photo("a.png"), boxes=boxes)
    assert [pair["scores"][FAR] for pair in got["pairs"]] == pytest.approx([0.25, 0.5, 0.25])


def test_a_run_that_learned_without_tracks_still_gives_the_ids(for_videos, walk):
    predictor = jaxsocial.load(for_videos.run.path)
    predictor.spec.schema.extraction["tracked"] = False
    video, boxes = walk(10)
    [got] = predictor.predict(video, boxes=boxes)
    assert [(p["id"], p["box"]) for p in got["people"]] == [(3, box(8)), (9, box(7))]


@pytest.mark.parametrize(("classes", "listed"), [(256, 256), (10_000, 20)])
def test_of_very_many_classes_only_the_best_are_listed(classes, listed):
    names = tuple(map(str, range(classes)))
    groups = {level: LabelGroup(names, False, level) for level in ("clip", "person", "pair")}
    scores = np.random.default_rng(0).random((4, classes))
    row = {
        "scores": {"clip": scores[0], "person": scores[None, 1:3], "pair": scores[None, 3:]},
        "frame_mask": np.ones(1, bool),
        "mask": np.ones((1, 2), bool),
        "track": np.array([[0, 1]]),
        "boxes": np.ones((1, 2, 4)),
        "pairs": np.array([[[0, 1]]]),
    }
    answer = answer_of(row, BatchSpec(1, 2, 0, Schema(groups, 0, 0, "float32"), 1))
    for got, every in zip([answer, *answer["people"], *answer["pairs"]], scores, strict=True):
        assert got["scores"] == {names[n]: every[n] for n in np.argsort(every)[-listed:]}


def test_the_user_sets_length_and_stride(for_videos, walk):
    video, boxes = walk(20)
    assert "timeline" not in for_videos.predict(video, boxes=boxes)[0]
    [got] = for_videos.predict(video, boxes=boxes, segment=1, stride=0.5)
    assert [(entry["start"], entry["end"]) for entry in got["timeline"]] == [
        (0, 1),
        (0.5, 1.5),
        (1, 2),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segment": -1}, "--segment"),
        ({"segment": float("nan")}, "--segment"),
        ({"stride": 0}, "--stride"),
        ({"segment": 0, "stride": 1}, "Leave out --stride"),
        ({"segment": 0.1, "stride": 1e-9}, "at most [0-9,]+ segments"),
        ({"fps": 0}, "'fps' must be"),
        ({"fps": 30}, "state their own rates"),
        ({"box_settings": ["min_scor=1"]}, "min_score"),
    ],
)
def test_wrong_options_are_refused(for_videos, walk, options, message):
    video, boxes = walk(10)
    with pytest.raises(UserError, match=message):
        for_videos.predict(video, boxes=boxes, **options)
