import itertools
import shutil

import numpy as np
import pytest

import jaxsocial
from jaxsocial import UserError
from tests.data.ragged import save_clips
from tests.extract.tiny_weights import tiny_options
from tests.extract.videos import moving_pattern, write_video

SMALL = {"model.width": 8, "model.layers": 1, "model.scales": 1, "model.lstm": False}


def assert_same_scores(got, want):
    assert [p["scores"] for p in got] == [pytest.approx(p["scores"], abs=1e-5) for p in want]


@pytest.fixture(scope="module")
def predictor(tiny_run, tmp_path_factory):
    """Of a run that has moved, and whose dataset is gone."""
    moved = shutil.copytree(tiny_run, tmp_path_factory.mktemp("elsewhere") / "run")
    manifest = moved / "jaxsocial_run.json"
    manifest.write_text(manifest.read_text().replace('/dataset"', '/gone"'))
    predictor = jaxsocial.load(moved)
    assert not predictor.run.dataset_path.exists()
    return predictor


def test_arrays_get_the_scores_of_evaluation(predictor, tiny_run, clips, tmp_path):
    want = jaxsocial.evaluate(tiny_run, split="all")["predictions"]
    many = save_clips(tmp_path / "many.npz", [clips[row] for row in range(9)])
    one = save_clips(tmp_path / "one.npz", [clips[40]])
    assert_same_scores(predictor.predict(many, one), [*want[:9], want[40]])
    assert_same_scores(predictor.predict(str(one)), [want[40]])
    (tmp_path / "many.npz").unlink()
    assert_same_scores(predictor.predict(tmp_path), [want[40]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"box_features": np.ones((1, 7, 4, 5))}, "5 box features, and the run was trained on 6"),
        ({"frame_features": np.full((1, 7, 4), np.nan)}, "NaN"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(predictor, clips, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        predictor.predict(save_clips(tmp_path / "clip.npz", [clips[5]], **changes))


def test_a_run_on_the_users_own_features_reads_no_video(predictor, tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        predictor.predict(tmp_path / "clip.mp4")
    with pytest.raises(UserError, match=r"cannot read videos.*\.npz"):
        predictor.predict(write_video(tmp_path / "clip.mp4", moving_pattern(2)))


def check_videos(folder, videos, options):
    """From video files to a run, which must score each file as evaluation did."""
    rows = [f"{video},{'ab'[i % 2]},train" for i, video in enumerate(videos)]
    (folder / "clips.csv").write_text("\n".join(["path,label,split", *rows]))
    jaxsocial.prepare("videos", folder / "clips.csv", options, out=folder / "data")
    settings = {"train.steps": 5, "train.batch_size": 4, "model.inputs": "both"}
    jaxsocial.train("msgrm/demo", SMALL, settings, data=folder / "data", out=folder / "run")
    want = jaxsocial.evaluate(folder / "run", split="all")["predictions"]
    assert len({p["scores"]["a"] for p in want}) == len(videos)
    shutil.rmtree(folder / "data")
    predictor = jaxsocial.load(folder / "run")
    got = predictor.predict(*videos[::-1])
    assert [p["input"] for p in got] == list(map(str, videos[::-1]))
    assert_same_scores(got, want[::-1])
    return predictor


def test_a_video_gets_the_scores_of_evaluation(tmp_path):
    videos = [
        write_video(tmp_path / f"{seed}.mp4", moving_pattern(frames, seed=seed))
        for seed, frames in enumerate([9, 2, 4, 13, 6])
    ]
    predictor = check_videos(tmp_path, videos, tiny_options(tmp_path))
    (tmp_path / "broken.mp4").write_text("no video")
    with pytest.raises(UserError, match=r"broken\.mp4"):
        predictor.predict(videos[0], tmp_path / "broken.mp4")


def test_boxes_without_sizes_or_tracks_get_the_scores_of_evaluation(tmp_path):
    rng, rows = np.random.default_rng(0), ["video,frame,x,y,w,h,label"]
    videos = [write_video(tmp_path / f"{n}.mp4", moving_pattern(4)) for n in range(4)]
    for number, video in enumerate(videos):
        for frame, left in itertools.product(range(4), (2, 30)):
            rows.append(f"{video},{frame},{left + rng.uniform(0, 9)},4,9,30,{'ab'[number % 2]}")
    (tmp_path / "boxes.csv").write_text("\n".join(rows))
    (tmp_path / "new.csv").write_text("\n".join(row.rpartition(",")[0] for row in rows))
    options = {"pixels": False, "detector_size": 32, "validation": 0, "test": 0}
    jaxsocial.prepare("boxes", tmp_path / "boxes.csv", options, out=tmp_path / "data")
    jaxsocial.train(
        "msgrm/demo", SMALL, "train.steps=2", data=tmp_path / "data", out=tmp_path / "run"
    )
    want = jaxsocial.evaluate(tmp_path / "run", split="all")["predictions"]
    assert len({p["scores"]["a"] for p in want}) == len(videos)
    assert_same_scores(
        jaxsocial.load(tmp_path / "run").predict(*videos, boxes=tmp_path / "new.csv"), want
    )


def test_a_real_video_gets_the_scores_of_evaluation(real_data, tmp_path):
    videos = sorted((real_data / "ut_interaction").rglob("*.avi"))[:2]
    check_videos(tmp_path, videos, {"frames": 2})
