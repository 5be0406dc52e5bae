"""Links the people of a clip's frames into tracks."""

import numpy as np
from jaxtyping import Bool, Float32, Int32
from scipy.optimize import linear_sum_assignment

from jaxsocial.layers.overlap import overlap

# Overlap and likeness each run from 0 to 1. Sampled frames can lie far apart, so a close
# likeness is enough for a link, while overlap alone is not: after a cut, another may stand there.
OVERLAP_WEIGHT = 0.5
LINK_SCORE = 0.85


def link_tracks(
    boxes: Float32[np.ndarray, "frames people 4"],
    looks: Float32[np.ndarray, "frames people colours"],
    filled: Bool[np.ndarray, "frames people"],
) -> Int32[np.ndarray, "frames people"]:
    """Track numbers from 0, in order of appearance, and -1 in empty slots.

    Each frame's people are matched one to one with the tracks so far, by the overlap with a
    track's last box plus the cosine between `looks` (unit vectors) and the track's mean look.
    A track outlasts frames in which its person is hidden.
    """
    tracks = np.full(filled.shape, -1, np.int32)
    last_box = np.zeros((filled.sum(), 4), np.float32)
    summed_looks = np.zeros((filled.sum(), looks.shape[-1]), np.float32)
    count = 0
    for frame in np.flatnonzero(filled.any(1)):
        box, look = boxes[frame, filled[frame]], looks[frame, filled[frame]]
        known = summed_looks[:count]
        likeness = look @ known.T / np.linalg.norm(known, axis=1)
        score = likeness + OVERLAP_WEIGHT * overlap(box[:, None], last_box[None, :count])
        gain = np.maximum(score - LINK_SCORE, 0)
        people, matches = linear_sum_assignment(gain, maximize=True)
        track = np.full(len(box), -1)
        track[people] = np.where(gain[people, matches] > 0, matches, -1)
        new = np.flatnonzero(track < 0)
        track[new] = count + np.arange(len(new))
        count += len(new)
        last_box[track] = box
        summed_looks[track] += look
        tracks[frame, filled[frame]] = track
    return tracks
