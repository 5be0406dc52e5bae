"""Writes an H.264 video that browsers play, a frame at a time."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image

from jaxsocial.extract.decode import each_frame
from jaxsocial.prediction.render.paint import buffers

LONGEST = 960
TICK = Fraction(1, 1000)
MAX_RATE = 31  # frames a second; a faster video loses some


class Shot(NamedTuple):
    number: int
    seconds: float
    image: Image.Image


def shots_of(path: Path, seconds: np.ndarray) -> Iterator[Shot]:
    last = -np.inf
    for number, _, pixels in each_frame(path, None, lambda size: buffers(size, LONGEST)):
        # A packet may hold more frames than one, and then the times run out.
        now = seconds[number] if number < len(seconds) else last + 0.04
        if now - last >= 1 / MAX_RATE:
            last = now
            yield Shot(number, now, Image.fromarray(pixels))


class Movie:
    """An MP4 file, which is complete once `finish` returns."""

    def __init__(self, path: Path) -> None:
        self._container = av.open(str(path.absolute()), "w", "mp4", {"movflags": "faststart"})
        self._stream: Any = None

    def write(self, image: Image.Image, seconds: float) -> None:
        if self._stream is None:
            options = {"preset": "superfast", "crf": "25"}
            self._stream = self._container.add_stream("libx264", 25, options=options)
            encoder = self._stream.codec_context
            encoder.width, encoder.height = image.size
            encoder.pix_fmt, encoder.time_base = "yuv420p", TICK
            encoder.colorspace = 6  # BT.601, which the conversion uses and browsers do not assume
        frame = av.VideoFrame.from_ndarray(np.asarray(image))
        frame.pts, frame.time_base = round(seconds / TICK), TICK
        self._container.mux(self._stream.encode(frame))

    def finish(self) -> None:
        self._container.mux(self._stream.encode())
        self._container.close()

    def close(self) -> None:
        self._container.close()
