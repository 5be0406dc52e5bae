"""Paints marks onto pixels."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from jaxsocial.extract.sampling import Size
from jaxsocial.prediction.render.marks import Mark, Shape, Tag
from jaxsocial.text.escape import one_line

INK = "#0f172a"  # of text, and of the background of a scene without pixels
SHORTEST, LONGEST = 640, 1280  # a picture's longer side
MAX_LETTERS = 28


def picture_size(size: Size, longest: int = LONGEST) -> Size:
    """Returns the size to draw a frame at: large enough to read, and even, as video needs."""
    scale = min(max(*size, SHORTEST), longest) / max(size)
    width, height = (2 * max(round(side * scale / 2), 1) for side in size)
    return width, height


def blank(size: Size) -> Image.Image:
    """Returns a plain background with the proportions of `size`."""
    return Image.new("RGB", picture_size((LONGEST * size[0], LONGEST * size[1])), INK)


def painted(image: Image.Image, marks: Sequence[Mark]) -> Image.Image:
    """Paints the marks onto the image, in place, and returns it."""
    draw, unit = ImageDraw.Draw(image, "RGBA"), max(image.size) / 640
    for shape in (mark for mark in marks if isinstance(mark, Shape)):
        corners, color = list(map(tuple, shape.points * image.size)), ImageColor.getrgb(shape.color)
        if shape.fill:
            draw.polygon(corners, (*color, round(255 * shape.fill)))
        outline = corners + corners[:1] if len(corners) > 2 else corners
        width, alpha = max(round(unit * shape.width), 1), round(255 * shape.opacity)
        if len(corners) == 2:  # a shadow shows a pale line on a pale picture
            draw.line(outline, (0, 0, 0, alpha // 3), width + round(1.5 * unit))
        draw.line(outline, (*color, alpha), width)
    tags = [mark for mark in marks if isinstance(mark, Tag)]
    points = round(unit * (11 if len(tags) <= 8 else 8))
    for tag in tags:
        plate = _plate(tag.number, tag.label, tag.color, points)
        shift = {"above": (0, 1), "below": (0, 0), "middle": (0.5, 0.5)}[tag.anchor]
        corner = np.multiply((tag.x, tag.y), image.size) - np.multiply(shift, plate.size)
        x, y = corner.clip(0, np.subtract(image.size, plate.size).clip(0)).round().astype(int)
        image.paste(plate, (x, y))
    return image


def smoothly_painted(image: Image.Image, marks: Sequence[Mark]) -> Image.Image:
    """Returns a painted copy. Pillow's lines are jagged unless drawn large and then reduced."""
    large = image.resize((2 * image.width, 2 * image.height), Image.Resampling.NEAREST)
    return painted(large, marks).reduce(2)


@lru_cache(maxsize=1024)
def _plate(number: str, label: str, color: str, points: int) -> Image.Image:
    """Returns a tag's text on a rectangle of its colour."""
    label = one_line(label)[:MAX_LETTERS]
    if not label.isascii():
        # Pillow draws with one font at a time. matplotlib is slow to import, so ASCII avoids it.
        from jaxsocial.text import fonts

        label = fonts.drawable(label)
    text = f"{number} {label}".strip()
    if text.isascii():
        font = ImageFont.load_default(points)
        width, height = round(font.getlength(text) + 0.7 * points), round(1.35 * points)
        plate = Image.new("RGB", (width, height), color)
        ImageDraw.Draw(plate).text((width / 2, height / 2), text, INK, font, anchor="mm")
        return plate
    # The left-to-right mark keeps the number on the left of a label in Arabic or Hebrew.
    ink = Image.fromarray(fonts.rasterize(f"\u200e{text}", points))
    width, height = round(ink.width + 0.7 * points), max(round(1.35 * points), ink.height + 2)
    plate = Image.new("RGB", (width, height), color)
    plate.paste(INK, ((width - ink.width) // 2, (height - ink.height) // 2), ink)
    return plate
