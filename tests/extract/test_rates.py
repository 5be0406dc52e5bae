"""One scene gives the same frames of boxes at any frame rate."""

import shutil
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

import jaxsocial
from jaxsocial.data.folds import are_among
from jaxsocial.data.records import LabelGroup
from jaxsocial.data.store import Dataset
from jaxsocial.data.store.reader import clip_frames, clip_seconds
from jaxsocial.errors import UserError
from jaxsocial.extract.config import extraction_config
from jaxsocial.extract.decode import Clip
from jaxsocial.extract.given import Boxed, given_scene
from jaxsocial.extract.media.video import video_rate
from jaxsocial.extract.pipeline import Extractor
from jaxsocial.extract.resample import resample
from jaxsocial.extract.retimed import at_rate_of
from jaxsocial.extract.sampling import sample
from jaxsocial.extract.selection import Selector
from tests.extract.videos import write_video

GREY = np.full((48, 64, 3), 90, np.uint8)
SPEED = 10  # pixels a second
BOXES_ALONE = {"pixels": False, "detector_size": 32}


def box_at(seconds):
    return [SPEED * seconds, 10, SPEED * seconds + 8, 40]


def walker(seconds, listed):
    """One tracked person, whose left edge tells the time, in the `listed` frames."""
    boxes = [box_at(seconds[frame]) for frame in listed]
    return given_scene((64, 48), listed, range(len(listed)), boxes, track=[5] * len(listed))


def times_seen(scene):
    return scene.boxes[:, 0] / SPEED


def sampled(seconds, listed, **keys):
    config = extraction_config({"sample_rate": 25} | keys)
    selection = Selector(seconds, np.int32(listed), config).select(range(len(seconds)))
    assert set(selection.frames) <= set(listed)
    return selection.apply(walker(seconds, selection.frames))


@pytest.mark.parametrize("rate", [12, 24, 25, 30000 / 1001, 60])
@pytest.mark.parametrize(
    "keys", [{"frames": 8}, {"frames": 32}, {"frames": 99}, {"offsets": "-9,0,8"}]
)
def test_any_rate_is_sampled_at_the_same_instants(rate, keys):
    count = int(2 * rate)
    config = extraction_config(keys)
    scene = sampled(np.arange(count) / rate, range(count), **keys)
    expected = sample(50, config.frames, config.offsets) / 25
    np.testing.assert_allclose(times_seen(scene), expected, atol=2e-3)
    assert scene.seconds == pytest.approx(count / rate)


@pytest.mark.parametrize("seed", range(10))
def test_a_variable_rate_and_sparse_boxes_are_sampled_by_the_clock(seed):
    rng = np.random.default_rng(seed)
    seconds = np.sort(np.r_[0, np.arange(1, 58) / 30 + rng.uniform(-0.01, 0.01, 57), 1.96, 1.98])
    scene = sampled(seconds, range(0, 60, rng.integers(1, 8)), frames=20)
    np.testing.assert_allclose(times_seen(scene), sample(50, 20, None) / 25, atol=2e-3)


def test_a_video_at_the_datasets_rate_keeps_its_frames_though_the_first_lingers():
    scene = sampled(np.r_[0, 3:22] / 25, range(20), frames=4)
    assert scene.source_frames.tolist() == [2, 7, 12, 17]


def test_a_run_that_recorded_no_rate_counts_frames():
    scene = sampled(np.arange(120) / 60, range(120), offsets="0,10", sample_rate=None)
    assert scene.source_frames.tolist() == [55, 65]


@pytest.mark.parametrize("seed", range(20))
def test_resampling_matches_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    times = np.cumsum(rng.uniform(0.1, 0.3, 6))
    instants = np.sort(rng.uniform(times[0], times[-1], 9))
    frame, track = np.nonzero(rng.random((6, 3)) < 0.7)
    boxes = rng.uniform(0, 50, (len(frame), 4))
    scene = given_scene((64, 48), range(6), frame, boxes, track=track - 1)
    scene = replace(scene, box_features=np.arange(len(frame))[:, None])
    expected, rows = [], []
    for instant in instants:
        near = np.abs(times - instant).argmin()
        lag = instant - times[near]
        far = near + int(np.sign(lag))
        for row in np.flatnonzero(frame == near):
            box = boxes[row]
            if track[row] > 0 and abs(lag) > 1.5e-3:
                for other in boxes[(frame == far) & (track == track[row])]:
                    box = box + (other - box) * lag / (times[far] - times[near])
            expected.append(box)
            rows.append(row)
    got = resample(scene, times, instants)
    np.testing.assert_allclose(got.boxes, expected, atol=1e-4)
    assert got.box_features[:, 0].tolist() == rows


@pytest.mark.parametrize("count", [3, 25])
def test_a_labelled_frame_is_kept_exactly_once(count):
    groups = {
        "act": LabelGroup(("a", "b"), False, "person"),
        "tie": LabelGroup(("c",), False, "pair"),
    }
    frame = np.arange(10).repeat(2)
    labels = {"act": np.where(frame == 3, [0, 1] * 10, -1), "tie": np.int32([0])}
    scene = given_scene((9, 9), range(10), frame, np.ones((20, 4)), pairs=[6, 7], labels=labels)
    got = resample(scene, np.arange(10.0), np.linspace(0, 9, count), groups)
    labelled = np.flatnonzero(got.labels["act"] >= 0)
    assert got.num_frames == count and got.labels["act"][labelled].tolist() == [0, 1]
    assert got.pairs[got.labels["tie"] == 0].tolist() == [labelled.tolist()]


def test_boxes_stay_on_their_kept_pictures():
    scene = replace(walker(np.arange(2), [0, 1]), images=(b"first", b"second"))
    got = resample(scene, np.arange(2.0), np.array([0, 0.3, 0.7]))
    assert got.images == (b"first", b"first", b"second") and times_seen(got).tolist() == [0, 0, 1]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
@pytest.mark.parametrize("rate", [12, Fraction(30000, 1001), 60])
def test_a_video_states_its_rate(tmp_path, suffix, rate):
    video = write_video(tmp_path / f"v.{suffix}", [GREY] * 12, rate=rate)
    assert video_rate(video) == pytest.approx(float(rate))


def write_table(folder, clips):
    """Each clip is a name, a rate, a length in seconds and the step between listed frames."""
    rows = ["video,frame,track,x1,y1,x2,y2,label"]
    for name, rate, seconds, gap in clips:
        for frame in range(0, round(rate * seconds), gap):
            rows.append(",".join(map(str, [name, frame, 1, *box_at(frame / rate), "walk"])))
    (folder / "boxes.csv").write_text("\n".join(rows))
    return folder / "boxes.csv"


def prepare(format, source, out, **keys):
    jaxsocial.prepare(format, source, BOXES_ALONE, validation=0, test=0, out=out, **keys)
    return Dataset(out)


def by_name(dataset):
    return {name: dataset[row] for row, name in enumerate(dataset.index.name.tolist())}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Two seconds at each of three rates, named after it."""
    folder = tmp_path_factory.mktemp("rates")
    for rate in (12, 25, 60):
        write_video(folder / f"{rate}.mp4", [GREY] * 2 * rate, rate=rate)
    return folder


@pytest.mark.parametrize(("gap", "frames"), [(1, 50), (5, 10)])
def test_annotated_clips_of_mixed_rates_get_one_pace(videos, tmp_path, gap, frames):
    table = write_table(tmp_path, [(f"{rate}.mp4", rate, 2, gap) for rate in (12, 25, 60)])
    dataset = prepare("boxes", table, tmp_path / "data", root=videos)
    for scene in by_name(dataset).values():
        np.testing.assert_allclose(times_seen(scene), np.arange(frames) * gap / 25, atol=2e-3)
    assert clip_seconds(dataset) == (2, 2)
    with pytest.raises(UserError, match="state their own rates"):
        prepare("boxes", table, tmp_path / "other", root=videos, fps=30)


def test_listed_videos_of_mixed_rates_get_one_pace(videos, tmp_path):
    boxes = write_table(tmp_path, [(f"{rate}.mp4", rate, 2, 1) for rate in (12, 25, 60)])
    (tmp_path / "clips.csv").write_text("path,label\n12.mp4,a\n25.mp4,a\n60.mp4,a")
    boxes.write_text(boxes.read_text().replace(",label", "").replace(",walk", ""))
    dataset = prepare("videos", tmp_path / "clips.csv", tmp_path / "data", root=videos, boxes=boxes)
    for scene in by_name(dataset).values():
        np.testing.assert_allclose(times_seen(scene), sample(50, 32, None) / 25, atol=2e-3)
    assert dataset.index.seconds.tolist() == pytest.approx([2, 2, 2])


@pytest.mark.parametrize("lengths", [(1, 1, 1), (0.6, 1, 2)], ids=["one pattern", "all lengths"])
def test_new_input_is_sampled_at_the_pace_of_boxes_without_videos(videos, tmp_path, lengths):
    clips = [(f"gone{n}.mp4", 50, seconds, 10) for n, seconds in enumerate(lengths)]
    dataset = prepare("boxes", write_table(tmp_path, clips), tmp_path / "data", fps=50)
    assert dataset.index.seconds.tolist() == pytest.approx(lengths)
    for frame in range(80):
        Image.fromarray(GREY).save(tmp_path / f"{frame}.png")
    inputs = {rate: Clip(videos / f"{rate}.mp4") for rate in (12, 25, 60)}
    extractor = Extractor.for_schema(dataset.schema)
    for rate, clip in (inputs | {40: Clip(tmp_path, fps=40)}).items():
        boxed = Boxed(clip, walker(np.arange(2 * rate) / rate, range(2 * rate)))
        segments = list(extractor.segments(boxed, 1, 0.5))
        assert [segment.start for segment in segments] == pytest.approx([0, 0.5, 1])
        for segment in segments:
            np.testing.assert_allclose(np.diff(times_seen(segment.scene)), [0.2] * 4, atol=4e-3)


def test_a_dataset_of_another_rate_is_read_at_the_runs(tmp_path):
    datasets = {
        rate: prepare(
            "boxes", write_table(tmp_path, [("v", rate, 2, 1)]), tmp_path / str(rate), fps=rate
        )
        for rate in (12, 25, 60)
    }
    for dataset in datasets.values():
        scene = at_rate_of(datasets[25].schema, dataset)[0]
        np.testing.assert_allclose(times_seen(scene), np.arange(50) / 25, atol=2e-3)


@pytest.mark.parametrize("long", [3, 60])
def test_one_long_clip_does_not_count_as_the_length_of_clips(tmp_path, long):
    clips = [(f"v{n}", 25, seconds, 5) for n, seconds in enumerate([1, 1, long])]
    dataset = prepare("boxes", write_table(tmp_path, clips), tmp_path / "data")
    assert clip_seconds(dataset) == (1, 1) and clip_frames(dataset) == (25, 25)


@pytest.mark.parametrize("rate", [12, 25, 60])
def test_boxes_that_every_sampled_frame_misses_are_still_seen(rate):
    scene = sampled(np.arange(4 * rate) / rate, range(rate // 4), frames=2)
    assert len(scene.boxes) == 2 and scene.seconds == pytest.approx(4)


def test_a_renamed_video_is_a_copy_under_any_settings_unless_its_boxes_differ(videos, tmp_path):
    digests = []
    for name, frames, gap in (("a.mp4", 4, 1), ("b.mp4", 8, 1), ("c.mp4", 4, 5)):
        shutil.copy(videos / "25.mp4", tmp_path / name)
        boxes = write_table(tmp_path, [(name, 25, 2, gap)])
        boxes.write_text(boxes.read_text().replace(",label", "").replace(",walk", ""))
        (table := tmp_path / "clips.csv").write_text(f"path,label\n{name},a")
        digests.append(
            prepare("videos", table, tmp_path / name[0], boxes=boxes, frames=frames).digests
        )
    assert [are_among(other, digests[0]).item() for other in digests[1:]] == [True, False]
