import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip, probe, read_frames
from jaxsocial.extract.media.images import image_size, read_image
from tests.extract.videos import moving_pattern

UPRIGHT = moving_pattern(1)[0].repeat(2, 0).repeat(2, 1)
# What a camera stores under each EXIF orientation.
STORED = [
    UPRIGHT,
    UPRIGHT[:, ::-1],
    UPRIGHT[::-1, ::-1],
    UPRIGHT[::-1],
    UPRIGHT.swapaxes(0, 1),
    np.rot90(UPRIGHT),
    UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    np.rot90(UPRIGHT, -1),
]


def shown(path):
    return read_frames(Clip(path), 1, lambda size: size).pixels[0].astype(int)


def exif_of(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


@pytest.mark.parametrize("suffix", ["JPG", "png", "tif", "webp", "HEIC"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_shown_upright(tmp_path, suffix, orientation):
    pillow_heif.register_heif_opener()  # to write one
    path = tmp_path / f"我的 photo.{suffix}"
    Image.fromarray(STORED[orientation - 1]).save(path, exif=exif_of(orientation))
    assert probe(path) == {"frames": 1, "width": 128, "height": 96}
    assert np.abs(shown(path) - UPRIGHT).mean() < 8


def test_a_large_sideways_jpeg_is_scaled_as_a_whole_one(tmp_path):
    large = Image.fromarray(STORED[5].repeat(8, 0).repeat(8, 1))
    large.save(tmp_path / "a.jpg", exif=exif_of(6))
    truth = Image.fromarray(np.rot90(large, -1)).resize((96, 64), Image.Resampling.BILINEAR)
    assert np.abs(read_image(tmp_path / "a.jpg", (96, 64)).astype(int) - truth).mean() < 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("exif", [b"Exif\0\0no directory of tags", exif_of(0), exif_of(9)])
def test_damaged_tags_leave_the_picture_as_it_is(tmp_path, suffix, exif):
    Image.fromarray(UPRIGHT).save(tmp_path / f"a.{suffix}", exif=exif, icc_profile=b"damaged")
    assert np.abs(shown(tmp_path / f"a.{suffix}") - UPRIGHT).mean() < 8


@pytest.mark.parametrize(
    ("name", "dtype", "scale"),
    [
        ("a.png", "u1", 1),
        ("a.png", "u2", 257),
        ("a.png", "u2", 1),
        ("a.pgm", "u2", 257),
        ("a.tif", ">u2", 257),
        ("a.tif", "i4", 1),
        ("a.tif", "f4", 1 / 255),
    ],
)
def test_grey_of_any_depth(tmp_path, name, dtype, scale):
    Image.fromarray((UPRIGHT[..., 0] * float(scale)).astype(dtype)).save(tmp_path / name)
    np.testing.assert_array_equal(shown(tmp_path / name), UPRIGHT[..., [0, 0, 0]])


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_turns_white(tmp_path, mode):
    image = Image.fromarray(np.array([[[50, 50, 50, 255], [0, 0, 0, 0]]], np.uint8))
    (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / "a.png")
    assert shown(tmp_path / "a.png").tolist() == [[[50] * 3, [255] * 3]]


def test_a_colour_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # In this one, the first channel is blue and the last is red.
    profile = profile.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))
    Image.fromarray(UPRIGHT[..., ::-1]).save(tmp_path / "a.png", icc_profile=profile)
    np.testing.assert_allclose(shown(tmp_path / "a.png"), UPRIGHT, atol=1)


def test_a_folder_has_the_size_of_its_first_frame(tmp_path):
    for number, size in enumerate([(8, 6), (4, 4), (3, 9)]):
        Image.new("L", size).save(tmp_path / f"{number}.png")
    assert probe(tmp_path) == {"frames": 3, "width": 8, "height": 6}


def test_a_cut_image_is_named(tmp_path):
    Image.fromarray(UPRIGHT).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(UserError, match=r"a.jpg: Cannot decode this image .*truncated"):
        probe(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    Image.new("L", (1, 1)).save(path := tmp_path / "a.png")
    stored = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + stored[24:29]
    path.write_bytes(stored[:12] + header + struct.pack(">I", zlib.crc32(header)) + stored[33:])
    with pytest.raises(UserError, match="at most 175,000,000 pixels"):
        image_size(path)


def test_real_images_are_not_blank(real_data):
    for path in (real_data / "images").iterdir():
        assert np.ptp(shown(path)) > 200, path
