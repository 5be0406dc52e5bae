"""Writes an H.264 video that browsers play, a frame at a time."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from jaxsocial.extract.decode import each_frame
from jaxsocial.prediction.render.paint import picture_size

LONGEST = 960
TICK = Fraction(1, 1000)
MAX_RATE = 31  # frames a second; a faster video loses some


class MovieFrame(NamedTuple):
    """A frame to paint on, with its number and time in the source."""

    number: int
    seconds: float
    image: Image.Image


def movie_frames(path: Path, seconds: np.ndarray) -> Iterator[MovieFrame]:
    """Yields a video's frames, at most `MAX_RATE` a second. `seconds` holds each frame's time."""
    last = -np.inf
    for number, _, pixels in each_frame(path, None, lambda size: picture_size(size, LONGEST)):
        # A packet may hold more frames than one, and then the times run out.
        now = seconds[number] if number < len(seconds) else last + 0.04
        if now - last >= 1 / MAX_RATE:
            last = now
            yield MovieFrame(number, now, Image.fromarray(pixels))


class Movie:
    """An MP4 file, which is complete once `finish` returns."""

    def __init__(self, path: Path) -> None:
        self._container = av.open(str(path.absolute()), "w", "mp4", {"movflags": "faststart"})
        self._stream: av.VideoStream | None = None

    def write(self, image: Image.Image, seconds: float) -> None:
        """Appends a frame. The first one sets the size."""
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
        """Encodes the frames that are still pending, and closes the file."""
        assert self._stream is not None
        self._container.mux(self._stream.encode())
        self._container.close()

    def close(self) -> None:
        """Closes the file, whether or not it is complete."""
        self._container.close()
