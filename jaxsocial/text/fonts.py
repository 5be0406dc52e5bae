"""Finds the installed fonts that cover a text, and draws with them through matplotlib.

matplotlib falls back from font to font for each character. From version 3.11 it also shapes
scripts such as Arabic and Devanagari, and orders right-to-left text.
"""

import unicodedata
import warnings
from contextlib import suppress
from functools import cache

import matplotlib
import matplotlib.style
import numpy as np
from jaxtyping import UInt8
from matplotlib import font_manager
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.font_manager import FontEntry, FontProperties
from matplotlib.ft2font import FT2Font

from jaxsocial.runtime.progress import log

DEFAULT_FAMILY = "DejaVu Sans"  # comes with matplotlib
PLACEHOLDER = "\N{WHITE SQUARE}"


def families_for(text: str) -> list[str]:
    """Returns the font families that together have the text's characters, where any font does."""
    families = (_family_of(char) for char in text if not char.isascii() and _is_visible(char))
    return list(dict.fromkeys([DEFAULT_FAMILY, *filter(None, families)]))


def drawable(text: str) -> str:
    """Returns the text with a square for each character that no font has, or "" if none has any."""
    visible = set(filter(_is_visible, text))
    missing = {char for char in visible if not _family_of(char)}
    if missing:
        _warn_of_missing_font()
    if missing and not any(char.isalnum() for char in visible - missing):
        return ""
    return "".join(PLACEHOLDER if char in missing else char for char in text)


def rasterize(text: str, size: int) -> UInt8[np.ndarray, "height width"]:
    """Returns the opacity of one line of text, `size` pixels to the em, cropped to its ink."""
    with matplotlib.style.context("default"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # invisible ones
        # The default goes last: it has only a part of Urdu, say, and letters join within one font.
        font = FontProperties(family=families_for(text)[::-1], size=size)
        length = RendererAgg(1, 1, 72).get_text_width_height_descent(text, font, False)[0]
        canvas = RendererAgg(round(length) + 2 * size, 4 * size, 72)
        canvas.draw_text(canvas.new_gc(), size, 2.5 * size, text, font, 0)
    opacity = np.asarray(canvas.buffer_rgba())[..., 3]
    rows, columns = np.nonzero(opacity)
    if not len(rows):
        return opacity[:1, :1].copy()
    return opacity[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1].copy()


def _is_visible(char: str) -> bool:
    """Returns whether a character needs a glyph, unlike spaces, joiners and selectors."""
    is_selector = "VARIATION SELECTOR" in unicodedata.name(char, "")
    return not is_selector and unicodedata.category(char) not in ("Cf", "Zs")


@cache
def _family_of(char: str) -> str | None:
    if FT2Font(font_manager.findfont(DEFAULT_FAMILY)).get_char_index(ord(char)):
        return DEFAULT_FAMILY
    for entry in _system_fonts():
        with suppress(OSError, RuntimeError):  # removed since matplotlib listed it
            if FT2Font(entry.fname).get_char_index(ord(char)):
                return entry.name
    return None


@cache
def _system_fonts() -> list[FontEntry]:
    """Returns an upright, regular face of each installed family, with sans-serif ones first."""
    manager = font_manager.fontManager
    # matplotlib's stored list lacks the fonts that were installed after its first import.
    for path in set(font_manager.findSystemFonts()) - {entry.fname for entry in manager.ttflist}:
        with suppress(OSError, RuntimeError):  # such as a bitmap font
            manager.addfont(path)

    def rank(entry: FontEntry) -> tuple[bool, bool, str]:
        return "Sans" not in entry.name, "Mono" in entry.name, entry.name

    # matplotlib's own fonts for formulas have glyphs at the places of other characters.
    regular = {
        entry.name: entry
        for entry in manager.ttflist
        if entry.style == "normal"
        and entry.weight in (400, "normal")
        and not entry.fname.startswith(matplotlib.get_data_path())
        and "lastresort" not in entry.name.lower().replace(" ", "")
    }
    return sorted(regular.values(), key=rank)


@cache
def _warn_of_missing_font() -> None:
    log.warning(
        "No installed font has some characters of the labels, so the pictures leave them out. "
        "Install one for their script, such as Noto Sans."
    )
