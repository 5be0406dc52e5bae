"""The motion view: convolutional features pooled along trajectories (Wang et al., 2015)."""

from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np
from jaxtyping import Float, Float32, UInt8

SPACING = 5  # pixels between the points that are followed
STILL = 0.15  # pixels a frame, against the camera; a slower point is background

Points = Float32[np.ndarray, "frames points 2"]  # x and y, as fractions of the frame


def trajectories(
    frames: Sequence[UInt8[np.ndarray, "side side 3"]], steps: float | None = None
) -> Points:
    """Carries a grid of points along dense optical flow, and returns those that move in view.

    `steps` is the time from the first frame to the last, in the frames that `STILL` counts. By
    default those are the `frames` themselves.
    """
    grey = [cv2.cvtColor(np.ascontiguousarray(frame), cv2.COLOR_RGB2GRAY) for frame in frames]
    side = len(grey[0])
    finder = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    finder.setFinestScale(1)
    axis = np.arange(SPACING // 2, side, SPACING, dtype=np.float32)
    path = [np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)]
    travelled = np.zeros_like(path[0])
    for before, after in pairwise(grey):
        # The flow is an output too. An empty one asks for no first guess.
        flow = finder.calc(before, after, np.empty(0, np.float32))
        x, y = path[-1].round().clip(0, side - 1).astype(int).T
        step = flow[y, x]
        path.append(path[-1] + step)
        travelled += np.abs(step - np.median(step, 0))  # the median is the camera's pan
    points = (np.array(path) + 0.5) / side
    moves = np.linalg.norm(travelled, axis=1) > STILL * (steps or len(grey) - 1)
    return points[:, moves & ((points >= 0) & (points < 1)).all((0, 2))]


def pool_along(
    maps: Float[np.ndarray, "frames rows columns width"],
    points: Sequence[Float32[np.ndarray, "points 2"]],
) -> Float32[np.ndarray, " width"] | None:
    """Returns the mean of the maps beneath each frame's `points`, or None without points.

    Each channel is first divided by its peak in the clip: TDD's spatiotemporal normalisation.
    """
    if not (count := sum(map(len, points))):
        return None
    maps, grid = np.asarray(maps, np.float32), maps.shape[1:3]
    visits = [
        np.histogramdd(frame_points[:, ::-1], grid, [(0, 1), (0, 1)])[0] for frame_points in points
    ]
    pooled = np.tensordot(np.array(visits, np.float32), maps, 3) / count
    return pooled / np.maximum(np.abs(maps).max((0, 1, 2)), 1e-6)
