"""Paints marks onto pixels. The font has Latin letters alone, so other labels stay on the page."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from jaxsocial.extract.sampling import Size
from jaxsocial.render.marks import Mark, Shape, Tag

INK = "#0f172a"  # of text, and of the background of a scene without pixels
SHORTEST, LONGEST = 640, 1280  # a picture's longer side
MOST_LETTERS = 28


def fitted(size: Size, longest: int = LONGEST) -> Size:
    """Large enough to read, and even, as video needs."""
    scale = min(max(*size, SHORTEST), longest) / max(size)
    width, height = (2 * max(round(side * scale / 2), 1) for side in size)
    return width, height


def blank(size: Size) -> Image.Image:
    return Image.new("RGB", fitted(size), INK)


def painted(image: Image.Image, marks: Sequence[Mark]) -> Image.Image:
    """Changes the image."""
    draw, unit = ImageDraw.Draw(image, "RGBA"), max(image.size) / 640
    for shape in (mark for mark in marks if isinstance(mark, Shape)):
        points, color = list(map(tuple, shape.points * image.size)), ImageColor.getrgb(shape.color)
        if shape.fill:
            draw.polygon(points, (*color, round(255 * shape.fill)))
        outline = points + points[:1] if len(points) > 2 else points
        draw.line(outline, (*color, round(255 * shape.opacity)), max(round(unit * shape.width), 1))
    for tag in (mark for mark in marks if isinstance(mark, Tag)):
        label = tag.label[:MOST_LETTERS] if tag.label.isascii() and tag.label.isprintable() else ""
        plate = _plate(f"{tag.number} {label}".strip(), tag.color, round(11 * unit))
        shift = {"above": (0, 1), "inside": (0, 0), "middle": (0.5, 0.5)}[tag.place]
        corner = np.multiply((tag.x, tag.y), image.size) - np.multiply(shift, plate.size)
        x, y = corner.clip(0, np.subtract(image.size, plate.size).clip(0)).round().astype(int)
        image.paste(plate, (x, y))
    return image


def smoothly_painted(image: Image.Image, marks: Sequence[Mark]) -> Image.Image:
    """Pillow's lines are jagged, unless they are drawn large and then reduced."""
    large = image.resize((2 * image.width, 2 * image.height), Image.Resampling.NEAREST)
    return painted(large, marks).reduce(2)


@lru_cache(maxsize=1024)
def _plate(text: str, color: str, points: int) -> Image.Image:
    font = ImageFont.load_default(points)
    width, height = round(font.getlength(text) + 0.7 * points), round(1.35 * points)
    plate = Image.new("RGB", (width, height), color)
    ImageDraw.Draw(plate).text((width / 2, height / 2), text, INK, font, anchor="mm")
    return plate
