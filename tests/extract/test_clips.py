"""Which frames are decoded, and which given boxes go with them."""

import io
import weakref

import numpy as np
import pytest
from PIL import Image

from jaxsocial.errors import UserError
from jaxsocial.extract.clips import Pictured, decode_clip, decode_spans
from jaxsocial.extract.config import extraction_config
from jaxsocial.extract.decode import Clip
from jaxsocial.extract.given import Boxed, given_scene
from jaxsocial.extract.sampling import sliding_spans
from tests.extract.videos import write_video

FRAMES = 50


def config(**values):
    return extraction_config({"detector_size": 32, "backbone_size": 32} | values)


def numbers_shown(pixels):
    return [round(np.mean(frame) / 5) for frame in pixels]


def boxes_in(numbers, size=(0, 0)):
    """A box for each frame, whose left edge is the frame's number."""
    boxes = [[n, 0, n + 1, 1] for n in numbers]
    return given_scene(size, numbers, range(len(numbers)), boxes)


@pytest.fixture(scope="module", params=["mp4", "avi", "folder"])
def video(request, tmp_path_factory):
    """Each frame's grey is five times its number."""
    folder = tmp_path_factory.mktemp("video")
    frames = [np.full((48, 64, 3), 5 * n, np.uint8) for n in range(FRAMES)]
    if request.param == "folder":
        for number, frame in enumerate(frames):
            Image.fromarray(frame).save(folder / f"{number}.png")
        return folder
    if request.param == "mp4":
        return write_video(folder / "v.mp4", frames, g="8", qp="1")
    return write_video(folder / "v.avi", frames, "ffv1", "yuv444p")


def test_offsets_are_centred_and_a_short_clip_repeats_its_ends(video):
    spaced = config(offsets="9,-10,0")
    assert numbers_shown(decode_clip(Clip(video), spaced).pixels) == [15, 25, 34]
    [decoded] = decode_spans(Clip(video), [range(40, 44)], spaced)
    assert numbers_shown(decoded.pixels) == decoded.scene.source_frames.tolist() == [40, 42, 43]


@pytest.mark.parametrize(("length", "stride"), [(12, 5), (4, 17), (50, 1)])
def test_each_span_gets_its_own_frames(video, length, stride):
    spans = [range(start, start + length) for start in range(0, FRAMES - length + 1, stride)]
    for span, decoded in zip(
        spans, decode_spans(Clip(video), spans, config(frames=2)), strict=True
    ):
        expected = [span[length // 4], span[3 * length // 4]]
        assert numbers_shown(decoded.pixels) == decoded.scene.source_frames.tolist() == expected


def test_a_frame_is_let_go_after_its_last_span(video):
    spans, references = [range(start, start + 2) for start in range(FRAMES - 1)], []
    for decoded in decode_spans(Clip(video), spans, config()):
        references.append(weakref.ref(decoded.pixels[0]))
        assert 1 <= sum(frame() is not None for frame in references) <= 2


def test_frames_move_to_sparse_boxes_but_not_into_a_gap(video):
    sparse = decode_clip(Boxed(Clip(video), boxes_in([0, 10, 20, 30, 40])), config(frames=3))
    assert numbers_shown(sparse.pixels) == sparse.scene.boxes[:, 0].tolist() == [10, 20, 40]
    late = decode_clip(Boxed(Clip(video), boxes_in(range(30, 50))), config(frames=3))
    assert numbers_shown(late.pixels) == [8, 25, 41]
    assert late.scene.frame.tolist() == [2] and late.scene.boxes[0, 0] == 41


def test_boxes_are_scaled_to_the_picture_and_refused_where_they_cannot_be_its_own(video):
    decoded = decode_clip(Boxed(Clip(video), boxes_in([25], (128, 96))), config(frames=1))
    assert decoded.scene.size == (64, 48) and decoded.scene.boxes.tolist() == [[12.5, 0, 13, 0.5]]
    with pytest.raises(UserError, match="shown at 64x48, but its boxes were drawn on 48x64"):
        decode_clip(Boxed(Clip(video), boxes_in([25], (48, 64))), config())
    with pytest.raises(UserError, match="has frames 0 to 49, but its boxes lie in 1 to 50"):
        decode_clip(Boxed(Clip(video), boxes_in([1, 50])), config())


def test_settled_frames_are_kept_as_jpeg(video):
    kept = config(keep_frames=True, image_size=(40, 72))
    decoded = decode_clip(Pictured(boxes_in([3, 19, 49]), video), kept)
    images = [Image.open(io.BytesIO(image)) for image in decoded.scene.images]
    assert {(image.format, image.size) for image in images} == {("JPEG", (40, 72))}
    assert numbers_shown(images) == numbers_shown(decoded.pixels) == [3, 19, 49]
    with pytest.raises(UserError, match="Frame 50 cannot be decoded"):
        decode_clip(Pictured(boxes_in([3, 50]), video), kept)


@pytest.mark.parametrize("seed", range(20))
def test_sliding_spans_cover_a_clip_of_variable_rate(seed):
    rng = np.random.default_rng(seed)
    seconds = 3 + np.cumsum(rng.exponential(0.1, rng.integers(1, 80)))
    length = rng.uniform(0.05, 3)
    times, spans = sliding_spans(7, seconds, length, length * rng.uniform(0.2, 1))
    assert set().union(*spans) == set(range(7, 7 + len(seconds)))
    assert times[0][0] == seconds[0] and times[-1][1] >= seconds[-1]
    for (start, _), span in zip(times, spans, strict=True):
        inside = [n + 7 for n, time in enumerate(seconds) if start <= time < start + length]
        assert list(span) == (inside or [6 + (seconds < start).sum()])


@pytest.mark.parametrize(("length", "stride"), [(0, 1), (1, -1), (1, 1e-9), (np.nan, 1)])
def test_senseless_segments_are_refused(length, stride):
    with pytest.raises(UserError, match="Segments of"):
        sliding_spans(0, np.arange(100) / 10, length, stride)
