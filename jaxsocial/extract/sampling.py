"""Which frames of a clip are kept, and the few shapes that they are scaled to."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float64, Int32

from jaxsocial.errors import UserError

Size = tuple[int, int]  # width, height

# Each shape costs one compilation. From 9:16 to 21:9, a frame is stretched by at most 23 %.
ASPECTS = (2 / 3, 1, 3 / 2, 9 / 4)
STRIDE = 32  # of every backbone's last feature map
MOST_SEGMENTS = 1_000_000


def spread(total: int, frames: int) -> Int32[np.ndarray, " frames"]:
    """The middles of `frames` equal parts of `range(total)`, or all of a shorter range."""
    frames = min(frames, total)
    return ((2 * np.arange(frames) + 1) * total // max(2 * frames, 1)).astype(np.int32)


def spaced(total: int, offsets: Sequence[int]) -> Int32[np.ndarray, " frames"]:
    """Ascending `offsets`, centred in `range(total)`. A short range repeats its ends."""
    steps = np.array(offsets) - offsets[0]
    return np.clip(steps + (total - steps[-1]) // 2, 0, total - 1).astype(np.int32)


def snapped(numbers: np.ndarray, listed: np.ndarray, step: float) -> Int32[np.ndarray, " frames"]:
    """Each frame moved to the nearest `listed` one, if that is less than `step` away."""
    if not len(listed):
        return numbers
    nearest = listed[np.searchsorted((listed[1:] + listed[:-1]) / 2, numbers)]
    return np.where(np.abs(nearest - numbers) < step, nearest, numbers).astype(np.int32)


def sliding_spans(
    first: int, seconds: Float64[np.ndarray, " frames"], length: float, stride: float
) -> tuple[list[list[float]], list[range]]:
    """The start and end of each segment, and its frames, counted on from `first`.

    The last ends where the clip does. Each has at least the frame that is on show at its start.
    """
    begin, end = seconds[0], seconds[-1] + (np.diff(seconds)[-1] if len(seconds) > 1 else 0)
    if not (length > 0 and stride > 0 and end - begin - length < stride * MOST_SEGMENTS):
        raise UserError(
            f"Segments of {length:g} s every {stride:g} s: both must be above 0, and give at most "
            f"{MOST_SEGMENTS:,} segments."
        )
    last = max(end - length, begin)
    starts = np.append(np.arange(begin, last - 1e-6, stride), last)
    lows, highs = (np.searchsorted(seconds, edge - 1e-6) for edge in (starts, starts + length))
    highs = np.maximum(highs, 1)
    spans = map(range, first + np.minimum(lows, highs - 1), first + highs)
    return np.stack([starts, np.minimum(starts + length, end)], axis=1).tolist(), list(spans)


def canvas(size: Size, side: int) -> Size:
    """The fixed shape nearest to `size` in aspect, with about `side` squared pixels."""
    aspect = min(ASPECTS, key=lambda aspect: abs(math.log(aspect * size[1] / size[0])))
    cells = side / STRIDE
    width, height = round(cells * aspect**0.5), round(cells / aspect**0.5)
    return width * STRIDE, height * STRIDE
