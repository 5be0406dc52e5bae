"""Plans which frames an operator must run on, to give the mean over a scale's windows.

An operator that looks at most `halo` frames away gives a frame the same output in every window that
holds those frames. So heavily overlapping windows need one pass over the whole clip, and a short
*segment* at each edge of a window. The segments are laid end to end, with no edges between them,
and that strip is cut into *pieces* of equal length, which overlap where a cut splits a segment.
"""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

Segment = tuple[range, Float[np.ndarray, " _"]]  # its frames, and for how many windows each counts


class Pieces(NamedTuple):
    """The frames that an operator runs on, and the weight of each output in the mean."""

    frame: Int[np.ndarray, "pieces length"]  # -1: padding
    segment: Int[np.ndarray, "pieces length"]  # only frames of one segment are linked
    weight: Float[np.ndarray, "pieces length"]  # 0 where a frame is only read; 1 in all for a frame


def whole_windows(spans: Sequence[range]) -> Pieces:
    """Returns a piece for each window, which serves any operator.

    >>> whole_windows([range(0, 3), range(2, 4)]).weight.tolist()
    [[1.0, 1.0, 0.5], [0.5, 1.0, 0.0]]
    """
    starts, stops = np.array([(span.start, span.stop) for span in spans]).T[..., None]
    frame = starts + np.arange((stops - starts).max())
    frame = np.where(frame < stops, frame, -1)
    return _normalized(frame, np.zeros_like(frame), (frame >= 0).astype(float))


def shared_pieces(spans: Sequence[range], halo: int, max_length: int) -> Pieces:
    """Returns few pieces with the result of `whole_windows`, for an operator that looks so far.

    Args:
        spans: the frames of each window.
        halo: how many frames to either side an output can depend on.
        max_length: the frames in a piece. It is raised if the halos would take over half of them.

    >>> shared_pieces([range(0, 12), range(3, 15), range(6, 18)], 1, 99).frame.size
    26
    """
    windows = [(span, np.ones(len(span))) for span in spans]
    segments = min(windows, _clip_and_edges(spans, halo), key=lambda s: sum(len(f) for f, _ in s))
    frame = np.concatenate([frames for frames, _ in segments])
    count = np.concatenate([counts for _, counts in segments])
    lengths = [len(frames) for frames, _ in segments]
    segment, ends = np.repeat(np.arange(len(segments)), lengths), np.cumsum(lengths)

    # The outputs that count, and the positions in the strip that each of them reads.
    wanted = np.flatnonzero(count)
    first = np.maximum(wanted - halo, (ends - lengths)[segment[wanted]])
    stop = np.minimum(wanted + halo + 1, ends[segment[wanted]])

    def cuts(length: int) -> list[int]:
        """Returns the index into `wanted` at which each piece begins."""
        begins = [0]
        while begins[-1] < len(wanted):
            begins.append(int(np.searchsorted(stop, first[begins[-1]] + length, "right")))
        return begins[:-1]

    # The shortest length that needs no more pieces than the longest, so that little is padding.
    lengths_allowed = range(int((stop - first).max()), max(max_length, 4 * halo + 1) + 1)
    fewest = len(cuts(lengths_allowed[-1]))
    shortest = bisect.bisect_left(lengths_allowed, True, key=lambda n: len(cuts(n)) <= fewest)
    length = lengths_allowed[shortest]
    begins = np.array(cuts(length))

    position = first[begins, None] + np.arange(length)
    kept_from = np.append(wanted[begins], math.inf)[:, None]
    is_kept = (kept_from[:-1] <= position) & (position < kept_from[1:])
    position = np.minimum(position, len(frame))
    frame, segment, count = (np.append(x, -1)[position] for x in (frame, segment, count))
    return _normalized(frame, segment, np.where(is_kept & (frame >= 0), count, 0))


def repeated(pieces: Pieces, clips: int) -> Pieces:
    """Returns the pieces of so many clips that are laid end to end."""
    starts = np.arange(clips).repeat(len(pieces.frame))[:, None] * (pieces.frame.max() + 1)
    frame, segment, weight = (np.tile(x, (clips, 1)) for x in pieces)
    return Pieces(np.where(frame >= 0, frame + starts, -1), segment, weight)


def _clip_and_edges(spans: Sequence[range], halo: int) -> list[Segment]:
    """Returns the whole clip, and a segment for each edge at which a window cuts it."""
    frames = spans[-1].stop
    uncut, segments = np.zeros(frames), []
    at_start = np.repeat([1.0, 0.0], halo)
    for span in spans:
        start, stop = span.start, span.stop
        if len(span) <= 4 * halo:
            segments.append((span, np.ones(len(span))))
            continue
        if start > 0:
            segments.append((span[: 2 * halo], at_start))
            start += halo
        if stop < frames:
            segments.append((span[len(span) - 2 * halo :], at_start[::-1]))
            stop -= halo
        uncut[start:stop] += 1
    return [(range(frames), uncut), *(segment for segment in segments if segment[0])]


def _normalized(frame: np.ndarray, segment: np.ndarray, count: np.ndarray) -> Pieces:
    windows = np.bincount(frame[frame >= 0], count[frame >= 0])
    return Pieces(frame, segment, (count / windows[frame]).astype(np.float32))
