from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsocial.graph import Scale
from jaxsocial.graph.pieces import shared_pieces


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.integers(1, 60), st.integers(1, 70), st.data(), st.integers(0, 4), st.integers(0, 40))
def test_pieces_give_each_frame_the_contexts_of_its_windows(frames, window, data, halo, max_length):
    spans = Scale(window, data.draw(st.integers(1, window))).spans(frames)
    expected, got = Counter(), Counter()
    for span in spans:
        for t in span:
            context = tuple(s for s in span if abs(s - t) <= halo)
            expected[t, context] += 1 / sum(t in other for other in spans)

    pieces = shared_pieces(spans, halo, max_length)
    for frame, segment, weight in zip(*pieces, strict=True):
        for position in np.flatnonzero(weight):
            is_near = abs(np.arange(len(frame)) - position) <= halo
            context = tuple(frame[is_near & (segment == segment[position])].tolist())
            got[int(frame[position]), context] += float(weight[position])
    assert dict(got) == pytest.approx(dict(expected), abs=1e-5)
    assert pieces.frame.shape[1] <= max(max_length, 4 * halo + 1)


def test_overlap_costs_two_frames_for_each_edge_of_a_window():
    apart, overlapping = (Scale(64, stride).spans(256) for stride in (64, 16))
    assert shared_pieces(apart, 1, 1000).frame.size == 256
    assert shared_pieces(overlapping, 1, 1000).frame.size == 256 + 2 * 2 * 12
