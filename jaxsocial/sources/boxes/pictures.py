"""Settles what a file of boxes leaves to its pictures: their size, and the times of frames."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Int32

from jaxsocial.errors import UserError
from jaxsocial.extract.decode import Clip, frame_times, image_size, read_frames
from jaxsocial.sources.boxes.found import Boxes
from jaxsocial.sources.common.media_paths import is_image

Frames = Int32[np.ndarray, " frames"]


def in_pixels(boxes: Boxes, picture: Path, file: Path) -> Boxes:
    """Scales fractions by the size that `file` gives, or else by that of the video or image."""
    if not boxes.in_fractions:
        return boxes
    size = boxes.size
    if size is None:
        if not os.path.exists(picture):
            raise UserError(
                f"The boxes of {file} are fractions of the image, and {picture} does not exist to "
                "give its size. Put it in place, or give a table with the columns image_width and "
                "image_height."
            )
        size = _picture_size(picture)
    # Rounding removes the error of fractions in float32.
    corners = (boxes.boxes * np.tile(size, 2)).round(3).astype(np.float32)
    return replace(boxes, boxes=corners, size=size, in_fractions=False)


def frames_at(
    milliseconds: Frames, video: Path, file: Path, fps: float | None, section: str
) -> Frames:
    """Returns the frame that is nearest to each of these different, ascending times."""
    seconds = milliseconds / 1000
    ignore = f"If the column is not the time in the video, add {section}.time=none."
    if is_image(video):
        raise UserError(f"{file} gives times for {video}, which is a photo. {ignore}")
    if os.path.isfile(video):
        times = frame_times(Clip(video))[1]
        step = np.diff(times).max(initial=0)
        if len(seconds) and seconds[-1] > times[-1] + step + 1e-3:
            raise UserError(
                f"{file} has boxes at {seconds[-1]:g} s, but {video} ends at "
                f"{times[-1] + step:g} s. Count times from its start. {ignore}"
            )
        frames = np.searchsorted((times[1:] + times[:-1]) / 2, seconds)
    elif fps:
        frames = np.round(seconds * fps)
    else:
        raise UserError(
            f"{file} gives times, and {video} is no video that could say which frames they are. "
            f"Give the video, a column of frames, or the rate as fps=NUMBER. {ignore}"
        )
    if (same := np.diff(frames) == 0).any():
        first, second = seconds[same.argmax() :][:2]
        raise UserError(
            f"{file}: The times {first:g} s and {second:g} s fall on one frame of {video}. Check "
            "their unit, which a name such as time_ms gives, and the video's rate."
        )
    return frames.astype(np.int32)


def _picture_size(path: Path) -> tuple[int, int]:
    if is_image(path):
        return image_size(path)
    return read_frames(Clip(path), 1, lambda _: (32, 32)).size
