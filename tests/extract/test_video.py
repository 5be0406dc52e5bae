"""Videos as phones, browsers, editors and accidents leave them."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip, each_frame, frame_times, probe, read_frames
from tests.extract.videos import moving_pattern, write_video

ORANGE = np.array([200, 60, 30])
BT601, BT709, BT2020 = (6, 0.299, 0.114), (1, 0.2126, 0.0722), (9, 0.2627, 0.0593)


def unscaled(size):
    return size


def all_frames(path):
    return np.stack([pixels for _, _, pixels in each_frame(path, None, unscaled)])


def assert_numbered_alike(path, count):
    """Sampling, seeking and playing must agree, or boxes are drawn on other frames."""
    played = all_frames(path)
    assert len(played) == len(frame_times(Clip(path))[1]) == probe(path)["frames"] == count
    late = np.arange(count - 10, count, 2)
    numbers, _, pixels = zip(*each_frame(path, late, unscaled), strict=True)
    assert list(numbers) == late.tolist()
    np.testing.assert_array_equal(pixels, played[late])
    sampled = read_frames(Clip(path), 2, unscaled)
    np.testing.assert_array_equal(sampled.pixels, played[sampled.source_frames])


def colour_video(path, signal, matrix, bits=8, full=False, transfer=2):
    """One frame of R'G'B' `signal`, coded by the standards' formulas."""
    tag, red, blue = matrix
    luma = np.dot(signal, [red, 1 - red - blue, blue])
    chroma = np.array([(signal[2] - luma) / (2 - 2 * blue), (signal[0] - luma) / (2 - 2 * red)])
    codes = (
        [255 * luma, *(128 + 255 * chroma)] if full else [16 + 219 * luma, *(128 + 224 * chroma)]
    )
    frame = av.VideoFrame(32, 32, "yuv420p10le" if bits == 10 else "yuv420p")
    for plane, code in zip(frame.planes, codes, strict=True):
        np.frombuffer(plane, "u2" if bits == 10 else "u1")[:] = round(code * 2 ** (bits - 8))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, options={"qp": "0"})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 32, 32, frame.format.name
        encoder.colorspace, encoder.color_range, encoder.color_trc = tag, 1 + full, transfer
        container.mux([*stream.encode(frame), *stream.encode()])
    return all_frames(path)[0, 16, 16].astype(int)


def copied(source, path, restamp=None, **options):
    with av.open(str(source)) as old, av.open(str(path), "w", options=options) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for number, packet in enumerate(packet for packet in old.demux() if packet.size):
            if restamp:
                packet.time_base, packet.duration = Fraction(1, 1000), 1
                packet.pts = packet.dts = restamp(number)
            packet.stream = stream
            new.mux(packet)
    return path


@pytest.mark.parametrize("matrix", [BT601, BT709, BT2020])
@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("full", [False, True])
def test_colours_follow_the_matrix_and_range(tmp_path, matrix, bits, full):
    got = colour_video(tmp_path / "a.mp4", ORANGE / 255, matrix, bits, full)
    np.testing.assert_allclose(got, ORANGE, atol=3)


def as_pq(light):
    power = (light / 10_000) ** (2610 / 16384)
    return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)


def as_hlg(light):
    scene = light / 1000 * (light @ [0.2627, 0.678, 0.0593] / 1000) ** (-1 / 6)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


@pytest.mark.parametrize(("transfer", "coded"), [(16, as_pq), (18, as_hlg)])
def test_hdr_gives_back_ordinary_colours_and_keeps_highlights_apart(tmp_path, transfer, coded):
    names = (tmp_path / f"{number}.mp4" for number in range(9))

    def shown(light):
        return colour_video(next(names), coded(203 * light), BT2020, 10, transfer=transfer)

    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    for colour in np.array([[180, 120, 90], [60, 110, 170], [100, 100, 100]]):
        np.testing.assert_allclose(shown(to_bt2020 @ (colour / 255) ** 2.4), colour, atol=4)
    white, brighter, brightest = (shown(np.full(3, times))[1] for times in (1.0, 2.0, 4.0))
    assert 215 < white < brighter < brightest


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [
        ("100% 你好 #1?.mp4", "libx264", "yuv444p"),
        ("a.avi", "png", "gray"),
        ("a.mkv", "ffv1", "gray16le"),
        ("a.mov", "prores_ks", "yuv444p10le"),
    ],
)
def test_one_grey_frame_of_an_odd_size(tmp_path, name, codec, pixels):
    path = write_video(tmp_path / name, [np.full((17, 33, 3), 60, np.uint8)], codec, pixels)
    np.testing.assert_allclose(all_frames(path), np.full((1, 17, 33, 3), 60), atol=3)


def test_wide_pixels_are_widened_before_a_turn(tmp_path):
    def tag(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)

    path = write_video(tmp_path / "a.mov", moving_pattern(1), prepare=tag)
    assert all_frames(path).shape == (1, 128, 48, 3)


@pytest.mark.parametrize(
    ("name", "stamps"),
    [("a.mp4", [0, 30, 500, 510, 2000, 2100]), ("a.mkv", [0, 30, 500, 500, 2000, 2100])],
)
def test_a_variable_rate_keeps_its_times(tmp_path, name, stamps):
    steady = write_video(tmp_path / "steady.mp4", moving_pattern(6), bf="0")
    path = copied(steady, tmp_path / name, stamps.__getitem__)
    np.testing.assert_allclose(frame_times(Clip(path))[1], np.divide(stamps, 1000), atol=1e-3)
    np.testing.assert_array_equal(
        read_frames(Clip(path, 0.4, 1), 9, unscaled).pixels, all_frames(steady)[2:4]
    )


def test_stamps_in_the_order_of_storage_do_not_shuffle_frames(tmp_path):
    options = {"x264-params": "keyint=12:b-adapt=0:bframes=3:scenecut=0"}
    right = write_video(tmp_path / "right.mp4", moving_pattern(30), **options)
    assert_numbered_alike(copied(right, tmp_path / "a.mp4", lambda number: 100 * number), 30)


def test_a_wrong_size_in_the_header_is_ignored(tmp_path):
    path = write_video(tmp_path / "a.mp4", moving_pattern(2))
    stored = path.read_bytes()
    at = stored.index(struct.pack(">HH", 64, 48), stored.index(b"stsd"))
    path.write_bytes(stored[:at] + struct.pack(">HH", 128, 96) + stored[at + 4 :])
    assert probe(path) == {"frames": 2, "width": 64, "height": 48}


def test_joined_recordings_keep_one_size_and_one_clock(tmp_path):
    first = write_video(tmp_path / "1.ts", moving_pattern(50), g="12", bf="0")
    second = write_video(tmp_path / "2.ts", moving_pattern(50, 32, 64), g="12", bf="0")
    second = copied(second, tmp_path / "3.ts", lambda number: 100 * number + 7)
    (path := tmp_path / "a.ts").write_bytes(first.read_bytes() + second.read_bytes())
    assert_numbered_alike(path, 100)
    assert read_frames(Clip(path, 7), 1, unscaled).size == (64, 48)
    np.testing.assert_allclose(frame_times(Clip(path))[1], np.arange(100) / 10)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv"])
def test_a_truncated_video_gives_the_frames_that_are_there(tmp_path, name):
    whole = write_video(tmp_path / "whole.mp4", moving_pattern(60), g="12", bf="0")
    path = copied(whole, tmp_path / name, **{"movflags": "faststart"} if ".mp4" in name else {})
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    played = all_frames(path)
    assert 20 < len(played) == probe(path)["frames"] < 60
    np.testing.assert_array_equal(played[:-1], all_frames(whole)[: len(played) - 1])
    assert len(read_frames(Clip(path), 99, unscaled).pixels) == len(played)


def test_frames_after_a_damaged_one_keep_their_numbers(tmp_path):
    path = write_video(tmp_path / "a.mp4", moving_pattern(60), g="12", sc_threshold="0")
    with av.open(str(path)) as container:
        at = list(container.demux())[30].pos
    stored = path.read_bytes()
    path.write_bytes(stored[:at] + b"\xff" * 4 + stored[at + 4 :])
    assert_numbered_alike(path, 60)


def test_a_recording_that_begins_between_key_frames_counts_from_the_first_whole_one(tmp_path):
    path = write_video(tmp_path / "a.ts", moving_pattern(60), g="12", sc_threshold="0")
    path.write_bytes(path.read_bytes()[188 * 20 :])
    with av.open(str(path)) as container:
        assert_numbered_alike(path, len(list(container.decode(video=0))))


@pytest.mark.parametrize("cover", [False, True])
def test_sound_is_no_video_even_with_a_cover(tmp_path, cover):
    with av.open(str(tmp_path / "song.mp4"), "w") as container:
        sound = container.add_stream("aac", 8000)
        if cover:
            art = container.add_stream("mjpeg", width=16, height=16, pix_fmt="yuvj420p")
            art.disposition = av.stream.Disposition.attached_pic
            container.mux(art.encode(av.VideoFrame.from_image(Image.new("RGB", (16, 16)))))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4096), "f4"), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux([*sound.encode(silence), *sound.encode()])
    with av.open(str(tmp_path / "song.mp4")) as container:
        assert len(container.streams.video) == cover
    with pytest.raises(UserError, match=r"song.mp4: This file holds no video"):
        probe(tmp_path / "song.mp4")


def test_text_is_no_video(tmp_path):
    (tmp_path / "notes.txt").write_text("a line of notes\n" * 500)
    with pytest.raises(UserError, match="holds no video"):
        probe(tmp_path / "notes.txt")


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W14000 H14000 F25:1 C420\nFRAME\n")
    with pytest.raises(UserError, match=r"a.y4m: A picture may have at most 175,000,000"):
        probe(tmp_path / "a.y4m")
