"""Reads image files as a viewer shows them: upright, opaque and in sRGB."""

import functools
import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from PIL.Image import Transpose

from jaxsocial.errors import UserError
from jaxsocial.extract.sampling import Size

MAX_PIXELS = 175_000_000  # of an image or a frame; Pillow opens none above 179 million
_UNREADABLE = (OSError, EOFError, RuntimeError, SyntaxError, ValueError, struct.error)
# By EXIF orientation. Those from 5 on are stored sideways.
_TO_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}


def image_size(path: Path) -> Size:
    """Returns an image's width and height as shown, from its header."""
    with _opened(path) as image:
        return image.size[::-1] if _orientation(image) >= 5 else image.size


def read_image(path: Path, size: Size) -> UInt8[np.ndarray, "height width 3"]:
    """Returns an image's RGB pixels, stretched to `size`."""
    with _opened(path) as stored:
        orientation, profile = _orientation(stored), stored.info.get("icc_profile")
        width, height = size[::-1] if orientation >= 5 else size
        stored.draft(None, (2 * width, 2 * height))  # a large JPEG decodes faster at a part of it
        image = _opaque(stored).resize((width, height), Image.Resampling.BILINEAR)
    to_srgb = profile and _to_srgb(profile, image.mode)
    image = to_srgb.apply(image) if to_srgb else image.convert("RGB")
    return np.asarray(image.transpose(_TO_UPRIGHT[orientation]) if orientation > 1 else image)


def too_large(path: Path) -> UserError:
    """Returns the error for a picture with more than `MAX_PIXELS`."""
    return UserError(f"{path}: A picture may have at most {MAX_PIXELS:,} pixels. Scale it down.")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with _open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise too_large(path) from None
    except _UNREADABLE as error:
        reason = str(error).strip()
        raise UserError(f"{path}: Cannot decode this image ({reason}). Replace it.") from None


def _open(path: Path) -> Image.Image:
    """Opens an image. The large HEIF plug-in is imported only for a file that Pillow cannot read.

    The suffix cannot decide this, since phones also save HEIC as `.jpg`.
    """
    try:
        return Image.open(path)
    except UnidentifiedImageError:
        from pillow_heif import register_heif_opener

        register_heif_opener()
        return Image.open(path)


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        tag = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, struct.error):  # damaged metadata leaves the picture whole
        return 1
    return tag if tag in _TO_UPRIGHT else 1


def _opaque(image: Image.Image) -> Image.Image:
    """Returns the image in RGB or CMYK, with what was transparent turned white."""
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(np.nan_to_num(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("RGB", "CMYK") else image.convert("RGB")


def _eight_bits(grey: np.ndarray) -> Image.Image:
    """Scales grey values to bytes, where Pillow would clip them. Values up to 255 stay."""
    peak = grey.max()
    scale = 255 if grey.dtype.kind == "f" and peak <= 1 else 1 if peak <= 255 else 1 / 257
    return Image.fromarray((grey * np.float32(scale)).clip(0, 255).round().astype(np.uint8))


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform, or None if the profile is sRGB, damaged or for another mode."""
    try:
        embedded = ImageCms.getOpenProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(embedded).startswith("sRGB"):
            return None
        shared_by_threads = ImageCms.Flags.NOCACHE
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(embedded, srgb, mode, "RGB", flags=shared_by_threads)
    except ImageCms.PyCMSError:
        return None
