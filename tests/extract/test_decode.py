import subprocess
import sys
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip, probe, read_frames
from jaxsocial.extract.media import packets, video
from jaxsocial.extract.media.hdr import HLG, tone_mapped
from tests.extract.videos import moving_pattern, write_video

FORMATS = {
    "h264.mp4": {"g": "12", "bf": "3"},
    "open_gop.mp4": {"x264-params": "keyint=12:open-gop=1:b-adapt=0:bframes=3:scenecut=0"},
    "h264.mkv": {"g": "12"},
    "h264.ts": {"g": "12"},
    "h264.flv": {"g": "12"},
    "raw.h264": {"g": "12"},
    "hevc.mov": {"codec": "libx265", "x265-params": "keyint=12:log-level=none"},
    "vp9.webm": {"codec": "libvpx-vp9", "g": "12", "cpu-used": "5"},
    "mpeg4.avi": {"codec": "mpeg4", "g": "12", "bf": "2"},
    "mpeg2.mpg": {"codec": "mpeg2video", "g": "12", "bf": "2"},
}


def read(path, frames=1000, start=None, end=None):
    return read_frames(Clip(path, start, end), frames, lambda size: size)


def every_frame(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.fixture
def decoded(monkeypatch):
    """Grows by one for each frame that the decoder gives."""
    decoded_frames, decode = [], video._decode

    def counted(*args, **options):
        return (decoded_frames.append(1) or frame for frame in decode(*args, **options))

    monkeypatch.setattr(video, "_decode", counted)
    return decoded_frames


@pytest.mark.parametrize("name", FORMATS)
def test_any_range_gives_the_frames_of_a_plain_decode(tmp_path, name):
    path = write_video(tmp_path / name, moving_pattern(60), **FORMATS[name])
    truth, rng = every_frame(path), np.random.default_rng(0)
    assert probe(path) == {"frames": 60, "width": 64, "height": 48}
    for first, stop in [(0, 60), *(sorted(rng.choice(61, 2, replace=False)) for _ in range(25))]:
        count = min(rng.integers(1, 12), stop - first)
        got = read(path, count, first / 10, stop / 10)
        middles = [first + int((i + 0.5) * (stop - first) / count) for i in range(count)]
        assert got.source_frames.tolist() == middles
        np.testing.assert_array_equal(got.pixels, truth[middles])


@pytest.mark.parametrize("name", ["h264.mp4", "open_gop.mp4", "h264.ts", "mpeg4.avi"])
def test_clips_of_a_film_read_its_index_once_and_decode_little(
    tmp_path, monkeypatch, decoded, name
):
    path = write_video(tmp_path / name, moving_pattern(600), **FORMATS[name])
    reads, read_index = [], packets._read
    monkeypatch.setattr(packets, "_read", lambda path: reads.append(1) or read_index(path))
    for start in (55, 20, 40):
        assert read(path, 10, start, start + 1).source_frames[0] == 10 * start
    assert len(reads) == 1
    assert len(decoded) <= 3 * 25


def test_frames_that_no_sample_needs_are_not_decoded(tmp_path, decoded):
    options = {"x264-params": "b-adapt=0:bframes=3:scenecut=0"}
    read(write_video(tmp_path / "a.mp4", moving_pattern(200), **options), 8)
    assert len(decoded) < 120


def test_a_replaced_file_is_read_anew(tmp_path):
    for frames in (5, 9):
        assert len(read(write_video(tmp_path / "a.mp4", moving_pattern(frames))).pixels) == frames


def test_a_stream_cut_between_key_frames_is_sampled_over_what_decodes(tmp_path):
    path = write_video(tmp_path / "a.ts", moving_pattern(60), g="12", bf="0")
    stored = path.read_bytes()
    path.write_bytes(stored[len(stored) // 188 // 3 * 188 :])
    truth = every_frame(path)
    assert 0 < len(truth) < 40
    got = read(path, 2)
    assert got.source_frames.tolist() == [len(truth) // 4, 3 * len(truth) // 4]
    np.testing.assert_array_equal(got.pixels, truth[got.source_frames])


def test_memory_does_not_follow_the_length(tmp_path):
    peaks = []
    for frames in (30, 600):
        path = write_video(tmp_path / f"{frames}.avi", moving_pattern(frames, 160, 120), "mpeg4")
        read(path, 8)
        tracemalloc.start()
        read(path, 8)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("mirror", [False, True])
def test_rotation_and_mirror_tags(tmp_path, turns, mirror):
    path = write_video(
        tmp_path / "a.mp4",
        moving_pattern(1),
        prepare=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirror),
    )
    shown = np.rot90(every_frame(path)[0], turns)[:, :: -1 if mirror else 1]
    got = read(path)
    assert got.size == shown.shape[1::-1]
    np.testing.assert_array_equal(got.pixels, [shown])


def test_wide_pixels_and_odd_sizes(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = write_video(tmp_path / "a.mp4", moving_pattern(2, 33, 17), "libx264", "yuv444p", widen)
    assert probe(path) == {"frames": 2, "width": 66, "height": 17}
    assert read_frames(Clip(path), 5, lambda _: (96, 32)).pixels[1].shape == (32, 96, 3)


def test_a_title_in_another_encoding_is_no_obstacle(tmp_path):
    def entitle(stream):
        stream.container.metadata["title"] = "cafe"

    path = write_video(tmp_path / "a.mp4", moving_pattern(2), prepare=entitle)
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert probe(path)["frames"] == 2


def test_a_folder_is_read_in_natural_order(tmp_path):
    for name, shade in {"f10.png": 30, "F2.PNG": 20, "f1.bmp": 10}.items():
        Image.new("L", (5, 3), shade).save(tmp_path / name)
    (tmp_path / "._f1.png").write_text("left by a file manager")
    (tmp_path / "notes.txt").write_text("not a frame")
    assert [pixels[0, 0, 0] for pixels in read(tmp_path).pixels] == [10, 20, 30]
    assert probe(tmp_path) == {"frames": 3, "width": 5, "height": 3}


def test_images_of_every_kind(tmp_path):
    upright = moving_pattern(1)[0]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "sideways.png", exif=exif)
    np.testing.assert_array_equal(read(tmp_path / "sideways.png").pixels, [upright])
    Image.fromarray(upright[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    np.testing.assert_array_equal(read(tmp_path / "deep.png").pixels[0], upright[..., [0, 0, 0]])
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "print.jpg")
    np.testing.assert_allclose(read(tmp_path / "print.jpg").pixels[0][0, 0], [255, 0, 0], atol=2)


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.ts", "a.jpg"])
@pytest.mark.parametrize("content", [None, b"", b"not pixels" * 50])
def test_missing_and_broken_files_are_named(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        probe(tmp_path / name)


def test_ranges_without_frames_and_folders_without_images(tmp_path):
    path = write_video(tmp_path / "a.mp4", moving_pattern(10))
    for start, end in ((5, None), (0.5, 0.5), (0.7, 0.2)):
        with pytest.raises(UserError, match=r"a.mp4: No frame lies.*0.90 s"):
            read(path, start=start, end=end)
    with pytest.raises(UserError, match="holds no images"):
        read(tmp_path)
    Image.new("L", (4, 4)).save(tmp_path / "1.png")
    with pytest.raises(UserError, match="no times"):
        read(tmp_path, start=1)


def test_settings_and_decoding_do_not_import_jax():
    code = "import sys, jaxsocial.extract.config, jaxsocial.extract.decode; print(*sys.modules)"
    assert "jax" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.parametrize(
    ("name", "frames"),
    [
        ("videos/one-by-one-person-detection.mp4", 1394),
        ("videos/chaplin.mp4", 241),
        ("videos/bt601.mov", 30),
        ("videos/sample_shorter_audio.mp4", 72),
        ("videos/dolbyVision-hdr.MOV", 4),
        ("videos/no_duration.webm", 74),
        ("videos/sample.avi", 96),
        ("ut_interaction/segmented_set1/0_1_4.avi", 108),
    ],
)
def test_real_videos_are_decoded_in_one_pass(real_data, decoded, name, frames):
    got = read(real_data / name, 8)
    assert len(decoded) <= frames
    assert probe(real_data / name)["frames"] == frames
    pixels = dict(zip(got.source_frames.tolist(), got.pixels, strict=True))
    assert len(pixels) == min(frames, 8)
    with av.open(str(real_data / name)) as container:
        for number, frame in enumerate(container.decode(video=0)):
            if number in pixels:
                shown = np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90)
                if "hdr" in name:
                    assert np.abs(pixels[number].astype(int) - tone_mapped(shown, HLG)).mean() < 3
                else:
                    assert np.abs(pixels[number].astype(int) - shown).max() <= 1


def test_real_images(real_data):
    images = {path.name: read(path).pixels[0] for path in (real_data / "images").iterdir()}
    assert all(image.dtype == np.uint8 and image.shape[2] == 3 for image in images.values())
    assert np.abs(images["Portrait_1.jpg"].astype(int) - images["Portrait_6.jpg"]).mean() < 3
