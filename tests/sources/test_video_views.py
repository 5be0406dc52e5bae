import av
import numpy as np
import pytest

import jaxsocial
from jaxsocial.data.store import Dataset
from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip
from jaxsocial.sources import video_views
from jaxsocial.sources.video_views import audio, motion
from jaxsocial.sources.video_views.annotations import list_videos
from jaxsocial.sources.video_views.extractor import decode
from jaxsocial.sources.video_views.options import VideoViewOptions, ViewConfig
from tests.extract.tiny_weights import write_resnet
from tests.extract.videos import moving_pattern, write_video


def sliding_square(frames, speed=2):
    """A textured square of 24 pixels that begins at (8, 32), and slides right over a wall."""
    wall, square = (moving_pattern(1, side, side, seed)[0] for side, seed in ((96, 0), (24, 1)))
    pictures = [wall.copy() for _ in range(frames)]
    for number, picture in enumerate(pictures):
        picture[32:56, 8 + speed * number : 32 + speed * number] = square
    return pictures


def write_with_sound(path, frames, samples, rate=22_050):
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", 10, width=96, height=96)
        sound = container.add_stream("pcm_s16le", rate, layout="mono")
        for frame in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame)))
        block = av.AudioFrame.from_ndarray((samples[None] * 2**15).astype("i2"), "s16", "mono")
        block.sample_rate = rate
        container.mux([*video.encode(), *sound.encode(block), *sound.encode()])
    return path


def tone(hertz, seconds=1, rate=22_050):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(seconds * rate) / rate)


def test_trajectories_follow_what_moves():
    paths = 96 * motion.trajectories(sliding_square(8))
    inside = (np.abs(paths[0] - [20, 44]) < 8).all(1)
    assert inside.sum() >= 9
    np.testing.assert_allclose(np.median((paths[-1] - paths[0])[inside], 0), [14, 0], atol=2.5)
    assert (np.abs(paths[0, :, 1] - 44) < 30).all()
    assert not motion.trajectories(sliding_square(8, speed=0)).size


@pytest.mark.parametrize("rate", [12, 24, 48])
def test_trajectories_last_as_long_at_any_rate(tmp_path, rate):
    video = write_video(tmp_path / "v.mp4", sliding_square(rate, 48 // rate), rate=rate)
    stops = decode(Clip(video), ViewConfig(size=96, stretches=1)).stops
    (first, before), _, (last, after) = stops
    assert (first / rate, last / rate) == pytest.approx((0.28, 0.68), abs=0.5 / rate)
    on_square = (np.abs(96 * before - [20 + 48 * first / rate, 44]) < 8).all(1)
    assert np.median(96 * (after - before)[on_square, 0]) == pytest.approx(0.4 * 48, rel=0.2)


def test_pooling_reads_the_cells_beneath_the_points():
    rng = np.random.default_rng(0)
    maps, points = rng.random((2, 3, 5, 4)), [rng.random((6, 2)), rng.random((9, 2))]
    read = [
        maps[t, int(3 * y), int(5 * x)]
        for t, frame_points in enumerate(points)
        for x, y in frame_points
    ]
    expected = np.mean(read, 0) / maps.max((0, 1, 2))
    np.testing.assert_allclose(motion.pool_along(maps, points), expected, rtol=1e-5)


def test_sound_is_cut_and_resampled(tmp_path):
    samples = np.r_[tone(440), tone(2000), tone(0)]
    path = write_with_sound(tmp_path / "a.mkv", sliding_square(30, 1), samples)
    for start, hertz in enumerate((440, 2000)):
        second = audio.read_samples(Clip(path, start, start + 1))
        assert len(second) == audio.RATE and np.abs(np.fft.rfft(second)).argmax() == hertz
    low, again, high = (audio.audio_view(Clip(path, t, t + 0.4)) for t in (0.1, 0.55, 1.1))
    assert low.shape == (2048,) and np.abs(low - again).sum() < 0.1 * np.abs(low - high).sum()
    assert audio.audio_view(Clip(path, 2.1)) is None


def test_annotations_to_views_to_predictions(tmp_path):
    write_with_sound(tmp_path / "loud.mkv", sliding_square(12), tone(440))
    write_video(tmp_path / "mute.mp4", sliding_square(12, 3))
    write_video(tmp_path / "still.mp4", sliding_square(1))
    (tmp_path / "train.txt").write_text("loud.mkv,9,10.0\r\n\r\nmute.mp4,9,\r\n")
    (tmp_path / "test.txt").write_text("still.mp4,10\n")
    (tmp_path / "names.txt").write_text("9,dog\n10,singing\n")
    files = {"test_file": tmp_path / "test.txt", "label_names": tmp_path / "names.txt"}
    options = files | {"backbone": write_resnet(tmp_path / "weights"), "size": 64, "frames": 3}
    jaxsocial.prepare("video_views", tmp_path / "train.txt", options, out=tmp_path / "data")

    data = Dataset(tmp_path / "data")
    assert data.index.split.tolist() == ["train", "train", "test"]
    assert data.schema.labels["label"].names == ("dog", "singing")
    assert [data[row].labels["label"].tolist() for row in range(3)] == [[0, 1], [0], [1]]
    views = [list(data[row].vectors) for row in range(3)]
    assert views == [["visual", "audio", "motion"], ["visual", "motion"], ["visual"]]
    [(_, again)] = video_views.read_inputs(tmp_path / "loud.mkv", data.schema)
    for name, stored in data[0].vectors.items():
        np.testing.assert_array_equal(again.vectors[name], stored)

    small = {"width": 4, "decoder": [], "gcn": [], "label_width": 2, "fit_steps": 1}
    run, settings = tmp_path / "run", {"model": small, "train.steps": 2, "data.validation": 0}
    jaxsocial.train("subspace/paper", settings, data=data.path, out=run)
    [tested] = jaxsocial.evaluate(run)["predictions"]
    [predicted] = jaxsocial.load(run).predict(tmp_path / "still.mp4")
    assert predicted["scores"] == pytest.approx(tested["scores"], abs=1e-5)
    assert predicted["scores"]["dog"] != 0.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.mp4,1\nb.mp4,2\n", r"line 2: .*b\.mp4 does not exist"),
        ("a.mp4,1\na.mp4,2\n", "line 2: The same clip"),
        ("a.mp4,1,b.mp4,2\n", "one video a line"),
    ],
)
def test_mistakes_in_annotations(tmp_path, text, message):
    (tmp_path / "a.mp4").touch()
    (tmp_path / "tags.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        list_videos(tmp_path / "tags.txt", VideoViewOptions())


def test_the_challenge_s_annotation_file(tmp_path, real_data):
    path = real_data / "multilabel" / "aichallenger_eval_tag.txt"
    for line in path.read_text().split():
        (tmp_path / line.split(",")[0]).touch()
    items, _, groups = list_videos(path, VideoViewOptions(root=str(tmp_path)))
    assert np.bincount([len(item.labels["label"]) for item in items]).tolist() == [0, 461, 35, 4]
    assert groups["label"].multi


def test_real_sound_tracks(real_data):
    for name in ("chaplin.mp4", "bt601.mov", "sample_shorter_audio.mp4"):
        assert np.isfinite(audio.audio_view(Clip(real_data / "videos" / name))).all()
    assert audio.audio_view(Clip(real_data / "videos" / "one-by-one-person-detection.mp4")) is None
