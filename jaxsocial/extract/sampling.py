"""The arithmetic of which frames are sampled, and of the few shapes that they are scaled to."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float64, Int32, Real

from jaxsocial.errors import UserError

Size = tuple[int, int]  # width, height

# Each shape costs one compilation. From 9:16 to 21:9, a frame is stretched by at most 23 %.
ASPECTS = (2 / 3, 1, 3 / 2, 9 / 4)
STRIDE = 32  # of every backbone's last feature map
MAX_SEGMENTS = 1_000_000
TIME_TOLERANCE = 1.5e-3  # seconds; Matroska rounds its timestamps to milliseconds
SHORTEST_STEP = 0.02  # seconds; a last segment that adds less would only repeat the one before


def spread(total: int, frames: int) -> Int32[np.ndarray, " frames"]:
    """Returns the middles of `frames` equal parts of `range(total)`, or all of a shorter range."""
    frames = min(frames, total)
    return ((2 * np.arange(frames) + 1) * total // max(2 * frames, 1)).astype(np.int32)


def spaced(total: int, offsets: Sequence[int]) -> Int32[np.ndarray, " frames"]:
    """Returns the ascending `offsets`, centred in `range(total)`. Short ranges repeat an end."""
    steps = np.array(offsets) - offsets[0]
    return np.clip(steps + (total - steps[-1]) // 2, 0, total - 1).astype(np.int32)


def sample(total: int, frames: int, offsets: Sequence[int] | None) -> Int32[np.ndarray, " frames"]:
    """Returns the frames kept of `range(total)`: the `offsets`, or else `frames` spread evenly."""
    return spaced(total, offsets) if offsets else spread(total, frames)


def frames_within(seconds: float, rate: float) -> int:
    """Returns how many frames a camera at `rate` takes in so many seconds: at least one."""
    return max(math.ceil((seconds - TIME_TOLERANCE) * rate), 1)


def is_same_rate(a: float, b: float) -> bool:
    """Returns whether two rates differ as little as 29.97 and 30 do."""
    return math.isclose(a, b, rel_tol=0.01)


def usual_gap(frames: Int32[np.ndarray, " frames"]) -> float:
    """Returns the median step between ascending frame numbers, or 0 if there is no step."""
    return float(np.median(np.diff(frames))) if len(frames) > 1 else 0.0


def end_of(seconds: Float64[np.ndarray, " frames"]) -> float:
    """Returns when the last frame ends, if it lasts as long as the one before."""
    return float(seconds[-1] + np.ptp(seconds[-2:]))


def nearest(
    ascending: Real[np.ndarray, " known"], values: Real[np.ndarray, " values"]
) -> Int32[np.ndarray, " values"]:
    """Returns the index of the entry nearest to each value."""
    return np.searchsorted((ascending[1:] + ascending[:-1]) / 2, values).astype(np.int32)


def snapped(numbers: np.ndarray, listed: np.ndarray, step: float) -> Int32[np.ndarray, " frames"]:
    """Returns each frame moved to the nearest `listed` one, if that is less than `step` away."""
    if not len(listed):
        return numbers
    moved = listed[nearest(listed, numbers)]
    return np.where(np.abs(moved - numbers) < step, moved, numbers).astype(np.int32)


def sliding_spans(
    first: int, seconds: Float64[np.ndarray, " frames"], length: float, stride: float
) -> tuple[list[list[float]], list[range]]:
    """Returns each segment's start and end in seconds, and its frames counted on from `first`.

    The last segment ends where the clip does. Each has at least the frame that is shown at its
    start.
    """
    begin, end = seconds[0], end_of(seconds)
    if not (length > 0 and stride > 0 and end - begin - length < stride * MAX_SEGMENTS):
        raise UserError(
            f"Segments of {length:g} s every {stride:g} s: both must be above 0, and give at most "
            f"{MAX_SEGMENTS:,} segments."
        )
    last = max(end - length, begin)
    starts = np.append(np.arange(begin, last - min(SHORTEST_STEP, stride / 2), stride), last)
    lows, highs = (np.searchsorted(seconds, edge - 1e-6) for edge in (starts, starts + length))
    highs = np.maximum(highs, 1)
    spans = map(range, first + np.minimum(lows, highs - 1), first + highs)
    return np.stack([starts, np.minimum(starts + length, end)], axis=1).tolist(), list(spans)


def canvas(size: Size, side: int) -> Size:
    """Returns the fixed shape nearest to `size` in aspect, with about `side` squared pixels."""
    aspect = min(ASPECTS, key=lambda aspect: abs(math.log(aspect * size[1] / size[0])))
    cells = side / STRIDE
    width, height = round(cells * aspect**0.5), round(cells / aspect**0.5)
    return width * STRIDE, height * STRIDE
