"""The Collective Activity dataset (Choi et al., 2009), and Social-CAD (Ehsanpour et al., 2020).

A clip is a window of annotated frames around the one that it labels.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsocial.config.fields import setting
from jaxsocial.core.boxes import iou
from jaxsocial.data.records import LabelGroup
from jaxsocial.errors import UserError
from jaxsocial.extract.given import given_scene
from jaxsocial.sources.common.annotated import Annotated, annotated_contents
from jaxsocial.sources.common.listing import Contents, children
from jaxsocial.sources.public.box_rows import (
    check_annotation_files,
    divide_frame_options,
    left_to_right_order,
    match_boxes,
    read_annotation_rows,
    renumbered_tracks,
    with_images,
)

ACTIONS = ("none", "crossing", "waiting", "queuing", "walking", "talking")
MERGED = {"crossing": "moving", "walking": "moving"}
TEST = {5, 6, 7, 8, 9, 10, 11, 15, 16, 25, 28, 29}
WIDE = {15, 20, 21, 22, 23, 24}
STEP = 10  # frames 1, 11, 21 and so on are annotated
SAME_PERSON = 0.2  # the least score of a link between untracked boxes
EXTRACTION = {"backbone_size": 588, "image_size": (720, 480), "people": 13}
_FOLDER, _FILE = re.compile(r"seq0*([0-9]+)", re.I), re.compile(r"0*([0-9]+)_annotations.txt", re.I)
_FORMS = "frame x y w h action pose, or frame x1 y1 x2 y2 action social_activity track group"


@dataclass(frozen=True)
class CollectiveOptions:
    """The keys of `prepare collective`."""

    # Annotated frames in a clip. None: the paper's 3 with images, and 17 without.
    window: int | None = setting(None, low=1, high=255)
    merge: bool = False  # crossing and walking are one class, moving
    images: str | None = None  # the folder of seq01 and the others, where it is not the source
    skip_missing: bool = False  # leave out the clips that lack an image, and say how many


class AnnotatedFrame(NamedTuple):
    """The people of one annotated frame, from left to right."""

    boxes: np.ndarray
    action: np.ndarray
    track: np.ndarray
    group: np.ndarray  # Social-CAD's, or -1. No dataset holds it.
    activity: int | None  # an index into ACTIONS


def read(source: Path, values: Mapping[str, Any]) -> Contents:
    """Returns a clip around each annotated frame, with the usual test sequences."""
    options, config = divide_frame_options(CollectiveOptions(), values, EXTRACTION)
    window = options.window or (3 if config.reads_images else 17)
    if window % 2 == 0:
        raise UserError(f"window={window} has no middle frame to label. Give an odd number.")
    renamed = [MERGED.get(name, name) if options.merge else name for name in ACTIONS]
    actions = tuple(dict.fromkeys(renamed))
    classes = np.array([actions.index(name) for name in renamed])
    groups = {
        "activity": LabelGroup(actions[1:], False),
        "action": LabelGroup(actions, False, "person"),
    }
    pictures = Path(options.images).expanduser() if options.images else source
    folders = _numbered(pictures, _FOLDER) if config.reads_images else {}
    clips = []
    for sequence, path in annotation_files(source).items():
        frames, folder = read_sequence(path), folders.get(sequence, pictures / f"seq{sequence:02}")
        for key in frames:
            clip = _clip(sequence, frames, key, window, classes)
            images = [folder / f"frame{number:04}.jpg" for number in clip.scene.source_frames]
            clips.append(clip._replace(pixels=images))
    clips = with_images(clips, options.skip_missing) if config.reads_images else clips
    return annotated_contents(clips, groups, config)


def _clip(
    sequence: int, frames: dict[int, AnnotatedFrame], key: int, window: int, classes: np.ndarray
) -> Annotated:
    """Returns the window around `key`. Empty frames past a sequence's ends keep `key` central."""
    numbers = key + STEP * (np.arange(window) - window // 2)
    window_frames = {
        position: frames[n] for position, n in enumerate(numbers.tolist()) if n in frames
    }
    frame = np.repeat(list(window_frames), [len(people.boxes) for people in window_frames.values()])
    columns = zip(
        *((people.boxes, people.action, people.track) for people in window_frames.values()),
        strict=True,
    )
    boxes, action, track = map(np.concatenate, columns)
    labels = {"action": np.where(frame == window // 2, classes[action], -1).astype(np.int32)}
    if (activity := frames[key].activity) is not None:
        labels["activity"] = np.arange(1, classes.max() + 1) == classes[activity]
    size, numbers = (800, 450) if sequence in WIDE else (720, 480), numbers.clip(1, max(frames))
    scene = given_scene(size, numbers, frame, boxes, track=renumbered_tracks(track), labels=labels)
    split = "test" if sequence in TEST else "train"
    return Annotated(f"seq{sequence:02}/{key}", split, str(sequence), scene)


def read_sequence(path: Path) -> dict[int, AnnotatedFrame]:
    """Returns a sequence's annotated frames by their numbers."""
    listed, width = defaultdict(list), None
    for row in read_annotation_rows(path):
        width = width or len(row.cells)
        row.expect(len(row.cells) == width and width in (7, 9), f"{_FORMS}, alike on all lines")
        social = width == 9
        box, action_index = (
            row.box(1, corners=social),
            row.integer(5, "action", 1, len(ACTIONS)) - 1,
        )
        ids = (row.integer(7, "track"), row.integer(8, "group")) if social else (-1, -1)
        listed[row.integer(0, "frame", 1)].append((box, action_index, *ids))
    frames = {}
    for number in sorted(number for number in listed if number % STEP == 1):
        boxes, action, track, group = map(np.array, zip(*listed[number], strict=True))
        # Of tied actions, `most_common` gives the first listed.
        commonest = Counter(action[action > 0].tolist()).most_common(1)
        track[(track[:, None] == track).sum(1) > 1] = -1  # a repeated id says nothing of either
        order = left_to_right_order(boxes)
        activity = commonest[0][0] if commonest else None
        frames[number] = AnnotatedFrame(
            boxes[order], action[order], track[order], group[order], activity
        )
    if not frames:
        raise UserError(f"{path} has none of the annotated frames 1, 11, 21 and so on.")
    if width == 7:
        _link(frames)
    return frames


def _link(frames: dict[int, AnnotatedFrame]) -> None:
    """Fills in tracks from the boxes alone, assuming that each keeps its last velocity."""
    count, speeds = 0, {}
    for number, current in frames.items():
        speeds[number] = np.zeros(current.boxes.shape)
        if before := frames.get(number - STEP):
            expected = before.boxes + speeds[number - STEP]
            now, earlier = match_boxes(
                iou(_squared(current.boxes)[:, None], _squared(expected)), SAME_PERSON
            )
            current.track[now] = before.track[earlier]
            speeds[number][now] = current.boxes[now] - before.boxes[earlier]
        new = np.flatnonzero(current.track < 0)
        current.track[new], count = count + np.arange(len(new)), count + len(new)


def _squared(boxes: np.ndarray) -> np.ndarray:
    """Makes boxes square, since a walker crosses their own width between annotated frames."""
    x, half = (boxes[:, 0] + boxes[:, 2]) / 2, (boxes[:, 3] - boxes[:, 1]) / 2
    return np.stack([x - half, boxes[:, 1], x + half, boxes[:, 3]], axis=1)


def annotation_files(source: Path) -> dict[int, Path]:
    """Returns each sequence's file: Social-CAD's if there are any, and else the original one."""
    if files := _numbered(source, _FILE):
        return files
    files = {n: folder / "annotations.txt" for n, folder in _numbered(source, _FOLDER).items()}
    check_annotation_files(files.values())
    if not files:
        raise UserError(f"{source} holds neither seq01/annotations.txt nor 1_annotations.txt.")
    return files


def _numbered(source: Path, pattern: re.Pattern[str]) -> dict[int, Path]:
    """Returns the matches of `pattern` by number, in `source` or its first folder with any."""
    if not source.is_dir():
        raise UserError(f"{source} is not a folder. Give the one that holds the sequences.")
    for folder in (source, *(path for path in children(source) if path.is_dir())):
        if numbered := {int(m[1]): p for p in children(folder) if (m := pattern.fullmatch(p.name))}:
            return dict(sorted(numbered.items()))
    return {}
