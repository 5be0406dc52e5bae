"""Many inputs, bad ones among them, and the files that answers go to."""

import csv
import json
import sys

import pytest

from jaxsocial import InputsFailed, UserError, cli
from tests.prediction.ruler import FAR, LEFT, write_boxes


def test_a_folder_of_images_is_what_the_run_learned_from(for_videos, for_photos, photo, tmp_path):
    names = ["shots/2.png", "shots/10.png", "shots/more/1.JPG"]
    photos = [photo(name) for name in names]
    photo("shots/old.explained.jpg"), (tmp_path / "shots/notes.txt").touch()
    (tmp_path / "shots/more/loop").symlink_to(tmp_path / "shots")
    boxes = write_boxes(tmp_path / "boxes.csv", [(name, 0, -1, 8) for name in names])
    got = for_photos.predict(tmp_path / "shots", boxes=boxes)
    assert [entry["input"] for entry in got] == list(map(str, photos))
    got = for_videos.predict(tmp_path / "shots", boxes=boxes)
    assert [entry["input"] for entry in got] == [str(tmp_path / n) for n in ("shots", "shots/more")]


def test_bad_files_are_named_and_the_rest_is_kept(for_videos, walk, tmp_path, monkeypatch, capfd):
    video, boxes = walk(10)
    boxes.write_text(boxes.read_text() + "\nbroken.mp4,0,1,0,0,5,5")
    (tmp_path / "broken.mp4").write_text("no video")
    (tmp_path / "empty").mkdir()
    bad = [tmp_path / name for name in ("broken.mp4", "absent.mp4", "empty")]
    inputs = [bad[0], video, *bad[1:], video]
    with pytest.raises(InputsFailed, match=r"broken\.mp4") as raised:
        for_videos.predict(*inputs, boxes=boxes)
    result = raised.value.result
    assert [entry["input"] for entry in result["failures"]] == list(map(str, bad))
    assert result["predictions"] == for_videos.predict(video, boxes=boxes) * 2

    monkeypatch.setattr(cli.api, "load", lambda run: for_videos)
    options = ["--boxes", boxes, "first_frame=0", "--out", tmp_path / "new/out.json", "--json"]
    monkeypatch.setattr(
        sys, "argv", list(map(str, ["jaxsocial", "predict", "-", *inputs, *options]))
    )
    with pytest.raises(SystemExit) as stop:
        cli.main()
    out, err = capfd.readouterr()
    assert stop.value.code == 2 and all(f"Error: {path}" in err for path in bad)
    assert json.loads(out) == result == json.loads((tmp_path / "new/out.json").read_bytes())


def test_csv_has_every_score_and_no_formula(for_videos, walk, tmp_path):
    video, boxes = walk(30)
    [got] = for_videos.predict(video, boxes=boxes, out=tmp_path / "out.CSV")
    with (tmp_path / "out.CSV").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    scores = {(r["level"], r["start"], r["people"], r["label"]): r["score"] for r in rows}
    last = got["timeline"][2]
    assert len(scores) == len(rows) == 2 + 3 * (2 + 4 + 2 + 1)
    for key, want in {
        ("clip", "", "", LEFT): got["scores"][LEFT],
        ("person", "2.0", "9", "'=right"): last["people"][1]["scores"]["=right"],
        ("pair", "2.0", "3 9", FAR): last["pairs"][0]["scores"][FAR],
    }.items():
        assert float(scores[key]) == pytest.approx(want, abs=1e-6)


def test_out_replaces_only_predictions(for_videos, walk, tmp_path):
    video, boxes = walk(10)
    before = boxes.read_bytes()
    for out, message in ((boxes, "--overwrite"), (video, r"\.json or \.csv")):
        with pytest.raises(UserError, match=message):
            for_videos.predict(video, boxes=boxes, out=out)
    assert boxes.read_bytes() == before
    for name in ("out.csv", "out.json") * 2:
        for_videos.predict(video, boxes=boxes, out=tmp_path / name)
    with pytest.raises(InputsFailed):
        for_videos.predict(tmp_path / "wakl.mp4", out=tmp_path / "out.csv")
    for_videos.predict(video, boxes=boxes, out=boxes, overwrite=True)
    assert boxes.read_bytes() == (tmp_path / "out.csv").read_bytes()
