"""Links the people of a clip's frames into tracks, and the tracks of a video's segments."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int32
from scipy.optimize import linear_sum_assignment

from jaxsocial.core.boxes import iou

# IoU and similarity each run from 0 to 1. Sampled frames can lie far apart, so a close
# similarity is enough for a link, while overlap alone is not: after a cut, another may stand there.
IOU_WEIGHT = 0.5
LINK_SCORE = 0.85
NEARNESS_WEIGHT = 0.01  # decides between people who look alike and overlap nobody


def link_tracks(
    boxes: Float32[np.ndarray, "frames people 4"],
    colours: Float32[np.ndarray, "frames people colours"],
    filled: Bool[np.ndarray, "frames people"],
) -> Int32[np.ndarray, "frames people"]:
    """Returns each slot's track, numbered from 0 in order of appearance, or -1 if it is empty.

    Each frame's people are matched one to one with the tracks so far. A match scores by the IoU
    with the track's last box, plus the cosine between `colours` (unit vectors) and the track's mean
    colours. A track outlasts frames in which its person is hidden.
    """
    tracks = np.full(filled.shape, -1, np.int32)
    last_box = np.zeros((filled.sum(), 4), np.float32)
    summed_colours = np.zeros((filled.sum(), colours.shape[-1]), np.float32)
    count = 0
    for frame in np.flatnonzero(filled.any(1)):
        box, colour = boxes[frame, filled[frame]], colours[frame, filled[frame]]
        known = summed_colours[:count]
        similarity = colour @ known.T / np.linalg.norm(known, axis=1)
        score = similarity + IOU_WEIGHT * iou(box[:, None], last_box[None, :count])
        track = _assign(_with_nearness(score - LINK_SCORE, box[:, None], last_box[None, :count]))
        count = max(count, track.max() + 1)
        last_box[track] = box
        summed_colours[track] += colour
        tracks[frame, filled[frame]] = track
    return tracks


class Trajectory(NamedTuple):
    """The boxes of one person in one segment."""

    frames: Int32[np.ndarray, " frames"]
    boxes: Float32[np.ndarray, "frames 4"]

    def at(self, frames: Int32[np.ndarray, " wanted"]) -> Float32[np.ndarray, "wanted 4"]:
        """Returns the boxes in any frames. After its end, the person keeps their last speed."""
        boxes = np.stack([np.interp(frames, self.frames, side) for side in self.boxes.T], axis=1)
        if len(self.frames) > 1 and (step := self.frames[-1] - self.frames[-2]):
            velocity = (_centre(self.boxes[-1]) - _centre(self.boxes[-2])) / step
            boxes += np.maximum(frames - self.frames[-1], 0)[:, None] * np.tile(velocity, 2)
        return boxes.astype(np.float32)


class Identities:
    """A record of a video's people, which gives each one id in all segments.

    Segments must come in order. Their tracks are only renamed, so a segment's scores do not depend
    on the segments before it.
    """

    def __init__(self, first_id: int = 0) -> None:
        self._first_id = first_id
        self._summed_colours: list[Float32[np.ndarray, " colours"]] = []
        self._recent: dict[int, Trajectory] = {}  # the people of the segment before

    def rename(
        self,
        tracks: Int32[np.ndarray, "frames people"],
        frames: Int32[np.ndarray, " frames"],
        boxes: Float32[np.ndarray, "frames people 4"],
        colours: Float32[np.ndarray, "frames people colours"],
    ) -> Int32[np.ndarray, "frames people"]:
        """Returns the ids of the `tracks` that `link_tracks` found in these source `frames`."""
        slots = [np.nonzero(tracks == track) for track in range(tracks.max(initial=-1) + 1)]
        if not slots:
            self._recent = {}
            return tracks
        paths = [Trajectory(frames[slot[0]], boxes[slot]) for slot in slots]
        new_colours = np.stack([colours[slot].sum(0) for slot in slots])
        known_colours = np.reshape(self._summed_colours, (-1, colours.shape[-1]))
        gain = _l2_normalize(new_colours) @ _l2_normalize(known_colours).T - LINK_SCORE
        if self._recent:
            expected = np.stack([path.at(frames) for path in self._recent.values()], axis=1)
            last_seen = np.array([path.frames[-1] for path in self._recent.values()])
            for row, path, (visible, _) in zip(gain, paths, slots, strict=True):
                recent = list(self._recent)
                row[recent] = _gain_with_position(row[recent], path, expected[visible], last_seen)
        ids = _assign(gain)
        self._summed_colours += [
            np.zeros_like(new_colours[0]) for _ in ids[ids >= len(known_colours)]
        ]
        for person, colour in zip(ids, new_colours, strict=True):
            self._summed_colours[person] += colour
        self._recent = dict(zip(ids.tolist(), paths, strict=True))
        return np.where(tracks >= 0, self._first_id + ids[tracks], -1).astype(np.int32)


def _gain_with_position(
    gain: Float32[np.ndarray, " recent"],
    path: Trajectory,
    expected: Float32[np.ndarray, "frames recent 4"],
    last_seen: Int32[np.ndarray, " recent"],
) -> Float32[np.ndarray, " recent"]:
    """Adds to the `gain` of each link how well `path` lies where that person is expected."""
    ious = iou(path.boxes[:, None], expected)
    # Where segments share a stretch of time, being in one place counts for more than colour.
    shared = path.frames[:, None] <= last_seen
    together = 2 * (ious * shared).sum(0) / np.maximum(shared.sum(0), 1)
    gain = gain + np.where(shared.any(0), together, IOU_WEIGHT * ious[0])
    return _with_nearness(gain, path.boxes[0], expected[0])


def _with_nearness(
    gain: Float32[np.ndarray, " *links"],
    boxes: Float32[np.ndarray, "*#links 4"],
    others: Float32[np.ndarray, "*#links 4"],
) -> Float32[np.ndarray, " *links"]:
    """Breaks ties in favour of near boxes, given in fractions of the frame. It adds no link."""
    squared_distance = np.square(_centre(boxes) - _centre(others)).sum(-1)
    return gain + (gain > 0) * NEARNESS_WEIGHT / (1 + squared_distance)


def _assign(gain: Float32[np.ndarray, "people tracks"]) -> Int32[np.ndarray, " people"]:
    """Matches people to tracks for the greatest gain. Those who gain nothing start new tracks."""
    gain = np.maximum(gain, 0)
    people, matches = linear_sum_assignment(gain, maximize=True)
    track = np.full(len(gain), -1, np.int32)
    track[people] = np.where(gain[people, matches] > 0, matches, -1)
    new = np.flatnonzero(track < 0)
    track[new] = gain.shape[1] + np.arange(len(new))
    return track


def _centre(boxes: Float32[np.ndarray, "... 4"]) -> Float32[np.ndarray, "... 2"]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def _l2_normalize(
    vectors: Float32[np.ndarray, "count width"],
) -> Float32[np.ndarray, "count width"]:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
