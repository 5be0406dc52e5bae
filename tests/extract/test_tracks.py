import numpy as np

from jaxsocial.extract.tracks import link_tracks

RED, BLUE, GREEN = np.eye(3)


def link(*frames):
    """Each frame is a list of (left edge, look)."""
    boxes, looks = np.zeros((len(frames), 2, 4)), np.zeros((len(frames), 2, 3))
    for t, people in enumerate(frames):
        for slot, (left, look) in enumerate(people):
            boxes[t, slot], looks[t, slot] = (left, 0, left + 2, 5), look
    return link_tracks(boxes, looks, looks.any(-1)).tolist()


def test_people_who_swap_places_keep_their_tracks():
    assert link([(0, RED), (5, BLUE)], [(0, BLUE), (5, RED)]) == [[0, 1], [1, 0]]


def test_people_dressed_alike_are_told_apart_by_overlap():
    assert link([(0, RED), (5, RED)], [(5.5, RED), (0.5, RED)]) == [[0, 1], [1, 0]]


def test_a_hidden_person_returns_and_a_stranger_starts_a_track():
    frames = [(0, RED), (5, BLUE)], [], [(0, GREEN)], [(9, BLUE)]
    assert link(*frames) == [[0, 1], [-1, -1], [2, -1], [1, -1]]


def test_a_clip_without_people():
    assert link([], []) == [[-1, -1], [-1, -1]]
