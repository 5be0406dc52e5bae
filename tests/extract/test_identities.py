"""A person keeps their id from segment to segment."""

import numpy as np
import pytest

from jaxsocial.extract.config import extraction_config
from jaxsocial.extract.decode import Clip
from jaxsocial.extract.given import Boxed, given_scene
from jaxsocial.extract.pipeline import Extractor
from jaxsocial.extract.tracks import Identities, link_tracks
from tests.extract.videos import write_video

FRAMES = 40


def ids_by_person(segments, left_edge, colours, rng):
    """`left_edge(person, frame)` is a left edge, or None out of view. Slots are shuffled."""
    identities, ids_of = Identities(), [set(), set(), set()]
    for frames in segments:
        who = np.array([rng.permutation(3) for _ in frames])
        left = np.array(
            [[left_edge(p, f) for p in row] for row, f in zip(who, frames, strict=True)], float
        )
        filled = ~np.isnan(left)
        boxes = np.nan_to_num(left)[..., None] * [1, 0, 1, 0] + [0, 0.2, 0.05, 0.6]
        tracks = link_tracks(boxes, colours[who], filled)
        ids = identities.rename(tracks, np.array(frames), boxes, colours[who])
        for person in range(3):
            ids_of[person] |= set(ids[(who == person) & filled].tolist())
    return ids_of


@pytest.mark.parametrize("stride", [3, 10, 15], ids=["overlapping", "adjacent", "apart"])
@pytest.mark.parametrize("seed", range(5))
def test_people_who_look_alike_are_followed_by_their_motion(stride, seed):
    segments = [range(start, start + 10, 4) for start in range(0, FRAMES, stride)]
    ids_of = ids_by_person(
        segments, lambda p, f: 0.15 * p + 0.015 * f, np.ones((3, 1)), np.random.default_rng(seed)
    )
    assert sorted(map(list, ids_of)) == [[0], [1], [2]]


def test_a_person_who_returns_gets_their_id_back_and_a_stranger_a_new_one():
    in_view = [range(FRAMES), [*range(10), *range(30, FRAMES)], range(10, 20)]

    def left_edge(person, frame):
        return (0.1 if person == 0 else 0.5) if frame in in_view[person] else None

    segments = [range(start, start + 10, 3) for start in range(0, FRAMES, 10)]
    ids_of = ids_by_person(segments, left_edge, np.eye(3), np.random.default_rng(0))
    assert sorted(map(list, ids_of)) == [[0], [1], [2]] and ids_of[2] == {2}


@pytest.mark.parametrize("stride", [0.4, 1])
@pytest.mark.parametrize("tracks", [(-1, -1), (-1, 0), (7, 3)])
def test_segments_of_a_video_share_their_ids(tmp_path, stride, tracks):
    """Red walks right, and blue left. Blue is listed first, once it has come into view."""
    pixels, rows = np.zeros((FRAMES, 64, 64, 3), np.uint8), []
    for frame, picture in enumerate(pixels):
        for person, left in ((1, 50 - frame), (0, frame))[frame < 12 :]:
            top = 4 + 30 * person
            picture[top : top + 26, left : left + 12, 2 * person] = 255
            rows.append((frame, [left, top, left + 12, top + 26], tracks[person]))
    frames, boxes, of_boxes = zip(*rows, strict=True)
    scene = given_scene((64, 64), range(FRAMES), frames, boxes, track=of_boxes)
    extractor = Extractor(extraction_config({"pixels": False, "detector_size": 64, "frames": 4}))
    source = Boxed(Clip(write_video(tmp_path / "v.mp4", pixels)), scene)
    seen = {
        (int(box[1] > 30), track)
        for segment in extractor.segments(source, 1, stride)
        for box, track in zip(segment.scene.boxes, segment.scene.track.tolist(), strict=True)
    }
    expected = {(-1, -1): (0, 1), (-1, 0): (1, 0), (7, 3): (7, 3)}[tracks]
    assert seen == set(enumerate(expected))
