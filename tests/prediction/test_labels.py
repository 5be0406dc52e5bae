"""Labels of any script in rendered pictures."""

import matplotlib
import numpy as np
import pytest
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont, features

from jaxsocial.prediction.render.marks import PLAIN, Tag
from jaxsocial.prediction.render.paint import painted
from jaxsocial.text import fonts

NO_FONT = "\U000efff0"  # unassigned


def drawn(label):
    tag = Tag(0, 0, PLAIN, "7", label, "below")
    return np.asarray(painted(Image.new("RGB", (1280, 60)), [tag]))


def needs_font(text):
    if fonts.drawable(text) != text:
        pytest.skip(f"no installed font has {text}: install the Noto fonts")


@pytest.mark.parametrize("pair", ["拥抱", "あん", "한글", "жд", "éè", "שם", "عس", "कख", "กข"])
def test_letters_are_told_apart_beside_other_scripts(pair):
    needs_font(pair)
    pictures = [drawn(f"aΩ {letter}") for letter in (*pair, NO_FONT, "")]
    assert len({picture.tobytes() for picture in pictures}) == 4


@pytest.mark.parametrize("word", ["مصافحة", "ہاتھوں", "חיבוק", "क्षत्रिय", "握手"])
def test_shaping_and_order_equal_pillows(word):
    needs_font(word)
    if matplotlib.__version_info__ < (3, 11) or not features.check("raqm"):
        pytest.skip("shaping needs matplotlib 3.11, and Pillow with FriBiDi to compare with")
    path = font_manager.findfont(font_manager.FontProperties(family=fonts.families_for(word)[-1:]))
    font, image = ImageFont.truetype(str(path), 100, path.face_index), Image.new("L", (900, 300))
    ImageDraw.Draw(image).text((50, 50), word, 255, font)
    expected, ours = image.crop(image.getbbox()), Image.fromarray(fonts.rasterize(word, 100))
    assert ours.size == pytest.approx(expected.size, abs=4)
    assert np.corrcoef(np.ravel(ours.resize(expected.size)), np.ravel(expected))[0, 1] > 0.85


def test_a_label_without_a_font_leaves_the_number():
    np.testing.assert_array_equal(drawn(NO_FONT * 2), drawn(""))
    assert fonts.drawable(f"a{NO_FONT}\u200c\udc80") == "a□\u200c□"
    assert drawn("é $\\frac$\n").any()
